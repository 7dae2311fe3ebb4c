from unittest import mock

import pytest

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops.invoke_subgraph import (
    NestedCompileBackend,
    NestedCompileRegionOptions,
)
from torch._inductor import config
from torch.compiler import nested_compile_region
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.passes.regional_inductor import regional_inductor
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)


INDUCTOR = NestedCompileBackend.INDUCTOR


def region(fn, *args, **kwargs):
    return nested_compile_region(
        fn, backend_options=NestedCompileRegionOptions(*args, **kwargs)
    )


def chain(x):
    return x.sin().cos().tanh()


def leaf(device="cpu"):
    return torch.randn(8, 8, device=device, requires_grad=True)


def bodies(gm):
    return [
        module for module in gm.children() if isinstance(module, torch.fx.GraphModule)
    ]


def pickled_regional_inductor(gm, *inputs):
    fake_mode = torch._guards.TracingContext.get().fake_mode
    data = GraphPickler.dumps(gm, Options(ops_filter=None))
    return regional_inductor(GraphPickler.loads(data, fake_mode), *inputs)


@pytest.fixture(
    params=[regional_inductor, pickled_regional_inductor], ids=["direct", "pickled"]
)
def regional(request):
    """The backend, and for each standalone_compile its ops and the value of one setting."""
    compiles, standalone = [], torch._inductor.standalone_compile

    def record(gm, *args, **kwargs):
        modules = [gm, *bodies(gm)]
        ops = {str(node.target) for module in modules for node in module.graph.nodes}
        compiles.append((ops, config.unroll_reductions_threshold))
        return standalone(gm, *args, **kwargs)

    with mock.patch.object(torch._inductor, "standalone_compile", record):
        yield (
            aot_autograd(fw_compiler=request.param, bw_compiler=request.param),
            compiles,
        )


@on_each_device
def test_regional_inductor_compiles_only_inductor_regions_once_each_way(
    regional, device
):
    backend, compiles = regional
    block = region(
        chain, INDUCTOR, {"unroll_reductions_threshold": 3}, "default_partition"
    )
    other = region(lambda x: x.sigmoid())
    assert_matches_eager(
        lambda x: other(block(block(x.exp()) * 2)).sum(), leaf(device), backend=backend
    )
    assert [threshold for _, threshold in compiles] == [3, 3]
    assert not {"aten.exp.default", "aten.sigmoid.default"} & (
        compiles[0][0] | compiles[1][0]
    )


def test_regional_inductor_keeps_adjacent_regions_apart(regional):
    backend, compiles = regional
    first, second = (
        region(chain, INDUCTOR, {"unroll_reductions_threshold": n}) for n in (3, 5)
    )
    assert_matches_eager(lambda x: second(first(x)), leaf(), backend=backend)
    assert [threshold for _, threshold in compiles] == [3, 5, 5, 3]


@pytest.mark.parametrize(
    "compiler", [None, regional_inductor], ids=["inductor", "regional"]
)
@torch._dynamo.config.patch(
    capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
)
def test_sizes_that_are_expressions_of_unbacked_symbols(compiler):
    block = region(lambda x: x.tanh() * 3, INDUCTOR)

    def fn(x):
        c = x[x[:, 0] > 0]
        return block(torch.cat([c, c])).sum()

    backend = (
        aot_autograd(fw_compiler=compiler, bw_compiler=compiler)
        if compiler
        else "inductor"
    )
    assert_matches_eager(fn, leaf(), backend=backend)

from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._functorch import partitioners
from torch._higher_order_ops.invoke_subgraph import NestedCompileBackend, NestedCompileRegionOptions
from torch._inductor import config
from torch.compiler import nested_compile_region
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.passes.regional_inductor import regional_inductor
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    isolated,  # noqa: F401
    on_each_device,
)

INDUCTOR = NestedCompileBackend.INDUCTOR


def region(fn, *args, **kwargs):
    return nested_compile_region(fn, backend_options=NestedCompileRegionOptions(*args, **kwargs))


def chain(x):
    return x.sin().cos().tanh()


def leaf(device="cpu"):
    return torch.randn(8, 8, device=device, requires_grad=True)


def bodies(gm):
    return [module for module in gm.children() if isinstance(module, torch.fx.GraphModule)]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_callable_partitions_its_region_once(backend):
    seen = []

    def partition(joint, inputs, *, num_fwd_outputs, static_lifetime_input_indices=None):
        seen.append({str(node.target) for node in joint.graph.nodes})
        return partitioners.default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs)

    block, other = region(chain, partitioner=partition), nested_compile_region(torch.nn.GELU())
    fn = lambda x: block(block(block(other(other(x))))).sum()
    assert_matches_eager(fn, leaf(), backend=backend)
    assert len(seen) == 1 and "aten.tanh.default" in seen[0]


def test_names_choose_what_is_saved():
    saved = {}
    for name in ("default_partition", "min_cut_rematerialization_partition"):
        torch.compiler.reset()
        block, backend = region(chain, partitioner=name), AotEagerAndRecordGraphs()
        assert_matches_eager(lambda x, block=block: block(x), leaf(), backend=backend)
        (forward,) = bodies(backend.fw_graphs[0])
        saved[name] = len(forward.graph.output_node().args[0])
    assert saved["default_partition"] > saved["min_cut_rematerialization_partition"]


def test_a_name_is_looked_up_at_compile_time():
    block = region(chain, partitioner="default_partition")
    with mock.patch.object(partitioners, "default_partition", wraps=partitioners.default_partition):
        assert_matches_eager(lambda x: block(x), leaf())
        assert partitioners.default_partition.call_count == 1


def test_a_partitioner_that_raises_is_named_and_chained():
    def broken(*args, **kwargs):
        raise KeyError("no cut")

    block = region(chain, partitioner=broken)
    with pytest.raises(BackendCompilerFailed) as failure:
        torch.compile(lambda x: block(x), backend="aot_eager")(leaf())
    error = failure.value.inner_exception
    assert isinstance(error, RuntimeError) and isinstance(error.__cause__, KeyError)
    assert str(error) == (
        "Error in custom partition function for invoke_subgraph node invoke_subgraph: 'no cut'"
    )


def test_inductors_joint_passes_run_before_a_custom_partitioner():
    order = []

    def partition(*args, **kwargs):
        order.append("partition")
        return partitioners.default_partition(*args, **kwargs)

    settings = {"joint_custom_post_pass": lambda graph: order.append("joint pass")}
    block = region(chain, INDUCTOR, settings, partition)
    assert_matches_eager(lambda x: block(x), leaf())
    assert order[:2] == ["joint pass", "partition"]


def test_gradients_of_an_input_used_twice_are_summed_inside():
    block, backend = region(lambda x: x.sin() * x.cos(), INDUCTOR), AotEagerAndRecordGraphs()
    assert_matches_eager(lambda x: block(x), leaf(), backend=backend)
    (outer,), add = backend.bw_graphs, torch.ops.aten.add.Tensor
    assert not outer.graph.find_nodes(op="call_function", target=add)
    assert bodies(outer)[0].graph.find_nodes(op="call_function", target=add)


def pickled_regional_inductor(gm, *inputs):
    fake_mode = torch._guards.TracingContext.get().fake_mode
    data = GraphPickler.dumps(gm, Options(ops_filter=None))
    return regional_inductor(GraphPickler.loads(data, fake_mode), *inputs)


@pytest.fixture(params=[regional_inductor, pickled_regional_inductor], ids=["direct", "pickled"])
def regional(request):
    """The backend, and for each standalone_compile its ops and the value of one setting."""
    compiles, standalone = [], torch._inductor.standalone_compile

    def record(gm, *args, **kwargs):
        modules = [gm, *bodies(gm)]
        ops = {str(node.target) for module in modules for node in module.graph.nodes}
        compiles.append((ops, config.unroll_reductions_threshold))
        return standalone(gm, *args, **kwargs)

    with mock.patch.object(torch._inductor, "standalone_compile", record):
        yield aot_autograd(fw_compiler=request.param, bw_compiler=request.param), compiles


@on_each_device
def test_regional_inductor_compiles_only_inductor_regions_once_each_way(regional, device):
    backend, compiles = regional
    block = region(chain, INDUCTOR, {"unroll_reductions_threshold": 3}, "default_partition")
    other = region(lambda x: x.sigmoid())
    assert_matches_eager(
        lambda x: other(block(block(x.exp()) * 2)).sum(), leaf(device), backend=backend
    )
    assert [threshold for _, threshold in compiles] == [3, 3]
    assert not {"aten.exp.default", "aten.sigmoid.default"} & (compiles[0][0] | compiles[1][0])


def test_regional_inductor_keeps_adjacent_regions_apart(regional):
    backend, compiles = regional
    first, second = (region(chain, INDUCTOR, {"unroll_reductions_threshold": n}) for n in (3, 5))
    assert_matches_eager(lambda x: second(first(x)), leaf(), backend=backend)
    assert [threshold for _, threshold in compiles] == [3, 5, 5, 3]


@pytest.mark.parametrize("compiler", [None, regional_inductor], ids=["inductor", "regional"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_are_expressions_of_unbacked_symbols(compiler):
    block = region(lambda x: x.tanh() * 3, INDUCTOR)

    def fn(x):
        c = x[x[:, 0] > 0]
        return block(torch.cat([c, c])).sum()

    backend = aot_autograd(fw_compiler=compiler, bw_compiler=compiler) if compiler else "inductor"
    assert_matches_eager(fn, leaf(), backend=backend)


def test_a_partitioner_is_told_which_inputs_are_weights_in_every_call():
    seen = []

    def partition(joint, inputs, *, static_lifetime_input_indices, **kwargs):
        placeholders = joint.graph.find_nodes(op="placeholder")
        seen.extend(tuple(placeholders[i].meta["val"].shape) for i in static_lifetime_input_indices)
        return partitioners.default_partition(joint, inputs, **kwargs)

    weight, bias = torch.nn.Parameter(torch.randn(8, 8)), torch.nn.Parameter(torch.randn(8))
    block = region(lambda x, w, b: (x @ w + b).sin(), partitioner=partition)
    fn = lambda x: block(block(x, weight, bias), weight, bias * 2)
    assert_matches_eager(fn, torch.randn(4, 8, requires_grad=True), backend="aot_eager")
    assert seen == [(8, 8)]


def test_a_memory_budget_makes_its_region_alone_recompute():
    def saved_activations(first, second):
        mlp = lambda x, w: (((x @ w).tanh() @ w).tanh() @ w).tanh()
        a, b = (region(mlp, activation_memory_budget=budget) for budget in (first, second))
        fn = lambda x, w: b(a(x, w), w)
        x, shapes = torch.randn(64, 8, requires_grad=True), []
        torch.compiler.reset()
        compiled = torch.compile(fn, fullgraph=True)
        assert_matches_eager(fn, x, leaf(), compiled=compiled)
        note = lambda saved: shapes.append(saved.numel()) or saved
        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            compiled(x, leaf())
        return shapes.count(x.numel())

    assert saved_activations(0, 0) < saved_activations(0, None) < saved_activations(None, None)


@pytest.mark.parametrize("budget", [-0.1, 2, float("nan"), "low"])
def test_a_bad_memory_budget_is_refused(budget):
    with pytest.raises(ValueError, match="from 0 to 1"):
        NestedCompileRegionOptions(activation_memory_budget=budget)


def test_a_value_that_every_call_computes_alike_is_saved_once():
    block = nested_compile_region(lambda x, mask: (x @ torch.where(mask, 1.0, -1.0)).tanh())

    def fn(x, mask, other):
        return block(block(block(block(x, mask), mask), other), mask)

    args = torch.randn(2, 8, requires_grad=True), torch.rand(8, 8) < 0.5, torch.rand(8, 8) < 0.5
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        torch.compile(fn)(*args)
    assert sum(x.shape == (8, 8) and x.is_floating_point() for x in saved) == 2
    assert_matches_eager(fn, *args)

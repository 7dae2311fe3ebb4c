import copy
import dataclasses
import functools
import inspect

import pytest
from expecttest import assert_expected_inline

import torch
import torch._dynamo.testing
import torch.fx.traceback
from torch._dynamo.testing import EagerAndRecordGraphs
from torch._higher_order_ops.invoke_subgraph import (
    mark_compile_region,
    NestedCompileBackend,
    NestedCompileRegionOptions,
)
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
    run_script,
    strict_regions,  # noqa: F401
)


INDUCTOR, DEFAULT = NestedCompileBackend.INDUCTOR, NestedCompileBackend.DEFAULT


def inductor(**configs):
    return NestedCompileRegionOptions(INDUCTOR, configs)


def calls(fn):
    backend, x = EagerAndRecordGraphs(), torch.randn(4)
    torch.testing.assert_close(
        torch.compile(fn, backend=backend, fullgraph=True)(x), fn(x)
    )
    (gm,) = backend.graphs
    return gm.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )


def configs(nodes):
    return [
        node.meta["custom"]["compile_with_inductor"]["inductor_configs"]
        for node in nodes
    ]


def sine(x):
    return x.sin()


def test_defaults_and_enum_values():
    options = NestedCompileRegionOptions()
    assert (options.backend, options.inductor_configs, options.partitioner) == (
        DEFAULT,
        None,
        None,
    )
    assert [backend.value for backend in NestedCompileBackend] == [
        "inductor",
        "default",
    ]


def test_both_positional_forms_and_replace():
    ours = NestedCompileRegionOptions(
        INDUCTOR, {"max_autotune": True}, "default_partition"
    )
    assert (ours.backend, ours.partitioner, ours.fw_compiler) == (
        INDUCTOR,
        "default_partition",
        None,
    )
    stock = NestedCompileRegionOptions(sine, None, "default_partition", {})
    assert (stock.fw_compiler, stock.decompositions, stock.backend) == (
        sine,
        {},
        DEFAULT,
    )
    changed = dataclasses.replace(ours, partitioner=None, bw_compiler=sine)
    assert (changed.backend, changed.inductor_configs) == (
        INDUCTOR,
        {"max_autotune": True},
    )
    assert (changed.partitioner, changed.bw_compiler) == (None, sine)
    assert dataclasses.replace(stock) == stock


def test_mistakes_are_named_when_the_options_are_made():
    with pytest.raises(ValueError) as error:
        NestedCompileRegionOptions(partitioner="best")
    assert_expected_inline(
        str(error.value),
        """Unknown HOP partitioner config: best. Pass a callable, or one of default_partition, min_cut_rematerialization_partition.""",  # noqa: E501
    )
    with pytest.raises(
        ValueError, match=r"'triton\.cudagraph'\. Did you mean 'triton\.cudagraphs'"
    ):
        inductor(**{"triton.cudagraph": True})
    with pytest.raises(TypeError, match="multiple values for argument 'backend'"):
        NestedCompileRegionOptions(INDUCTOR, backend=INDUCTOR)
    with pytest.raises(TypeError, match="must be a NestedCompileRegionOptions"):
        nested_compile_region(backend_options={"max_autotune": True})


@pytest.mark.parametrize("decorator", [nested_compile_region, mark_compile_region])
def test_options_and_backend_options_exclude_each_other(decorator):
    with pytest.raises(ValueError, match="both options= and backend_options="):
        decorator(sine, options=inductor(), backend_options=inductor())


def test_stock_options_still_reach_the_graph():
    options = NestedCompileRegionOptions(sine, sine)
    with torch._dynamo.config.patch(enable_invoke_subgraph_regional_compile=True):
        block = nested_compile_region(sine, options=options)
    (call,) = calls(lambda x: block(x))
    assert call.meta["custom"] == {"nested_region_config": options}


@pytest.mark.parametrize("decorator", [nested_compile_region, mark_compile_region])
def test_bare_called_and_on_methods(decorator):
    class Model(torch.nn.Module):
        @decorator
        def bare(self, x):
            return x.sin()

        @decorator()
        def called(self, x):
            return x.cos()

        @decorator(backend_options=inductor())
        def forward(self, x, scale=2):
            """Scales."""
            return x * scale

    model = Model()
    nodes = calls(
        lambda x: model(model.called(model.called(model.bare(model.bare(x)))), scale=3)
    )
    assert ["custom" in node.meta for node in nodes] == [False] * 4 + [True]
    assert configs(nodes[4:]) == [{}]
    assert model.forward.__doc__ == "Scales."
    assert str(inspect.signature(model.forward)) == "(x, scale=2)"


def test_modules_and_bound_methods_take_options():
    first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    a = nested_compile_region(first, backend_options=inductor(max_autotune=True))
    b = nested_compile_region(second.forward, backend_options=inductor())
    assert configs(calls(lambda x: b(a(x)))) == [{"max_autotune": True}, {}]


def test_one_function_wrapped_twice_keeps_both_options():
    on, off = (
        nested_compile_region(sine, backend_options=inductor(dce=v))
        for v in (True, False)
    )
    plain = nested_compile_region(sine)
    nodes = calls(lambda x: plain(plain(off(on(off(on(x)))))))
    assert configs(nodes[:4]) == [{"dce": True}, {"dce": False}] * 2
    assert "custom" not in nodes[4].meta
    bodies = [node.args[1] for node in nodes]
    assert bodies[:2] == bodies[2:4] and len(set(bodies)) == 3


def test_closures_from_one_factory_keep_their_options():
    def make(value):
        return nested_compile_region(
            lambda x: x.sin(), backend_options=inductor(dce=value)
        )

    on, off = make(True), make(False)
    assert configs(calls(lambda x: off(on(x)))) == [{"dce": True}, {"dce": False}]


def test_later_edits_change_nothing():
    given = {"pre_grad_fusion_options": {"batch_linear": {}}}
    options = NestedCompileRegionOptions(INDUCTOR, given)
    given["pre_grad_fusion_options"].clear()
    block = nested_compile_region(sine, backend_options=options)
    options.inductor_configs["dce"] = True
    first, second = configs(calls(lambda x: block(block(x))))
    first["pre_grad_fusion_options"].clear()
    assert second == {"pre_grad_fusion_options": {"batch_linear": {}}}


def test_options_override_an_enclosing_annotation():
    block = nested_compile_region(
        sine,
        backend_options=NestedCompileRegionOptions(INDUCTOR, {}, "default_partition"),
    )
    outer = {"compile_with_inductor": {"inductor_configs": {"dce": True}}, "stage": 1}

    def fn(x):
        with torch.fx.traceback.annotate(outer):
            return block(x).cos()

    (call,) = calls(fn)
    assert configs([call]) == [{}]
    assert (call.meta["custom"]["stage"], call.meta["custom"]["partitioner"]) == (
        1,
        "default_partition",
    )
    assert configs(call.graph.find_nodes(op="call_method", target="cos")) == [
        {"dce": True}
    ]


def test_a_default_region_is_not_marked_for_inductor():
    options = NestedCompileRegionOptions(partitioner="default_partition")
    block = nested_compile_region(sine, backend_options=options)
    (call,) = calls(lambda x: block(x))
    assert "compile_with_inductor" not in call.meta["custom"]
    assert call.meta["custom"]["partitioner"] == "default_partition"


def test_importing_torch_loads_the_options_but_not_the_compiler(tmp_path):
    loaded = run_script(tmp_path, "import sys, torch; print(*sys.modules)").split()
    assert "torch._higher_order_ops.regions.options" in loaded
    assert not {"sympy", "torch._dynamo", "torch._inductor"}.intersection(loaded)


class Scaled:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer.weight.sum() * x


HOLDERS = {
    "method": lambda model: model.inner.forward,
    "module": lambda model: model.inner,
    "partial": lambda model: functools.partial(torch.nn.Linear.forward, model.inner),
    "object": lambda model: Scaled(model.inner),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    "options", [None, NestedCompileRegionOptions()], ids=["bare", "options"]
)
def test_a_deep_copy_runs_its_own_weights(holder, options):
    model = torch.nn.ModuleDict({"inner": torch.nn.Linear(4, 4, bias=False)})
    decorate = torch.compiler.nested_compile_region(backend_options=options)
    model.forward = decorate(HOLDERS[holder](model))
    average, x = copy.deepcopy(model), torch.ones(4)
    torch.nn.init.zeros_(average.inner.weight)
    backend = torch._dynamo.testing.EagerAndRecordGraphs()

    def both(x):
        return (model(model(x)), average(average(x)))

    for original, copied in (
        both(x),
        torch.compile(both, backend=backend, fullgraph=True)(x),
    ):
        assert original.any() and not copied.any()
    assert backend.graphs[0].code.count("higher_order.invoke_subgraph(") == 4

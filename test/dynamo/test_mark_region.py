import copy
import inspect
import pickle

import pytest

import torch
from torch import nn
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._inductor import decisions
from torch.compiler import mark_region
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, scale=2.0):
        return self.linear(x).tanh() * scale


def blocks():
    return nn.Sequential(*(Block() for _ in range(4)))


def options(fusion=3):
    return NestedCompileRegionOptions(inductor_configs={"max_fusion_size": fusion})


def regions(model, **how):
    """Compares with eager, and gives each region's calls, bodies and settings."""
    x = torch.randn(3, 8)
    with torch.no_grad(), decisions.collect() as records:
        torch.testing.assert_close(
            torch.compile(model, fullgraph=True, **how)(x), model(x)
        )
    found = [r for r in records if r["kind"] == "region"]
    return [(r["calls"], r["bodies"], list(r["settings"].values())) for r in found]


def test_only_marked_instances_are_regions_and_equal_options_share_a_body():
    model = blocks()
    for block, fusion in zip(model[1:], (3, 5, 3), strict=True):
        assert mark_region(block, options(fusion)) is block
    assert regions(model) == [(2, 1, ["3"]), (1, 1, ["5"])]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_keeps_the_mark_and_runs_its_own_weights(clone):
    model, x = blocks(), torch.randn(3, 8)
    for block in model:
        mark_region(block, options())
    other = clone(model)
    nn.init.zeros_(other[3].linear.weight)
    torch.testing.assert_close(other(x), (other[3].linear.bias.tanh() * 2).expand(3, 8))
    assert regions(other) == [(4, 1, ["3"])]


def halved(x):
    return x / 2


def test_decompositions_are_pickled_with_the_mark():
    table = {torch.ops.aten.tanh.default: halved}
    block = mark_region(Block(), NestedCompileRegionOptions(decompositions=table))
    other, x = pickle.loads(pickle.dumps(block)), torch.randn(3, 8)
    torch.testing.assert_close(
        torch.compile(other, backend="aot_eager")(x), block.linear(x)
    )


def test_gradients_and_hooks_are_eagers():
    # If it needed no gradient, the first call would have a body of its own, which 2.13 inlines.
    model, x = blocks(), torch.randn(3, 8, requires_grad=True)
    model[1].register_forward_hook(lambda module, args, out: out + 1)
    want = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    for block in model:
        mark_region(block)
    backend = torch._dynamo.testing.AotEagerAndRecordGraphs()
    out = torch.compile(model, backend=backend, fullgraph=True)(x)
    torch.testing.assert_close(
        torch.autograd.grad(out.sum(), [*model.parameters()]), want
    )
    assert backend.graphs[0].code.count("higher_order.invoke_subgraph(") == 4


def test_a_mark_after_compiling_takes_effect_and_the_last_one_wins():
    model = blocks()
    assert regions(model) == []
    mark_region(model[0], options(3))
    assert regions(model) == [(1, 1, ["3"])]
    mark_region(model[0], options(5))
    assert regions(model) == [(1, 1, ["5"])]


def test_the_regional_mode_keeps_a_marked_block_apart():
    model = blocks()
    mark_region(model[0], options())
    assert regions(model, mode="regional") == [(1, 1, ["3"]), (3, 1, [])]


def test_the_compiled_module_itself_may_be_marked():
    assert regions(mark_region(Block(), options())) == [(1, 1, ["3"])]


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, x = blocks(), torch.randn(3, 8)
    for block in model:
        mark_region(block, options())
    program = torch.export.export(model, (x,), strict=strict)
    torch.testing.assert_close(program.module()(x), model(x))
    assert program.graph_module.code.count("higher_order.invoke_subgraph(") == 4


def test_the_module_looks_as_before():
    plain, marked = Block(), mark_region(Block())
    assert inspect.signature(marked.forward) == inspect.signature(plain.forward)
    assert (repr(marked), list(marked.state_dict())) == (
        repr(plain),
        list(plain.state_dict()),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Block,), "takes a module instance"),
        ((nn.ModuleList(),), "Mark the modules in it"),
        ((Block(), {"max_fusion_size": 3}), "must be a NestedCompileRegionOptions"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(TypeError, match=message):
        mark_region(*arguments)

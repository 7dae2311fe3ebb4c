"""An exported program with regions computes what the model does."""

import pytest

import torch
from torch import nn
from torch._dynamo.regions.inlining import RegionInlinedWarning
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    inlining_allowed,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


def rand(*shape, grad=True, device="cpu"):
    return torch.randn(*shape or (8, 8), device=device, requires_grad=grad)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    @region
    def step(self, layer, x):
        return x + layer(x).tanh()

    @region
    def finish(self, x):
        return x.sin()

    def forward(self, x):
        for layer in self.layers:
            x = self.step(layer, x)
        return self.finish(self.finish(x))


@pytest.mark.parametrize("strict", [True, False])
def test_export_keeps_one_body_and_trains(strict):
    model, x = Layers(), rand(grad=False)
    program = torch.export.export(model, (x,), strict=strict)
    calls = program.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )
    if strict:
        assert (len(calls), len({call.args[0].target for call in calls})) == (5, 2)
    results = []
    for run in (model, program.module()):
        y = run(x)
        results.append((y, torch.autograd.grad(y.sum(), list(run.parameters()))))
    torch.testing.assert_close(*results)


def assert_exports(fn, x, strict):
    model = type("Model", (nn.Module,), {"forward": lambda self, x: fn(x)})()
    program = torch.export.export(model, (x,), strict=strict)
    assert_matches_eager(fn, x, compiled=program.module())


@pytest.mark.parametrize("strict", [True, False])
def test_export_keeps_keywords_and_side_effects(strict):
    @region
    def block(x, *, losses, scale=1):
        losses.append(x.square().mean())
        return x.sin() * scale

    def fn(x):
        losses = []
        return block(block(x, losses=losses, scale=3), losses=losses) + sum(losses)

    assert_exports(fn, rand(), strict)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])
def test_a_decomposed_export_keeps_a_regions_writes(strict, nested):
    @region
    def update(x, state):
        state.add_(x.detach() * 0.5)
        return x.sin() + state

    block = region(lambda x, state: update(x.cos(), state) * 2) if nested else update

    def fn(x, state):
        return block(block(x, state), state)

    model = type(
        "Model", (nn.Module,), {"forward": lambda self, x, state: fn(x, state)}
    )()
    program = torch.export.export(
        model, (rand(grad=False), rand(grad=False)), strict=strict
    )
    assert_matches_eager(fn, rand(), rand(grad=False), compiled=program.module())
    decomposed = program.run_decompositions().module()
    assert_matches_eager(fn, rand(grad=False), rand(grad=False), compiled=decomposed)


def test_an_exported_region_inside_cond_has_gradients():
    block = region(lambda x: x.sin() * 2)
    assert_exports(
        lambda x: torch.cond(x.sum() > 0, block, block, (x,)), rand(), strict=True
    )


@pytest.mark.parametrize("cause", ["one graph failed", "uses vmap"])
@inlining_allowed()
def test_non_strict_export_inlines_what_it_cannot_keep(cause):
    block = region(
        (lambda x, y: torch.vmap(torch.mul)(x, y)) if "vmap" in cause else breaks
    )
    with pytest.warns(RegionInlinedWarning, match=cause) as caught:
        assert_exports(lambda x: block(block(x, x), x), rand(), strict=False)
    assert sum(w.category is RegionInlinedWarning for w in caught) == 1


def breaks(x, y):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()

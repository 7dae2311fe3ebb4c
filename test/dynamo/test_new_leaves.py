"""Under a mode, requires_grad_() on a tensor that stays in the graph is no graph break."""

import pytest

import torch
from torch import nn
from torch.testing._internal.compile_controls import isolated  # noqa: F401
from torch.utils.checkpoint import checkpoint


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4).requires_grad_(False)
        self.table.register_forward_hook(
            lambda _, __, result: result.requires_grad_(True)
        )
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, tokens):
        x = first = self.table(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False).tanh()
        return x.sum() * (1 + first.requires_grad + first.is_leaf), first * 2


@pytest.mark.parametrize("trains", [True, False])
def test_a_frozen_embedding_before_checkpoints_is_one_graph(trains):
    model, tokens = Adapted(), torch.arange(8)

    def results(fn):
        model.zero_grad()
        with torch.set_grad_enabled(trains):
            values = fn(tokens)
        if trains:
            sum(x.sum() for x in values).backward()
        return (
            values,
            [x.requires_grad for x in values],
            [x.grad for x in model.parameters()],
        )

    compiled = torch.compile(model, mode="regional", fullgraph=True)
    torch.testing.assert_close(results(compiled), results(model))


@pytest.mark.parametrize("way", ["returned", "stored", "read later"])
def test_a_leaf_that_leaves_the_graph_gets_its_gradient(way):
    kept = []

    def fn(x):
        leaf = (x * 2).requires_grad_()
        value = leaf.square().sum()
        if way == "read later":
            value.backward()
            return None, leaf.grad
        kept.extend([leaf] * (way == "stored"))
        return value, leaf if way == "returned" else None

    x = torch.randn(4)
    value, result = torch.compile(fn, mode="regional")(x)
    if value is not None:
        value.backward()
        result = (kept[0] if kept else result).grad
    torch.testing.assert_close(result, 4 * x)

"""Layers that set their own attributes are traced once, and end in eager's state."""

import copy

import pytest

import torch
from torch import nn
from torch._inductor import decisions
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


DEPTH = 4


class Layer(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.linear = body, nn.Linear(4, 4)
        self.state, self.steps = torch.randn(3, 4), 0

    @nested_compile_region
    def forward(self, x):
        return self.body(self, self.linear(x))


def run(layers, x):
    x = x * 1.5
    for layer in layers:
        x = layer(x) + x
    return x.sum() + sum(getattr(layer, "loss", 0) for layer in layers)


def state_of(layers):
    kinds = torch.Tensor, int
    return [
        {name: value for name, value in vars(m).items() if isinstance(value, kinds)}
        | dict(m.named_buffers(recurse=False))
        for m in layers.modules()
    ]


def compare(body, change=lambda layers, step: None):
    """Compares two steps with eager's. Returns the first compile's record."""
    layers = nn.ModuleList(Layer(body) for _ in range(DEPTH))
    sides = (
        (run, copy.deepcopy(layers)),
        (torch.compile(run, backend="aot_eager"), layers),
    )
    with decisions.collect() as records:
        for step in range(2):
            x, results = torch.randn(3, 4, requires_grad=True), []
            for fn, own in sides:
                change(own, step)
                out = fn(own, x)
                gradients = torch.autograd.grad(out, [x, *own.parameters()])
                results.append([out, gradients, state_of(own)])
            torch.testing.assert_close(*results)
    return records[0]


def keep_loss(layer, y):
    layer.loss = y.square().mean()
    return y


def carry_state(layer, y):
    y = y + layer.state
    layer.state = y.detach()
    return y


def count_steps(layer, y):
    layer.steps += 1
    return y * layer.steps


def tag_child(layer, y):
    setattr(layer.linear, "peak", y.detach().amax())  # noqa: B010
    return y / layer.linear.peak


@pytest.mark.parametrize("body", [keep_loss, carry_state, count_steps, tag_child])
def test_one_trace_serves_all_layers(body):
    record = compare(body)
    assert (record["calls"], record["traced"]) == (DEPTH, 1)


@pytest.mark.parametrize("body", [keep_loss, carry_state])
def test_verification_agrees(body):
    with torch._dynamo.config.patch(verify_region_reuse=True):
        assert compare(body)["calls"] == DEPTH


@pytest.mark.parametrize("when", [0, 1])
@pytest.mark.parametrize("index", [0, 2])
def test_a_layer_whose_attribute_is_a_buffer(index, when):
    def change(layers, step):
        if step == when:
            layers[index].register_buffer("state", vars(layers[index]).pop("state"))

    causes = [cause["cause"] for cause in compare(carry_state, change)["causes"]]
    assert bool(causes) == (when == 0)
    if (index, when) == (0, 0):
        assert causes[0] == "it replaces or adds a module's buffer"


def test_a_layer_that_runs_twice_reads_its_own_store():
    def change(layers, step):
        layers[2] = layers[0]

    assert compare(carry_state, change)["traced"] == 2


def test_layers_that_set_an_attribute_of_one_child():
    def change(layers, step):
        for layer in layers:
            layer.linear = layers[0].linear

    def body(layer, y):
        before = getattr(layer.linear, "peak", 1)
        return tag_child(layer, y) * before

    assert compare(body, change)["calls"] == DEPTH


def test_a_count_that_differs():
    def change(layers, step):
        layers[2].steps += 5

    assert compare(count_steps, change)["traced"] == 2

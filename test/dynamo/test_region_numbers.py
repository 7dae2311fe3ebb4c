"""Layers that differ only in floats are traced once, share one body, and match eager."""

import math

import pytest

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._higher_order_ops.regions.graphs import calls_by_body
from torch._inductor import decisions
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)
from torch.utils.checkpoint import checkpoint


RATES = [0.1, 0.2, 0.3, 0.3, 0.5]


class Layer(nn.Module):
    def __init__(self, index, rate, body):
        super().__init__()
        self.index, self.rate, self.body, self.linear = (
            index,
            rate,
            body,
            nn.Linear(8, 8),
        )

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + self.body(self, self.linear(x).tanh())


def stack(body, rates=RATES, call=lambda layer, x: layer(x)):
    layers = nn.ModuleList(Layer(index, rate, body) for index, rate in enumerate(rates))

    def run(x):
        x = x * 0.5
        for layer in layers:
            x = call(layer, x)
        return x

    return layers, run


def compiled_counting(run):
    bodies = []

    def backend(gm, inputs):
        bodies.append(len(calls_by_body(gm)))
        return torch._dynamo.lookup_backend("aot_eager")(gm, inputs)

    return torch.compile(run, backend=backend, fullgraph=True), bodies


def example(**options):
    return torch.randn(16, 8, requires_grad=True, **options)


def drop_path(layer, y):
    if layer.rate == 0.0:
        return y
    keep = 1 - layer.rate
    mask = y.new_empty(y.shape[0], 1).bernoulli_(keep)
    return y * (mask.div_(keep) if keep > 0.0 else mask)


def updating(layer, y):
    y = y.clone()
    y *= layer.rate
    return y.sub_(layer.rate * 2).sin()


BODIES = {
    "drop path": drop_path,
    "two equal draws": lambda layer, y: drop_path(layer, y) - drop_path(layer, y),
    "by flooring": lambda layer, y: (
        y.div(1 - layer.rate) * (layer.rate + torch.rand(16, 1)).floor()
    ),
    "dropout": lambda layer, y: F.dropout(y, p=layer.rate),
    "transposed dropout": lambda layer, y: F.dropout(y.T, layer.rate, True).T,
    "reflected": lambda layer, y: layer.rate - y * 0.25,
    "in place": updating,
    "from an index": lambda layer, y: y / float(layer.index + 1),
    "a root": lambda layer, y: y / math.sqrt(layer.index + 1),
    "a power": lambda layer, y: y * (layer.index + 1) ** -0.5,
    "no dimensions": lambda layer, y: y * (y.mean() - layer.rate),
}


@pytest.mark.parametrize("body", BODIES)
def test_layers_with_other_floats_share_a_trace_and_a_body(body):
    _, run = stack(BODIES[body])
    compiled, bodies = compiled_counting(run)
    assert_matches_eager(run, example(), compiled=compiled, tol=1e-6)
    assert (
        bodies == [1] and counters["compile_regions"]["reused_traces"] == len(RATES) - 1
    )


def test_a_checkpoint_draws_the_same_again():
    _, run = stack(
        drop_path, call=lambda layer, x: checkpoint(layer, x, use_reentrant=False)
    )
    compiled, bodies = compiled_counting(run)
    assert_matches_eager(run, example(), compiled=compiled)
    assert bodies == [1]


def test_verifying_agrees_with_the_changed_body():
    _, run = stack(drop_path)
    with torch._dynamo.config.patch(verify_region_reuse=True):
        assert_matches_eager(run, example(), backend="aot_eager")
    assert counters["compile_regions"]["verified_traces"] == len(RATES) - 1


@pytest.mark.parametrize("body", ["drop path", "dropout"])
def test_rates_at_the_ends_take_their_own_path(body):
    _, run = stack(BODIES[body], [0.5, 0.0, 0.0, 0.2, 0.3, 1.0, 1.0])
    compiled, bodies = compiled_counting(run)
    assert_matches_eager(run, example(), compiled=compiled)
    assert bodies == [3]


def unless_it_raises(compute, error):
    def body(layer, y):
        try:
            compute(layer.index)
        except error:
            return -y
        return y

    return body


OTHER_USES = {
    "a size": lambda layer, y: y * layer.rate * y[: int(layer.rate * 10)].sum(0),
    "a test of the result": lambda layer, y: (
        y * layer.rate if 1 - layer.rate > 0.75 else -y
    ),
    "another op": lambda layer, y: y.clamp(max=layer.rate * 2) * layer.rate,
    "text": lambda layer, y: y * len(f"{layer.rate * 3}"),
    "an equal constant": lambda layer, y: y * (layer.index + 1.0) + y.sin() * 1.0,
    "two at once": lambda layer, y: torch.add(y, layer.rate, alpha=layer.rate),
    "integers": lambda layer, y: (y > 0).long() * layer.rate + y,
    "a constant tensor": lambda layer, y: y * (torch.tensor(2.0) * layer.rate).item(),
    "a rounded number": lambda layer, y: y * math.ceil(layer.rate * 10),
    "a power of another type": lambda layer, y: (
        y if isinstance(2 ** (2 - layer.index), int) else -y
    ),
    "a division that fails": unless_it_raises(lambda i: 1 / (3 - i), ZeroDivisionError),
    "a root that fails": unless_it_raises(lambda i: math.sqrt(2 - i), ValueError),
    "an unused op": lambda layer, y: (y * layer.rate, y * 0.1)[1],
    "a checkpoint": lambda layer, y: checkpoint(
        lambda y: y * layer.rate, y, use_reentrant=False
    ),
}


@pytest.mark.parametrize("use", OTHER_USES)
def test_any_other_use_of_the_float_stays_right(use):
    assert_matches_eager(stack(OTHER_USES[use])[1], example(), backend="aot_eager")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_tensor_of_no_dimensions_is_computed_in_eager_s_precision(dtype):
    layers, run = stack(lambda layer, y: y * (y[0, 0] * layer.rate))
    layers.to(dtype)
    compiled, bodies = compiled_counting(run)
    x = example(dtype=dtype)
    assert torch.equal(compiled(x), run(x)) and bodies == [1]


@pytest.mark.parametrize("index", [0, 3])
def test_changing_a_rate_afterwards_is_noticed(index):
    layers, run = stack(drop_path)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    compiled(example())
    layers[index].rate = 0.9
    assert_matches_eager(run, example(), compiled=compiled)


def test_two_bodies_keep_their_constants():
    _, run = stack(BODIES["reflected"], [0.1, 0.2, 0.1, 0.2])
    compiled, bodies = compiled_counting(run)
    assert_matches_eager(run, example(), compiled=compiled)
    assert bodies == [2]


@on_each_device
def test_inductor_draws_as_eager_under_fallback_random(device):
    layers, run = stack(lambda layer, y: F.dropout(drop_path(layer, y), layer.rate))
    layers.to(device)
    with decisions.collect() as records:
        assert_matches_eager(
            run, example(device=device), options={"fallback_random": True}
        )
    assert {record["bodies"] for record in records if record["kind"] == "region"} == {1}


@on_each_device
def test_inductor_drops_at_each_rate_and_scales_in_full_precision(device):
    @torch.compiler.nested_compile_region
    def block(x, settings):
        keep = 1 - settings.rate
        return (
            F.dropout(x, settings.rate),
            torch.empty_like(x).bernoulli_(keep),
            x * keep,
        )

    layers, _ = stack(None)
    x = (torch.rand(1 << 14, device=device) + 1).bfloat16()
    with decisions.collect() as records:
        results = torch.compile(
            lambda x: [block(x, layer) for layer in layers], fullgraph=True
        )(x)
    assert [record["bodies"] for record in records if record["kind"] == "region"] == [1]
    for rate, (dropped, drawn, scaled) in zip(RATES, results, strict=True):
        for mask in (dropped != 0, drawn):
            assert mask.float().mean().item() == pytest.approx(1 - rate, abs=0.02)
        torch.testing.assert_close(dropped, x / (1 - rate) * (dropped != 0))
        assert torch.equal(scaled, x * (1 - rate))


def test_equal_calls_of_a_random_op_are_not_merged():
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    op = define_op(noise, tags=[torch.Tag.nondeterministic_seeded])

    def run(x):
        like = x.detach()
        return x * op(like), x * op(like)

    assert_matches_eager(run, example(), backend="aot_eager")

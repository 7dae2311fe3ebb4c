"""What ``hoist_from_regions`` moves to the caller, and how counters stay out of CUDA graphs."""

import copy
from unittest import mock

import pytest

import torch
import torch._inductor.compile_fx
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import controls
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    gpu,
    isolated,  # noqa: F401
    partitioned_on_cpu,
    strict_regions,  # noqa: F401
)


def graphs_of(fn, *args):
    """Compares with eager, and returns the ops of the outer graph and of its bodies."""
    found = []

    def note(gm, *rest, prepare=controls.before_lowering):
        prepare(gm, *rest)
        found.extend(
            [str(n.target) for n in module.graph.nodes] for module in gm.modules()
        )

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(controls, "before_lowering", note)
        assert_matches_eager(fn, *args, options={"hoist_from_regions": True})
    assert len(found) > 1
    return found[0], [op for body in found[1:] for op in body]


@nested_compile_region
def rotate(x, angles):
    return (x * angles.cos()).tanh()


def test_what_all_calls_compute_alike_is_computed_once():
    def fn(x, angles):
        return rotate(rotate(rotate(x, angles), angles), angles)

    outer, body = graphs_of(fn, torch.randn(4, 8), torch.randn(8))
    assert outer.count("aten.cos.default") == 1 and "aten.cos.default" not in body


def written_between(x, angles):
    x = rotate(x, angles)
    angles.mul_(2)
    return rotate(x, angles)


def written_through_a_view(x, angles):
    x = rotate(x, angles)
    angles[:4] += 1
    return rotate(x, angles)


@nested_compile_region
def advances(x, angles):
    y = x * angles.cos()
    angles.add_(1)
    return y


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, angles: rotate(rotate(x, angles), angles + 1),
        written_between,
        written_through_a_view,
        lambda x, angles: advances(advances(x, angles), angles),
    ],
    ids=["other", "written between", "through a view", "written inside"],
)
def test_what_differs_between_calls_stays(fn):
    outer, body = graphs_of(fn, torch.randn(4, 8), torch.randn(8))
    assert "aten.cos.default" in body and "aten.cos.default" not in outer


def test_each_call_returns_a_tensor_of_its_own_and_draws_its_own_numbers():
    @nested_compile_region
    def block(angles):
        return angles.cos(), torch.rand_like(angles)

    def fn(angles):
        return [*block(angles), *block(angles)]

    with torch.no_grad():
        table, noise, same_table, other_noise = torch.compile(
            fn, options={"hoist_from_regions": True}
        )(torch.randn(8))
    assert torch.equal(table, same_table) and table.data_ptr() != same_table.data_ptr()
    assert not torch.equal(noise, other_noise)


@nested_compile_region
def counts(x, length):
    y = x + length
    length.add_(1)
    return y


def test_the_counters_of_all_calls_advance_in_one_kernel():
    def fn(x, a, b, c):
        return counts(counts(counts(x, a), b), c)

    outer, body = graphs_of(fn, torch.randn(4), *map(torch.tensor, (3, 5, 7)))
    assert "aten._foreach_add_.Scalar" in outer and "aten.copy_.default" not in body


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, a, b: counts(counts(x, a), a) + b,
        lambda x, a, b: counts(counts(x, a) * a, b),
    ],
    ids=["passed twice", "read afterwards"],
)
def test_a_counter_that_is_seen_again_advances_in_its_place(fn):
    outer, _ = graphs_of(fn, torch.randn(4), torch.tensor(3), torch.tensor(5))
    assert "aten._foreach_add_.Scalar" not in outer


class Window(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def forward(self, x):
        positions = torch.arange(self.seen, self.seen + 1, device=x.device)
        shown = torch.arange(8, device=x.device) <= self.seen
        self.seen += 1
        return torch.where(shown, x.sin(), positions * 0.5) + torch.full_like(
            x, self.seen
        )


def run_steps(device, starts=(2, 2)):
    model, x = nn.Sequential(*map(Window, starts)), torch.randn(8, device=device)
    eager, compiled = (
        copy.deepcopy(model),
        torch.compile(model, mode="regional-autotune"),
    )
    with torch.no_grad():
        for _ in range(6):
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(compiled(x), eager(x))
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("starts", [(2, 2), (2, 4, 2)], ids=str)
def test_no_partition_takes_a_counter(starts):
    with partitioned_on_cpu() as partitions:
        run_steps("cpu", starts)
    assert len(partitions.arguments) == 6
    assert all(
        torch.is_tensor(value)
        for arguments in partitions.arguments
        for value in arguments
    )


class WarmedUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.steps = nn.Parameter(torch.randn(8)), 0

    def forward(self, x):
        self.steps += 1
        y = (x * self.gain).sin() * min(1.0, self.steps / 4)
        return y + (self.steps - y).mean() / self.steps


def train(model, device):
    model, x = model.to(device), torch.randn(8, device=device)
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, mode="regional-autotune")
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        got, want = (
            torch.autograd.grad(run(x).sum(), [*run.parameters()])
            for run in (compiled, eager)
        )
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("blocks", [1, 3])
def test_no_partition_takes_a_counter_in_training(blocks):
    with partitioned_on_cpu() as partitions:
        train(nn.Sequential(*(WarmedUp() for _ in range(blocks))), "cpu")
    assert len(partitions.arguments) == 12
    assert all(torch.is_tensor(x) for given in partitions.arguments for x in given)


@gpu
@pytest.mark.parametrize("blocks", [1, 3])
def test_a_counter_in_training_causes_no_new_recording(blocks):
    begin = torch.cuda.CUDAGraph.capture_begin
    with mock.patch.object(
        torch.cuda.CUDAGraph, "capture_begin", autospec=True, side_effect=begin
    ) as spy:
        train(nn.Sequential(*(WarmedUp() for _ in range(blocks))), "cuda")
    # Forward, backward, and an empty graph that keeps their pool.
    assert spy.call_count in (2, 3) and not counters["inductor"]["cudagraph_skips"]


@gpu
def test_a_counter_causes_no_new_recording():
    from torch._inductor.cudagraph_partition.recording import Recording

    with mock.patch.object(
        Recording, "record", autospec=True, side_effect=Recording.record
    ) as spy:
        run_steps("cuda")
    assert spy.call_count == 1 and not counters["inductor"]["cudagraph_skips"]

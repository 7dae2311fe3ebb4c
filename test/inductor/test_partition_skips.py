"""What cannot be captured keeps only itself out of CUDA graphs, and never silently."""

import pytest

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor import config, cudagraph_trees
from torch._library.opaque_object import register_opaque_type
from torch._opaque_base import OpaqueBase
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    gpu,
    isolated,  # noqa: F401
    partitioned_on_cpu,
    strict_regions,  # noqa: F401
)


either_replay = pytest.mark.parametrize(
    "direct", [False, True], ids=["trees", "direct"]
)


class Gain(OpaqueBase):
    value = 0.0


register_opaque_type(Gain, typ="reference")


def replays(fn, arguments_at, direct, monkeypatch):
    """Check five steps against eager, and return how many graphs the last one replayed."""
    settings = {"triton.cudagraphs": True, "triton.cudagraph_direct_replay": direct}
    run, replay, seen = (
        torch.compile(fn, options=settings),
        torch.cuda.CUDAGraph.replay,
        [],
    )
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda self: seen.append(replay(self))
    )
    for step in range(5):
        seen.clear()
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            torch.testing.assert_close(run(*(args := arguments_at(step))), fn(*args))
    return len(seen)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (w @ w) @ w + x.median(),
        lambda x, w: (x.sin(), w.cos() * 2),
        lambda x, w: (x.sum(0) @ w).sin() @ w,
        lambda x, w: ((x.T @ x) @ w) @ w,
    ],
    ids=["dynamic input", "static pointwise", "static after dynamic", "matmuls"],
)
@config.patch({"triton.cudagraph_skip_dynamic_graphs": True})
def test_skipping_dynamic_graphs_captures_the_static_ops_alone(fn):
    torch._dynamo.mark_dynamic(x := torch.randn(11, 8), 0)
    with partitioned_on_cpu() as partitions:
        assert_matches_eager(fn, x, torch.randn(8, 8))
    taken = [x for arguments in partitions.arguments for x in arguments]
    assert taken and all(torch.is_tensor(x) and 11 not in x.shape for x in taken)


@gpu
@pytest.mark.parametrize("wants_error", [False, True])
def test_a_graph_with_nothing_to_capture(wants_error):
    def double(x: Tensor) -> Tensor:
        return x * 2

    op, x = (
        define_op(double, tags=[torch.Tag.cudagraph_unsafe]),
        torch.randn(8, device="cuda"),
    )
    settings = {"triton.cudagraphs": True, "triton.cudagraph_or_error": wants_error}
    run = torch.compile(lambda x: op(x), options=settings)
    if wants_error:
        with pytest.raises(RuntimeError, match="tagged cudagraph_unsafe"):
            run(x)
    else:
        torch.testing.assert_close(run(x), x * 2)
        assert cudagraph_trees.get_manager(0, create_if_none_exists=False) is None


@gpu
@either_replay
def test_a_region_may_read_a_cpu_scalar(direct, monkeypatch):
    layer = nested_compile_region(lambda x, w, scale: x + (x @ w).sin() * scale)

    def fn(x, w, scale):
        return layer(layer(x, w, scale), w, scale)

    def arguments(step):
        return (
            *torch.randn(2, 8, 8, device="cuda"),
            torch.tensor(step + 0.5),
        )

    assert replays(fn, arguments, direct, monkeypatch)
    assert not counters["inductor"]["cudagraph_skips"]


@gpu
@either_replay
def test_an_opaque_argument_keeps_only_its_op_out(direct, monkeypatch):
    def amplify(x: Tensor, gain: Gain) -> Tensor:
        return x * gain.value

    op, gain = define_op(amplify, fake=lambda x, gain: torch.empty_like(x)), Gain()

    def arguments(step):
        gain.value = step + 0.5
        return torch.randn(8, device="cuda"), gain

    assert (
        replays(lambda x, gain: op(x.sin(), gain).cos(), arguments, direct, monkeypatch)
        == 2
    )

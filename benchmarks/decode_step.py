"""A decode step of a Llama-shaped stack, with its attention op kept out of CUDA graphs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import common

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch._inductor import config


LAYERS, HIDDEN, HEADS, INNER, CONTEXT = 28, 1024, 16, 3072, 256
BATCHES = (1, 32)
HAND = "split by hand into raw CUDA graphs"
BARE = "the same, skipping autograd's dispatch"
UNSPLIT = "one unsplit CUDA graph"

cache: dict[int, tuple[Tensor, Tensor]] = {}


def rand(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16) * 0.02


@torch.library.custom_op("decode::attention", mutates_args=("out",))
def attention(q: Tensor, out: Tensor) -> None:
    keys, values = cache[rows := q.size(0)]
    attended = F.scaled_dot_product_attention(q.view(rows, HEADS, 1, -1), keys, values)
    out.copy_(attended.view(rows, HIDDEN))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shapes = [(HIDDEN, HIDDEN)] * 2 + [(2 * INNER, HIDDEN), (HIDDEN, INNER)]
        self.q, self.o, self.up, self.down = (
            nn.Parameter(rand(*shape)) for shape in shapes
        )
        self.norm1, self.norm2 = (nn.Parameter(rand(HIDDEN) + 1) for _ in range(2))

    def before(self, x: Tensor) -> Tensor:
        return F.linear(F.rms_norm(x, (HIDDEN,), self.norm1), self.q)

    def after(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + F.linear(attended, self.o)
        gate, up = F.linear(F.rms_norm(x, (HIDDEN,), self.norm2), self.up).chunk(2, -1)
        return x + F.linear(F.silu(gate) * up, self.down)

    def forward(self, x: Tensor) -> Tensor:
        q = self.before(x)
        out = torch.empty_like(q)
        attention(q, out)
        return self.after(x, out)


def by_hand(layers: Any, x: Tensor) -> Callable[[], Tensor]:
    before, after = (
        torch.compile(fn, dynamic=False) for fn in (Layer.before, Layer.after)
    )
    out, pieces, op = torch.zeros_like(x), [], torch.ops.decode.attention.default
    before(layers[0], after(layers[0], x, out))
    for index in range(LAYERS + 1):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x = after(layers[index - 1], x, out) if index else x
            pieces.append(
                (graph, before(layers[index], x) if index < LAYERS else None, x)
            )

    def step() -> Tensor:
        for graph, q, _ in pieces:
            graph.replay()
            if q is not None:
                op(q, out)
        return x

    return step


def below_autograd(step: Callable[[], Tensor]) -> Tensor:
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return step()


def compiled(
    layers: Any,
    x: Tensor,
    regions: bool,
    settings: dict[str, Any],
    split_above: int | None = None,
) -> Callable[[], Tensor]:
    call = (
        torch.compiler.nested_compile_region(Layer.forward)
        if regions
        else Layer.forward
    )

    def model(x: Tensor) -> Tensor:
        for layer in layers:
            x = call(layer, x)
        return x

    # This gives each row its own compile cache.
    model.__code__ = model.__code__.replace()
    fn = torch.compile(model, fullgraph=True, dynamic=False, options=settings)

    def step() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return fn(x)

    if split_above is None:
        step()
        return step
    from torch._inductor.scheduler import register_should_partition_rule

    with register_should_partition_rule(
        attention, lambda q, out: q.shape[0] > split_above
    ):
        step()
    return step


def measure(batch: int, who: str) -> None:
    torch.manual_seed(0)
    layers, x = (
        nn.Sequential(*(Layer() for _ in range(LAYERS))),
        rand(batch, HIDDEN) * 50,
    )
    layers.requires_grad_(False)
    cache[batch] = tuple(
        rand(batch, HEADS, CONTEXT, HIDDEN // HEADS) * 50 for _ in "kv"
    )
    graphs = {"triton.cudagraphs": True}
    named = {**graphs, "custom_should_partition_ops": ["decode::attention"]}
    direct = {**graphs, "triton.cudagraph_direct_replay": True}
    rows: dict[str, tuple[Any, ...]] = {"split at attention": (False, named)}
    if who == "stock":
        rows["compiled, no CUDA graphs"] = (False, {})
    elif who == "ours":
        rows["split at attention, regions"] = (True, graphs, 0)
    else:
        rows = {
            "split at attention, direct replay": (False, direct, 0),
            "split at attention, direct replay, regions": (True, direct, 0),
            "split above batch 8": (False, graphs, 8),
            "split above batch 8, direct replay, regions": (True, direct, 8),
            UNSPLIT: (False, graphs),
        }
    steps = {name: compiled(layers, x, *arguments) for name, arguments in rows.items()}
    for step in steps.values():
        common.wall_seconds(step, 3)
    # This goes last: recording the others frees cuBLAS's workspace.
    steps[HAND] = by_hand(layers, x)
    steps[BARE] = functools.partial(below_autograd, steps[HAND])
    want = layers(x).float()
    for name, step in steps.items():
        error = (step().float() - want).norm() / want.norm()
        assert error < 0.05, f"{name} differs from eager by {error}"
    samplers = {
        name: functools.partial(common.wall_seconds, steps[name], 20) for name in steps
    }
    common.serve(None, samplers)


def report() -> None:
    groups = "stock", "ours", "ours, with options"
    children = {
        (batch, who): common.start(str(batch), who, stock=who == "stock")
        for batch in BATCHES
        for who in groups
    }
    _, times = common.measure_in_turns(children, 12)
    print(f"{common.hardware()}\n")
    rows = []
    for who in groups:
        for name in times[BATCHES[0], who]:
            row = [name, who]
            for batch in BATCHES:
                own = times[batch, who]
                row += [f"{own[name] * 1e6:,.0f}", f"{own[name] / own[HAND]:.2f}"]
            rows.append(row)
    columns = [
        text for batch in BATCHES for text in (f"batch {batch}, us", "/ by hand")
    ]
    common.table([f"{LAYERS} layers", "torch", *columns], rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        report()
    else:
        with torch.no_grad(), config.patch(compile_threads=2):
            measure(int(sys.argv[1]), sys.argv[2])

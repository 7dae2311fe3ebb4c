"""Splits at attention, and captures each partition itself: one CUDA graph for each batch size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn, Tensor
from torch._inductor.utils import set_customized_partition_wrappers
from torch.compiler import register_should_partition_rule


step = {"batch": 0, "scale": 1.0}  # what an engine sets on the host before each step
graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Any]] = {}


@torch.library.custom_op("serving::attention", mutates_args=("out",))
def attention(q: Tensor, out: Tensor) -> None:
    out.copy_((q * step["scale"]).softmax(-1))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.o = nn.Linear(64, 64), nn.Linear(64, 64)

    @torch.compiler.nested_compile_region
    def forward(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        attention(self.q(x), out)
        return x + self.o(out)


def capture_by_batch_size(
    partition: Callable[..., Any], metadata: Any
) -> Callable[..., Any]:
    """Every input keeps its address: it is a weight, the engine's buffer or a graph's output."""

    def run(args: list[Any]) -> Any:
        key = metadata.partition_index, int(step["batch"])
        if not step["batch"]:
            # This is the warm-up, in which kernels are compiled and tuned.
            return partition(args)
        if key not in graphs:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                graphs[key] = graph, partition(args)
        graph, outputs = graphs[key]
        graph.replay()
        return outputs

    return run


device = "cuda" if torch.cuda.is_available() else "cpu"
register_should_partition_rule(attention, lambda q, out: True)
set_customized_partition_wrappers(capture_by_batch_size)
model = nn.Sequential(*(Layer() for _ in range(3))).to(device)
compiled, buffer = torch.compile(model, dynamic=True), torch.zeros(8, 64, device=device)
with torch.no_grad():
    compiled(buffer[:4])
    for index, batch in enumerate([2, 4, 8] * 3):
        step.update(batch=batch, scale=index)
        x = buffer[:batch].normal_()
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
print(
    f"captured {len(graphs)} graphs"
    if device == "cuda"
    else "no GPU, so nothing was captured"
)

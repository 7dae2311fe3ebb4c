"""Trains a stack whose layers are one region, with its own settings and partitioner."""

import torch
from torch import nn, Tensor
from torch._inductor import decisions
from torch.compiler import (
    NestedCompileBackend,
    NestedCompileRegionOptions,
)


options = NestedCompileRegionOptions(
    backend=NestedCompileBackend.INDUCTOR,
    inductor_configs={"coordinate_descent_tuning": True},
    partitioner="min_cut_rematerialization_partition",
)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(64, 64)

    @torch.compiler.nested_compile_region(backend_options=options)
    def forward(self, x: Tensor) -> Tensor:
        return x + self.linear(x).tanh()


device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(*(Block() for _ in range(4))).to(device)
x = torch.randn(8, 64, device=device, requires_grad=True)
with decisions.collect() as records:
    (got,) = torch.autograd.grad(torch.compile(model)(x).sum(), x)
torch.testing.assert_close(
    got, *torch.autograd.grad(model(x).sum(), x), rtol=1e-4, atol=1e-4
)
print(*map(decisions.describe, records), sep="\n")

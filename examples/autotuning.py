"""Tunes an RMSNorm op. The fastest candidate is wrong, and is dropped."""

import torch
from torch import Tensor
from torch._inductor import decisions
from torch.compiler import (
    CustomOpConfig,
    register_custom_op_autotuning,
)


@torch.library.custom_op("example::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


rms_norm.register_fake(lambda x, weight: torch.empty_like(x))


def in_parts(x: Tensor, weight: Tensor, parts: int) -> Tensor:
    squares = x.square().unflatten(-1, (parts, -1)).sum(-1).sum(-1, keepdim=True)
    return x * torch.rsqrt(squares / x.shape[-1] + 1e-6) * weight


def forgets_weight(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


register_custom_op_autotuning(
    rms_norm,
    configs=[
        CustomOpConfig(),  # the op's own body, inlined
        CustomOpConfig(in_parts, parts=8),
        CustomOpConfig(forgets_weight),
    ],
)


def model(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x + 1, weight).relu()


device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = torch.randn(32, 1024, device=device), torch.randn(1024, device=device)
with decisions.collect() as records:
    torch.testing.assert_close(torch.compile(model)(*inputs), model(*inputs))
print(*map(decisions.describe, records), sep="\n")

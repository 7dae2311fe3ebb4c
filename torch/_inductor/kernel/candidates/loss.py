"""An output projection and its cross-entropy, a chunk of tokens at a time.

The loss is a scalar, so its gradients are known up to a factor as soon as a chunk's logits are.
They are computed then, and backward only scales them. Nothing is computed twice, and neither the
logits nor their gradient ever exist whole.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ...working_memory import allow_measuring


# With fewer rows, a chunk's matmuls wait for the weight and its gradient.
_FEWEST_ROWS = {"cpu": 16}
_FEWEST_ROWS_ON_GPUS = 1024
_ALIGNMENT = 64


def _rows_in_torch(
    logits: Tensor,
    targets: Tensor,
    losses: Tensor,
    ignore_index: int,
    scale: float,
    cap: float | None,
) -> None:
    """Do what ``loss_kernel.cross_entropy_rows`` does, on any device."""
    x, slope = logits.to(losses.dtype) * scale, scale
    if cap is not None:
        slope = x.tanh_().square().neg_().add_(1).mul_(scale * cap)  # type: ignore[assignment]
        x.mul_(cap)
    x = x.log_softmax(1)
    losses.copy_(F.nll_loss(x, targets, ignore_index=ignore_index, reduction="none"))
    counts = (targets != ignore_index)[:, None]
    x.exp_().scatter_add_(1, targets[:, None] * counts, x.new_full(counts.shape, -1))
    logits.copy_(x.mul_(slope).masked_fill_(~counts, 0))


def _results(x: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    precise = torch.promote_types(x.dtype, torch.float32)
    shapes = [x.shape, weight.shape, weight.shape[:1]]
    return [x.new_empty(x.shape[:1], dtype=precise)] + [
        x.new_empty(shape if is_wanted else [0], dtype=dtype)
        for shape, is_wanted, dtype in zip(
            shapes, wanted, [x.dtype, x.dtype, precise], strict=True
        )
    ]


@torch.library.custom_op("inductor::chunked_cross_entropy", mutates_args=())
def _losses_and_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    wanted: list[bool],
    ignore_index: int,
    scale: float,
    cap: float | None,
    chunks: int,
) -> list[Tensor]:
    """Return each token's loss, and the wanted gradients of their sum for the first three."""
    take_rows = _rows_in_torch
    if x.is_cuda and x.dtype != torch.float64:
        from .loss_kernel import cross_entropy_rows as take_rows
    losses, x_gradient, weight_gradient, bias_gradient = results = _results(
        x, weight, wanted
    )
    if not len(x):
        return [result.zero_() for result in results]
    rows = max(
        -(-len(x) // chunks), _FEWEST_ROWS.get(x.device.type, _FEWEST_ROWS_ON_GPUS)
    )
    rows, width, targets = (
        min(rows + -rows % 16, len(x)),
        len(weight),
        targets.contiguous(),
    )
    scratch = x.new_empty(rows, width + -width % _ALIGNMENT)[:, :width]
    bias_gradient.zero_()
    for start in range(0, len(x), rows):
        chunk = slice(start, start + rows)
        logits = scratch[: len(x[chunk])]
        if bias is None:
            torch.mm(x[chunk], weight.T, out=logits)
        else:
            torch.addmm(bias, x[chunk], weight.T, out=logits)
        take_rows(logits, targets[chunk], losses[chunk], ignore_index, scale, cap)
        if wanted[0]:
            torch.mm(logits, weight, out=x_gradient[chunk])
        if wanted[1]:
            weight_gradient.addmm_(logits.T, x[chunk], beta=min(start, 1))
        if wanted[2]:
            bias_gradient += logits.sum(0, dtype=bias_gradient.dtype)
    return results


@_losses_and_gradients.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Any, targets: Any, wanted: list[bool], *_: Any
) -> Any:
    return _results(x, weight, wanted)


@register_flop_formula(torch.ops.inductor.chunked_cross_entropy)
def _flops(
    x: Any, weight: Any, bias: Any, targets: Any, wanted: Any, *_: Any, **__: Any
) -> int:
    return 2 * x[0] * x[1] * weight[0] * (1 + wanted[0] + wanted[1])


allow_measuring(_losses_and_gradients._opoverload)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, bias, targets, count, *options = arguments
        wanted = list(ctx.needs_input_grad[:3])
        losses, *gradients = _losses_and_gradients(
            x, weight, bias, targets, wanted, *options
        )
        ctx.save_for_backward(count, *gradients)
        ctx.dtype = x.dtype
        return losses.sum() / count

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        count, *gradients = ctx.saved_tensors
        factor = gradient / count.clamp(min=1)
        scaled = [
            (x.to(factor.dtype) * factor).to(ctx.dtype) if is_wanted else None
            for x, is_wanted in zip(gradients, ctx.needs_input_grad, strict=False)
        ]
        return *scaled, *[None] * (len(ctx.needs_input_grad) - len(scaled))


def chunked_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    rows: Any,
    transposed: bool,
    ignore_index: int,
    is_mean: bool,
    scale: float,
    cap: float | None,
    matmul_dtype: torch.dtype,
    dtype: torch.dtype,
    chunks: int,
) -> Tensor:
    """Return the cross-entropy of ``linear(x, weight, bias) * scale``, or ``cap * tanh`` of that.

    ``rows`` has the start, stop and step of a slice for each of the first dimensions of ``x``.
    """
    x = x[tuple(slice(*bounds) for bounds in rows)]
    x, weight = x.reshape(-1, x.shape[-1]), weight.T if transposed else weight
    x, weight, targets = (
        x.to(matmul_dtype),
        weight.to(matmul_dtype),
        targets.reshape(-1),
    )
    counts = targets != ignore_index
    is_valid = ~counts | ((targets >= 0) & (targets < weight.shape[0]))
    torch._assert_async(
        is_valid.all(), "A target of the cross-entropy is out of bounds"
    )
    count = counts.sum() if is_mean else targets.new_ones(())
    bias = None if bias is None else bias.to(matmul_dtype)
    return _Loss.apply(
        x, weight, bias, targets, count, ignore_index, scale, cap, chunks
    ).to(dtype)

"""An embedding whose backward adds up gradients in a row for each token, not for each class.

PyTorch's fills a whole table in float32 first. That is the peak of a step that keeps few
activations, since all other gradients exist by then.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx._analysis.layouts import numel, shape_of
from torch.fx._analysis.values import value_of

from ...fusion.declaration import Example, fused_kernel, FusedKernel
from ...fusion.expressions import Captured, MatchedOp, Op
from ...fusion.idioms.checks import when
from ...op_tuning.sizes import Point
from ...pattern_matcher import KeywordArg


aten = torch.ops.aten


def _is_plain_lookup(op: MatchedOp) -> Captured:
    given, (indices, weight) = op.arguments, op.operands
    is_plain = given["max_norm"] is None and not (
        given["scale_grad_by_freq"] or given["sparse"]
    )
    # This is no limit of the kernel's, which would cost a trace to find: with more tokens it saves nothing.
    saves = 0 < 2 * Point()(numel(indices)) <= Point()(shape_of(weight)[0])
    return when(
        is_plain and saves and value_of(op.node).requires_grad,
        indices=indices,
        weight=weight,
        padding=given["padding_idx"],
    )


@fused_kernel(version=2)
class Embedding(FusedKernel):
    pattern = Op(
        F.embedding,
        KeywordArg("source0"),
        KeywordArg("source1"),
        check=_is_plain_lookup,
    )
    examples = (
        Example(lambda i, w: F.embedding(i, w, padding_idx=3), [1, 3, 7, 1], (20, 8)),
    )
    has_backward = True

    indices: Tensor
    weight: Tensor
    padding: int | None

    def why_untimed(self) -> str:
        return "it writes less"

    def run(self) -> Tensor:
        return _Lookup.apply(self.indices, self.weight, self.padding)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indices: Tensor, weight: Tensor, padding: int | None
    ) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.classes, ctx.padding = weight.shape[0], padding
        return F.embedding(indices, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:  # type: ignore[override]
        indices = ctx.saved_tensors[0].reshape(-1).long()
        rows = gradient.reshape(-1, gradient.shape[-1])
        precise = rows.to(torch.promote_types(rows.dtype, torch.float32))
        # Each class that occurs gets the row of one of its tokens, whichever is written last.
        tokens = torch.arange(indices.shape[0], device=indices.device)
        row_of = indices.new_full([ctx.classes], -1).index_put([indices], tokens)
        sums = torch.zeros_like(precise).index_put(
            [row_of[indices]], precise, accumulate=True
        )
        occurs = row_of >= 0
        if ctx.padding is not None:
            occurs &= (
                torch.arange(ctx.classes, device=indices.device)
                != ctx.padding % ctx.classes
            )
        return None, torch.where(occurs[:, None], sums[row_of], 0).to(rows.dtype), None

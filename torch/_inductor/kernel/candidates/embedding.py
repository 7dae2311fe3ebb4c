"""An embedding whose backward adds up gradients in a row for each token, not for each class.

PyTorch's fills a whole table in float32 first. That is the peak of a step that keeps few
activations, since all other gradients exist by then.
"""

from __future__ import annotations

from typing import Any, cast, TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.regions.graphs import value_of

from ...op_tuning.options import CustomOpConfig, Registration
from ...op_tuning.sizes import Point
from ...op_tuning.training.sites import Site


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch._ops import OpOverload
    from torch.fx import GraphModule


_ARGUMENTS = (
    "input",
    "weight",
    "padding_idx",
    "max_norm",
    "norm_type",
    "scale_grad_by_freq",
    "sparse",
)


class _Embedding(torch.autograd.Function):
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


def compact_gradient(indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    return _Embedding.apply(indices, weight, padding)


_OPTIONS = Registration(
    cast("OpOverload", None), "embedding", (CustomOpConfig(compact_gradient),)
)


def find(gm: GraphModule) -> Iterator[Site]:
    for node in gm.graph.find_nodes(op="call_function", target=F.embedding):
        given: Any = dict(zip(_ARGUMENTS, node.args, strict=False)) | dict(node.kwargs)
        is_plain = given.get("max_norm") is None and not any(
            map(given.get, _ARGUMENTS[-2:])
        )
        indices, weight, padding = map(given.get, _ARGUMENTS[:3])
        tokens = Point()(value_of(indices).numel())
        if is_plain and 0 < 2 * tokens <= Point()(value_of(weight).shape[0]):
            arguments = {"indices": indices, "weight": weight, "padding": padding}
            yield Site(_OPTIONS, arguments, [node], True, untimed="it writes less")

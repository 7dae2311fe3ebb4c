"""Finds, in Dynamo's graph, a projection whose logits only go into a cross-entropy."""

from __future__ import annotations

import operator
from typing import Any, cast, TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch._functorch._aot_autograd.regions.memory.limit import limit_in_bytes
from torch._higher_order_ops.regions.graphs import value_of

from ...op_tuning.options import CustomOpConfig, Registration
from ...op_tuning.patterns.skeleton import same_shape, same_size
from ...op_tuning.training.sites import Site
from .loss import chunked_loss


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch._ops import OpOverload
    from torch.fx import GraphModule, Node


_LOSS_ARGUMENTS = {
    "input": None,
    "target": None,
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}
_RESHAPES = "view", "reshape", "flatten", "contiguous", torch.reshape, torch.flatten
_CASTS = "float", "to", "type"
_PRODUCTS = "mul", operator.mul, torch.mul
_QUOTIENTS = "div", operator.truediv, torch.div
_MATMULS = "matmul", "mm", operator.matmul, torch.matmul, torch.mm

_OPTIONS = Registration(
    cast("OpOverload", None),
    "chunked_loss",
    tuple(CustomOpConfig(chunked_loss, chunks=chunks) for chunks in (8, 4, 2)),
    # A tie goes to the smaller peak. Times of matmuls this large drift by several percent.
    allowed_slowdown=1.1,
)


def find(gm: GraphModule) -> Iterator[Site]:
    for loss in gm.graph.find_nodes(op="call_function", target=F.cross_entropy):
        if arguments := _arguments(loss):
            untimed = (
                limit_in_bytes()
                and "it needs the least memory, and memory_limit is set"
            )
            yield Site(_OPTIONS, arguments, [loss], True, _arrange, untimed or None)


def _arguments(loss: Node) -> dict[str, Any] | None:
    given: Any = (
        _LOSS_ARGUMENTS
        | dict(zip(_LOSS_ARGUMENTS, loss.args, strict=False))
        | loss.kwargs
    )
    unsupported = "weight", "size_average", "reduce", "label_smoothing"
    if (
        any(given[name] != _LOSS_ARGUMENTS[name] for name in unsupported)
        or given["reduction"] not in ("mean", "sum")
        or type(given["ignore_index"]) is not int
        or value_of(given["target"]).dtype != torch.int64
        or (logits := _with_classes_last(given["input"])) is None
        or (found := _projection(logits)) is None
    ):
        return None
    names = "x", "weight", "bias"
    return {
        **{name: found.pop(name) for name in names},
        "targets": given["target"],
        "ignore_index": given["ignore_index"],
        "is_mean": given["reduction"] == "mean",
        "dtype": value_of(loss).dtype,
        **found,
    }


def _with_classes_last(node: Node) -> Node | None:
    """The loss takes classes in dimension 1, so a batch of sequences comes transposed."""
    if (rank := value_of(node).ndim) == 2:
        return node
    dims = [dim % 3 if type(dim) is int else None for dim in node.args[1:]]
    is_swap = node.target in ("transpose", torch.transpose) and dims in ([1, 2], [2, 1])
    if (
        rank == 3
        and _is_private(node)
        and (is_swap or (node.target, dims) == ("permute", [0, 2, 1]))
    ):
        return node.all_input_nodes[0]
    return None


def _is_private(node: Node) -> bool:
    return len(node.users) == 1 and value_of(node).requires_grad


def _projection(node: Node) -> dict[str, Any] | None:
    """Go from the logits back to their matmul, through steps that treat all rows alike."""
    scale, cap, rows = 1.0, None, ()
    width = value_of(node).shape[-1]
    while _is_private(node) and node.all_input_nodes:
        source, value = node.all_input_nodes[0], value_of(node)
        numbers: Any = [x for x in node.args if type(x) in (int, float)]
        is_scaling = len(node.args) == 2 and len(numbers) == 1 and not node.kwargs
        if value.dtype == torch.float16 or not value.is_floating_point():
            return None  # gradients are computed before a loss scale can keep them in range
        if not value.ndim or not same_size(value.shape[-1], width):
            return None
        if node.target is F.linear or node.target in _MATMULS:
            return _operands(node, scale=scale, cap=cap, rows=rows)
        if (
            not torch.is_tensor(before := value_of(source))
            or before.device != value.device
        ):
            return None
        if node.target in _PRODUCTS and is_scaling:
            scale *= numbers[0]
        elif (
            node.target in _QUOTIENTS
            and is_scaling
            and node.args[0] is source
            and numbers[0]
        ):
            scale /= numbers[0]
        elif node.target in ("tanh", torch.tanh, F.tanh) and cap is None and scale:
            scale, cap = 1.0, scale
        elif node.target is operator.getitem and not rows:
            if not (rows := _row_slices(node.args[1], before.ndim)):  # type: ignore[assignment]
                return None
        elif node.target not in (*_CASTS, *_RESHAPES):
            return None
        elif rows and not same_shape(before.shape, value.shape):
            return None  # the slices would not fit the matmul's input
        node = source
    return None


def _row_slices(index: Any, rank: int) -> tuple[tuple[int | None, ...], ...]:
    """Return the bounds for each dimension but the last, or nothing for any other kind of index."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    rest = parts[at + 1 :]
    parts = [*parts[:at], *[slice(None)] * (rank - at - len(rest)), *rest]
    if not all(isinstance(part, slice) for part in parts):
        return ()
    *bounds, last = ((part.start, part.stop, part.step) for part in parts)
    is_static = all(type(x) in (int, type(None)) for own in bounds for x in own)
    return tuple(bounds) if is_static and last == (None, None, None) else ()


def _operands(matmul: Node, **found: Any) -> dict[str, Any] | None:
    names = "input", "weight", "bias"
    given: Any = dict(zip(names, matmul.args, strict=False)) | dict(matmul.kwargs)
    x, weight, bias = (given.pop(name, None) for name in names)
    if given or x is None or weight is None or value_of(weight).ndim != 2:
        return None
    if bias is not None and not same_shape(
        value_of(bias).shape, value_of(matmul).shape[-1:]
    ):
        return None
    found |= {
        "transposed": matmul.target is not F.linear,
        "matmul_dtype": value_of(matmul).dtype,
    }
    return {"x": x, "weight": weight, "bias": bias, **found}


def _arrange(arguments: dict[str, Any]) -> None:
    """Give the logits a model's scale, and the targets all classes and some that are ignored."""
    weight, targets = arguments["weight"], arguments["targets"]
    if weight is not None and 0 not in weight.stride():
        weight.mul_(arguments["x"].shape[-1] ** -0.5)
    if 0 not in targets.stride():
        targets.random_(
            (arguments["x"] if weight is None else weight).shape[
                arguments["transposed"]
            ]
        )
        targets[..., 3::4] = arguments["ignore_index"]

"""A projection and the cross-entropy or log-probabilities of its logits, in Dynamo's graph."""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch.fx._analysis.layouts import same_shape, same_size, shape_of
from torch.fx._analysis.values import value_of

from ...op_tuning.options import Unsupported
from ...pattern_matcher import KeywordArg, PatternExpr
from ..declaration import Refused
from ..expressions import AnyOf, Captured, Chain, MatchedOp, maybe, Op
from ..skeleton import keeps_order
from ..spelling import spelling_of
from .checks import when


if TYPE_CHECKING:
    from torch.fx import Node


aten = torch.ops.aten
STEPS = aten.mul.Tensor, aten.div.Tensor, aten.tanh.default, operator.getitem
_NO_TARGET = -(2**63)  # a gather ignores none


def _is_projection(op: MatchedOp) -> Captured:
    x, weight, *bias = op.operands
    columns = shape_of(op.node)[-1:]
    if value_of(weight).ndim != 2 or not all(
        same_shape(shape_of(b), columns) for b in bias
    ):
        return Unsupported(
            "it needs a matrix of weights, and at most a bias for each class"
        )
    return {
        **dict(zip(["x", "weight", "bias"], [x, weight, *bias, None], strict=False)),
        "transposed": op.target is not aten.linear.default,
        "matmul_dtype": value_of(op.node).dtype,
        "matmul": op.node,
    }


def _is_plain_loss(op: MatchedOp) -> Captured:
    given, (logits, targets, *_) = op.arguments, op.operands
    extras = (given[name] for name in ("weight", "size_average", "reduce"))
    if any(x is not None for x in extras) or given.get("label_smoothing"):
        return Unsupported("it takes neither class weights nor label smoothing")
    if (
        given["reduction"] not in ("mean", "sum", "none")
        or type(given["ignore_index"]) is not int
    ):
        return Unsupported("it needs a constant ignore_index")
    shape = shape_of(logits)
    # A transpose that moves nothing is not in the skeleton.
    moved = op.found.get("moved")
    expected = shape_of(moved) if moved else [*shape[:2], *[1] * len(shape[2:])]
    if len(shape) < 2 or not same_shape(shape, expected):
        return Unsupported("the loss's classes are not the matmul's columns")
    found = {
        "ignore_index": given["ignore_index"],
        "is_mean": given["reduction"] == "mean",
    }
    found |= {"per_token": True} if given["reduction"] == "none" else {}
    return _of_targets(op, targets, shape[1], found)


def _of_targets(
    op: MatchedOp, targets: Node, width: Any, found: dict[str, Any]
) -> Captured:
    if value_of(targets).dtype != torch.int64:
        return Unsupported("it takes the indices of classes, not probabilities")
    if not same_size(width, op.found.get("normalized", width)):
        return Unsupported("the loss's classes are not the softmax's")
    return found | {
        "targets": targets,
        "width": width,
        "dtype": value_of(op.node).dtype,
    }


def _is_along_rows(op: MatchedOp) -> bool:
    rank = len(shape_of(op.operands[0]))
    return op.arguments["dim"] in (-1, rank - 1)


def _is_log_softmax(op: MatchedOp) -> Captured:
    return when(_is_along_rows(op), normalized=shape_of(op.node)[-1])


def _takes_one_a_row(op: MatchedOp) -> Captured:
    values, index = op.operands
    *rows, width = shape_of(values)
    if not (_is_along_rows(op) and same_shape(shape_of(index), [*rows, 1])):
        return None
    found = {
        "ignore_index": _NO_TARGET,
        "is_mean": False,
        "per_token": True,
        "negates": True,
    }
    return _of_targets(op, index, width, found)


def loss_of_logits() -> PatternExpr:
    x, weight, bias, targets, weights = (KeywordArg(f"source{i}") for i in range(5))
    projection = AnyOf(
        Op([aten.linear.default, aten.matmul.default], x, weight, check=_is_projection),
        Op(aten.linear.default, x, weight, bias, check=_is_projection),
    )

    def moves_classes(op: MatchedOp) -> Captured:
        """The loss takes classes in dimension 1, so a batch of sequences comes transposed."""
        order = [dim % 3 for dim in op.arguments["dims"]]
        return when(order == [0, 2, 1], moved=op.node)

    def is_total(op: MatchedOp) -> Captured:
        return when("per_token" in op.found, total=op.node)

    logits = Chain(STEPS, projection, "chain")
    moved = maybe(
        lambda own: Op(aten.permute.default, own, check=moves_classes), logits
    )
    normalized = Op(aten.log_softmax.int, logits, check=_is_log_softmax)
    loss = AnyOf(
        Op(F.cross_entropy, moved, targets, check=_is_plain_loss),
        Op(F.cross_entropy, moved, targets, weights, check=_is_plain_loss),
        Op(F.nll_loss, normalized, targets, check=_is_plain_loss),
        Op(aten.gather.default, normalized, targets, check=_takes_one_a_row),
    )
    return maybe(lambda own: Op(aten.sum.default, own, check=is_total), loss)


def _slices(index: Any, rank: int) -> list[tuple[Any, Any, Any]]:
    """Return the bounds for each dimension, or nothing for any other kind of index."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    rest = parts[at + 1 :]
    parts = [*parts[:at], *[slice(None)] * (rank - at - len(rest)), *rest]
    if not all(isinstance(part, slice) for part in parts):
        return []
    bounds = [(part.start, part.stop, part.step) for part in parts]
    return (
        bounds
        if all(type(x) in (int, type(None)) for own in bounds for x in own)
        else []
    )


def take_chain(found: dict[str, Any]) -> None:
    """Go from the logits back to their matmul, through ops that treat all rows alike."""
    whole, scale, cap = shape_of(found["matmul"]), 1.0, None
    found["rows"], classes = (), whole[-1]
    for op in found["chain"]:
        is_number = type(number := op.arguments.get("other")) in (int, float)
        if op.target is aten.mul.Tensor and is_number:
            scale *= number
        elif op.target is aten.div.Tensor and is_number and number:
            scale /= number
        elif op.target is aten.tanh.default and cap is None and scale:
            scale, cap = 1.0, scale
        elif op.target is not operator.getitem or not (
            bounds := _slices(op.arguments[1], len(before := shape_of(op.operands[0])))
        ):
            raise Refused("it takes a constant scale, one soft cap and slices")
        else:
            *rows, (start, stop, step) = bounds
            if start or step:
                raise Refused("the loss's classes are not the matmul's columns")
            if any(x != (None,) * 3 for x in rows):
                if found["rows"] or not same_shape(before[:-1], whole[:-1]):
                    raise Refused("it takes one slice of the matmul's rows")
                found["rows"] = tuple(rows)
            if stop is not None:
                if "classes" in found or not same_size(before[-1], whole[-1]):
                    raise Refused("it takes one slice of the matmul's columns")
                found["classes"], classes = stop, shape_of(op.node)[-1]
    if not same_size(found["width"], classes):
        raise Refused("the loss's classes are not the matmul's columns")
    found |= {"scale": scale, "cap": cap}
    if "total" in found:
        del found["per_token"]
        found["dtype"] = value_of(found["total"]).dtype


def detached_copy(matmul: Node) -> Node | None:
    """Return a node that holds the matmul's result without a gradient, in the dtype that is read."""
    node = next(
        (x for x in matmul.users if spelling_of(x).target is aten.detach.default), None
    )
    while node and len(node.users) == 1 and keeps_order(user := next(iter(node.users))):
        if user.all_input_nodes != [node] or user.prev is not node:
            break
        node = user
    return node

"""The op that a node stands for, so that a pattern need not know each way to write it."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch.utils._pytree as pytree
from torch.fx import Node
from torch.fx._analysis.arguments import arguments_of, bind
from torch.fx._analysis.layouts import same_shape, shape_of
from torch.fx._analysis.values import holds_tensors, value_key, value_of

from .. import config


aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default

# Dynamo's graph has Python's functions, and the names of methods.
_OPS: dict[Any, Any] = {
    **dict.fromkeys(["mul", operator.mul, torch.mul], aten.mul.Tensor),
    **dict.fromkeys(["div", operator.truediv, torch.div], aten.div.Tensor),
    **dict.fromkeys(["tanh", torch.tanh, F.tanh], aten.tanh.default),
    **dict.fromkeys(
        ["matmul", "mm", operator.matmul, torch.matmul, torch.mm], aten.matmul.default
    ),
}
# These may have keywords.
_NAMED_OPS: dict[Any, Any] = {
    **dict.fromkeys(
        ["log_softmax", torch.log_softmax, F.log_softmax], aten.log_softmax.int
    ),
    **dict.fromkeys(["gather", torch.gather], aten.gather.default),
}
_UNARY_OPS = {
    "sum": aten.sum.default,
    torch.sum: aten.sum.default,
    "detach": aten.detach.default,
}
_RESHAPES = (
    *("view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze"),
    *(torch.reshape, torch.flatten),
)
_CASTS = "float", "to", "type"


class Spelling(NamedTuple):
    target: Any
    arguments: dict[Any, Any]

    @property
    def operands(self) -> list[Node]:
        """Return the tensors that the call reads, in order and with repeats."""
        return list(
            filter(holds_tensors, pytree.tree_leaves([*self.arguments.values()]))
        )


def spelling_of(node: Node) -> Spelling:
    found = _as_matmul(node) if value_key(node) == "val" else _as_aten_op(node)
    return found or Spelling(node.target, arguments_of(node))


def operands_of(node: Node) -> list[Node]:
    return spelling_of(node).operands


def _as_aten_op(node: Node) -> Spelling | None:
    target, args = node.target, node.args
    if target is F.linear:
        return _call(aten.linear.default, *args, **node.kwargs)
    if _OPS.get(target) is aten.mul.Tensor and args and not isinstance(args[0], Node):
        args = args[::-1]
    if (
        not args
        or not torch.is_tensor(source := value_of(args[0]))
        or not torch.is_tensor(result := value_of(node))
    ):
        return None
    if target in _RESHAPES and source.dtype == result.dtype:
        return _call(aten.reshape.default, args[0], result.shape)
    if target in _CASTS and source.device == result.device:
        return _call(CAST, args[0], result.dtype)
    if target in _NAMED_OPS and node.kwargs.keys() <= {"dim", "index", "dtype"}:
        return (
            _call(_NAMED_OPS[target], *args, **node.kwargs) if len(args) < 4 else None
        )
    if node.kwargs:
        return None
    if target in _UNARY_OPS and len(args) == 1:
        return _call(_UNARY_OPS[target], *args)
    dims: Any = pytree.tree_leaves(args[1:])
    if target in ("transpose", torch.transpose) and all(type(x) is int for x in dims):
        order = list(range(source.ndim))
        order[dims[0]], order[dims[1]] = order[dims[1]], order[dims[0]]
        return _call(aten.permute.default, args[0], order)
    if target in ("permute", torch.permute) and all(type(x) is int for x in dims):
        return _call(aten.permute.default, args[0], dims)
    return _call(_OPS[target], *args) if target in _OPS and len(args) <= 2 else None


def _as_matmul(node: Node) -> Spelling | None:
    """Recognize the sum of products that coordinate descent makes of a matmul with one row."""
    if node.target is not aten.sum.dim_IntList or not config.coordinate_descent_tuning:
        return None
    total = arguments_of(node)
    product, factors = total["self"], []
    if product.target is not aten.mul.Tensor or (
        rank := len(shape_of(product))
    ) not in (3, 4):
        return None
    for factor, new in zip(product.args, (rank - 1, rank - 3), strict=True):
        if getattr(factor, "target", None) is not aten.unsqueeze.default:
            return None
        matrix = factor.args[0]
        if len(shape_of(matrix)) != rank - 1 or factor.args[1] % rank != new:
            return None
        is_widened = matrix.target is CAST and value_of(matrix.args[0]).dtype in (
            torch.float16,
            torch.bfloat16,
        )
        factors.append(matrix.args[0] if is_widened else matrix)
    left, right = map(shape_of, factors)
    if (
        [dim % rank for dim in total["dim"] or ()] != [rank - 2]
        or total["keepdim"]
        or not same_shape([*left[:-2], left[-1]], right[:-1])
    ):
        return None
    return _call(aten.mm.default if rank == 3 else aten.bmm.default, *factors)


def _call(op: Any, /, *args: Any, **kwargs: Any) -> Spelling:
    return Spelling(op, bind(op, args, kwargs))

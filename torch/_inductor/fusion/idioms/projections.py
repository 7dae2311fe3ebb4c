"""Matmuls with a stored weight, alone or beside others that read the same input."""

from __future__ import annotations

from typing import Any, cast, TYPE_CHECKING

import torch
from torch.fx._analysis.layouts import numel, same_numel, same_size, shape_of
from torch.fx._analysis.values import value_of

from ...op_tuning.options import Unsupported
from ...pattern_matcher import (
    FailedMatch,
    KeywordArg,
    Match,
    MatchContext,
    MatchResult,
    PatternExpr,
)
from ..expressions import AnyOf, attempt, Captured, MatchedOp, Miss, Op, STAYS
from ..skeleton import keeps_order, original
from .checks import by_column, is_per_column, is_plain, when
from .weights import source_of_view, stored_weight


if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch.fx import Node


aten = torch.ops.aten
MAX_WEIGHTS = 3
_INT4_MATMUL, _PAD = aten._weight_int4pack_mm.default, aten.constant_pad_nd.default
MATMULS = aten.mm.default, aten.addmm.default, _INT4_MATMUL


def input_of(matmul: Node) -> tuple[Node, int]:
    """Return the rows that a skeleton's matmul reads, and the number of zeros that pad each."""
    x = cast("Node", matmul.args[matmul.target is aten.addmm.default])
    if matmul.target is not _INT4_MATMUL or x.target is not _PAD or STAYS in x.meta:
        return x, 0
    padding, rows = MatchedOp.of(x, {}), MatchedOp.of(matmul, {}).operands[0]
    before, after, *others = padding.arguments["pad"] or (0, 0)
    fits = same_size(shape_of(padding.node)[-1], shape_of(rows)[1])
    fits = fits and type(after) is int and after >= 0
    if not fits or before or any(others) or padding.arguments["value"] != 0:
        return x, 0
    return cast("Node", x.args[0]), after


def _operands(matmul: Node) -> dict[str, Any] | Unsupported:
    """Return ``weight``, any ``scale``, ``zero`` and ``bias``, and the weight's ``format``."""
    op = MatchedOp.of(matmul, {})
    x, operand = op.operands[op.target is aten.addmm.default :][:2]
    depth, width = shape_of(x)[1], shape_of(op.node)[1]
    if not all(isinstance(size, int) and size > 1 for size in (depth, width)):
        return Unsupported("it needs a weight of static size, which is no vector")
    found: dict[str, Any] = {"weight": operand, "width": width, "format": {}}
    settings = {
        "depth": depth - input_of(matmul)[1],
        "precision": value_of(operand).dtype,
    }
    if op.target is _INT4_MATMUL:
        settings |= {
            "precision": value_of(x).dtype,
            "group": op.arguments["qGroupSize"],
        }
        settings |= {"midpoint": 8.0, "adds_zero": True}
        return found | {"scale": op.operands[2], "format": settings}
    if op.target is aten.addmm.default:
        factors = op.arguments["alpha"], op.arguments["beta"]
        if factors != (1, 1) or not is_per_column(op.operands[0], op.node):
            return Unsupported(
                "it takes one bias for each column, and no alpha or beta"
            )
        found["bias"] = cast("Node", matmul.args[0])
    weight = stored_weight(cast("Node", matmul.args[-1]), int(depth), int(width))
    if isinstance(weight, Unsupported):
        return weight
    if (stored := value_of(original(weight.values)).dtype) == settings["precision"]:
        return found
    # Rows and weights that were both widened for the matmul lose nothing in their own dtype.
    while settings["precision"] == torch.float32 and keeps_order(x):
        x = cast("Node", x.args[0])
        if value_of(x).dtype == stored:
            settings["precision"] = stored
    settings |= {"by_row": weight.by_row, **weight.settings}
    return found | {"weight": weight.values, **weight.tables, "format": settings}


def kind_of(found: Mapping[str, Any], index: int) -> str:
    """Return what the matmuls of one launch must have in common."""
    weight, *others = (
        value_of(original(found[name])) if (name := f"{x}{index}") in found else None
        for x in ("weight", "scale", "zero", "bias")
    )
    dtypes = [getattr(x, "dtype", None) for x in (weight, *others)]
    return str((found[f"format{index}"], dtypes, weight.stride()))  # type: ignore[union-attr]


class _Product(PatternExpr):
    """``x @ weight``, with the bias of an ``addmm``. The names that it captures end in the index."""

    def __init__(self, x: PatternExpr, index: int) -> None:
        self.x, self.index = x, index

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        if node.target not in MATMULS or STAYS in node.meta:
            return Miss(node, ctx)
        if isinstance(found := _operands(node), Unsupported):
            return Miss(node, ctx, found.reason)
        if isinstance(match := ctx.match(self.x, input_of(node)[0]), Match):
            match.kwargs |= {f"{name}{self.index}": x for name, x in found.items()}
            match.nodes.append(node)
        return match


def projection(x: PatternExpr, index: int) -> PatternExpr:
    """Match ``x @ weight + bias``. A quantized weight's scale may come after the matmul."""

    def has_width(op: MatchedOp) -> bool:
        return same_size(shape_of(op.node)[-1], op.found[f"width{index}"])

    def is_scale(op: MatchedOp) -> Captured:
        found, (product, scale) = op.found, op.operands
        is_free = not any(
            f"{name}{index}" in found for name in ("scale", "zero", "bias")
        )
        is_number = (
            is_plain(op) and same_size(numel(scale), 1) and same_numel(product, op.node)
        )
        fits = is_number or (by_column(op) and has_width(op))
        is_byte = value_of(original(found[f"weight{index}"])).itemsize == 1
        return when(
            fits and is_free and is_byte, **{f"scale{index}": found[f"factor{index}"]}
        )

    def is_bias(op: MatchedOp) -> Captured:
        fits = by_column(op) and has_width(op) and f"bias{index}" not in op.found
        return when(fits, **{f"bias{index}": op.found[f"addend{index}"]})

    product = _Product(x, index)
    scaled = AnyOf(
        product,
        Op(aten.mul.Tensor, product, KeywordArg(f"factor{index}"), check=is_scale),
    )
    return AnyOf(
        scaled, Op(aten.add.Tensor, scaled, KeywordArg(f"addend{index}"), check=is_bias)
    )


class SharedInput(PatternExpr):
    """Two or three projections of one input. It matches at the first of their matmuls."""

    def __init__(self, x: PatternExpr) -> None:
        self.projections = [projection(x, index) for index in range(MAX_WEIGHTS)]
        self.alone = projection(KeywordArg("x"), 0)

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        if node.target not in MATMULS:
            return FailedMatch("not a matmul")
        x, _ = input_of(node)
        users = {n: None for user in x.users for n in (user, *user.users)}
        readers = sorted(
            n for n in users if n.target in MATMULS and input_of(n)[0] is x
        )
        ends = {n: end for n in readers if (end := self._end_and_kind(n))}
        if node not in ends:
            return FailedMatch("not a projection")
        alike = [n for n, (_, kind) in ends.items() if kind == ends[node][1]]
        group = [ends[n][0] for n in alike[alike.index(node) :][:MAX_WEIGHTS]]
        if alike.index(node) % MAX_WEIGHTS or len(group) < 2:
            return FailedMatch("not the first of several")
        match = Match(ctx, self, kwargs={"outputs": [*map(original, group)]})
        for expression, member in zip(self.projections, group, strict=False):
            own = attempt(ctx, lambda: ctx.match(expression, member))
            if not isinstance(own, Match):
                return own
            match.extend(own)
        return match

    def _end_and_kind(self, node: Node) -> tuple[Node, str] | None:
        """Follow a matmul to its scale and its bias, where those are inputs of the graph."""
        found = None
        while isinstance(match := self.alone.match(node), Match):
            found = node, kind_of(match.kwargs, 0)
            if len(node.users) != 1:
                break
            node = next(iter(node.users))
            if all(
                source_of_view(original(x)).all_input_nodes
                for x in node.all_input_nodes
            ):
                break
        return found

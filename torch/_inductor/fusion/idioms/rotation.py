"""A rotary embedding: found by the kinds of its ops, and then known by its values."""

from __future__ import annotations

import itertools
import operator
from typing import Any, cast, NamedTuple, TYPE_CHECKING

import torch
from torch.fx._analysis.layouts import numel, same_numel, same_size
from torch.fx._analysis.values import holds_tensors, value_of
from torch.utils._ordered_set import OrderedSet

from ...op_tuning.sizes import Point
from ...pattern_matcher import Match, MatchContext, MatchResult, PatternExpr
from ..evaluation import agree, evaluate, real_tensors, sample_for
from ..expressions import Miss, STAYS
from ..skeleton import original


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from torch.fx import Node


aten = torch.ops.aten
_LINEAR = frozenset([
    aten.mul.Tensor, aten.add.Tensor, aten.sub.Tensor, aten.neg.default, aten.cat.default,
    aten.slice.Tensor, aten.select.int, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int,
    operator.getitem, torch.ops.prims.rev.default, aten.view_as_complex.default, aten.view_as_real.default,
])  # fmt: skip
_MOST_NODES = 32


class Mixing(NamedTuple):
    """The nodes of the real graph around code that mixes a tensor's elements, weighted by tables."""

    source: Node
    tables: list[Node]
    result: Node


class Rotation(PatternExpr):
    """Code that may be a rotation of ``x``. ``name`` captures a ``Mixing``, for ``recognize``."""

    def __init__(self, x: PatternExpr, name: str) -> None:
        self.x, self.name = x, name

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        before = [node]
        for own in itertools.islice(filter(_is_linear, before), _MOST_NODES):
            before += [x for x in own.all_input_nodes if x not in before]
        for source in sorted(before[1:], reverse=True):
            value = value_of(real := original(source))
            is_whole = torch.is_tensor(value) and same_numel(real, original(node))
            if is_whole and (tables := _tables_between(source, node, before)):
                if isinstance(match := ctx.match(self.x, source), Match):
                    match.kwargs[self.name] = Mixing(real, tables, original(node))
                return match
        return Miss(node, ctx)


def _is_linear(node: Node) -> bool:
    is_static = all(map(holds_tensors, original(node).all_input_nodes))
    return node.target in _LINEAR and STAYS not in node.meta and is_static


def _tables_between(source: Node, result: Node, nodes: Sequence[Node]) -> list[Node]:
    """Return what the source's elements are multiplied by, if nothing else goes into the result."""
    derived, tables, products = OrderedSet([source]), OrderedSet["Node"](), 0
    for node in sorted(x for x in nodes if x > source):
        others = [x for x in node.all_input_nodes if x not in derived]
        if len(others) == len(node.all_input_nodes):
            continue
        if not _is_linear(node) or len(others) != (node.target is aten.mul.Tensor):
            return []
        derived.add(node)
        for table in others:
            products += 1 + value_of(original(table)).is_complex()
            while (
                table.target in (aten.expand.default, aten.view_as_complex.default)
                and STAYS not in table.meta
            ):
                table = cast("Node", table.args[0])
            tables.add(original(table))
    return (
        list(tables) if result in derived and products > 1 and len(tables) <= 2 else []
    )


def recognize(
    mixing: Mixing, shape: Sequence[Any], by_token: bool
) -> dict[str, Any] | None:
    """Return the operands of the rotation that the code computes, if it is one.

    ``shape`` is [batch, heads, tokens, size]. With ``by_token``, the source has tokens before heads.
    """
    batch, heads, tokens, size = map(Point(), shape)
    order = (batch, tokens, heads, size) if by_token else (batch, heads, tokens, size)
    with real_tensors():
        known = {node: sample_for(node) for node in (mixing.source, *mixing.tables)}
        x, got = (evaluate(node, known) for node in (mixing.source, mixing.result))
        if x.is_complex() or got.is_complex():
            return None
        x, got = (y.reshape(order).transpose(1, 1 + by_token) for y in (x, got))
        for found, rows in _candidates(mixing.tables, shape):
            tables = split_tables(known[found["cos"]], known.get(found.get("sin")))  # type: ignore[arg-type]
            cos, sin = (table.reshape(*map(Point(), rows), -1) for table in tables)
            if agree(got, _rotated(x, cos, sin, found)):
                return found
    return None


def split_tables(cos: torch.Tensor, sin: torch.Tensor | None) -> Sequence[torch.Tensor]:
    """Return the cosines and the sines. Without ``sin``, the first table holds pairs of them."""
    if sin is not None:
        return cos, sin
    pairs = torch.view_as_real(cos) if cos.is_complex() else cos
    return pairs.reshape(-1, 2).unbind(1)


def _candidates(
    tables: Sequence[Node], shape: Sequence[Any]
) -> Iterator[tuple[dict[str, Any], list[Any]]]:
    """Yield each way in which the tables could serve, with the shape of their rows."""
    batch, _, tokens, size = shape
    is_complex = [value_of(x).is_complex() for x in tables]
    if len(tables) == 2 and (any(is_complex) or not same_numel(*tables)):
        return
    per_angle = 2 if is_complex == [False] else 1
    for by_token, batches in itertools.product(
        (False, True)[: 1 + (tokens > 1)], (batch, 1)
    ):
        rows = [batches, 1, tokens if by_token else 1]
        count = per_angle * batches * rows[2]
        width = Point()(numel(tables[0])) // Point()(count)
        if not same_size(numel(tables[0]), count * width):
            continue
        for reverses, is_half, interleaved in itertools.product(
            (False, True), repeat=3
        ):
            rotary = width * (1 + is_half)
            for names in itertools.permutations(("cos", "sin")[: len(tables)]):
                if 0 < rotary <= size and rotary % 2 == 0:
                    flags = {
                        "tables_by_token": by_token,
                        "half_tables": is_half,
                        "reverses": reverses,
                    }
                    found = dict(
                        zip(names, tables, strict=True),
                        rotary=rotary,
                        interleaved=interleaved,
                    )
                    yield (
                        found
                        | {name: True for name, is_set in flags.items() if is_set},
                        rows,
                    )


def _rotated(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, how: dict[str, Any]
) -> torch.Tensor:
    rotary = how["rotary"]
    d = torch.arange(rotary)
    gap = 1 if how["interleaved"] else rotary // 2
    leads, pair = d // gap % 2 == 0, d // 2 if how["interleaved"] else d % gap
    at = pair if "half_tables" in how else d
    sign = torch.where(leads != ("reverses" in how), -1, 1)
    turned = (
        x[..., d] * cos[..., at]
        + x[..., torch.where(leads, d + gap, d - gap)] * sin[..., at] * sign
    )
    return torch.cat([turned, x[..., rotary:]], -1)

"""A mixture of experts: two matmuls by each token's experts, a gate between them, and a weighted sum.

Models differ most in how they bring rows to the experts and back: they repeat, gather or sort. That
code is found by the kinds of its ops, and then run on made-up routings to see what it does.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._library.utils import is_builtin
from torch._ops import OpOverload
from torch.fx._analysis.effects import is_pure_op
from torch.fx._analysis.errors import ignoring_foreign_errors
from torch.fx._analysis.layouts import numel, same_shape, same_size, shape_of
from torch.fx._analysis.values import index_of, value_of
from torch.utils._ordered_set import OrderedSet

from ...op_tuning.sizes import Point
from ...pattern_matcher import KeywordArg, Match, MatchContext, MatchResult, PatternExpr
from ..evaluation import agree, evaluate, real_tensors, sample_for
from ..expressions import AnyOf, Captured, MatchedOp, maybe, Miss, Op, STAYS
from ..skeleton import original
from ..spelling import CAST
from .checks import elementwise, when, with_number
from .functions import activation
from .routing import routing_of
from .rows import columns


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch.fx import Node


aten = torch.ops.aten
MAX_TOKENS = 16

_MOVES = frozenset(
    [
        *(
            aten.index.Tensor,
            aten.index_put.default,
            aten.expand.default,
            aten.permute.default,
        ),
        *(
            aten.where.self,
            aten.empty.memory_format,
            aten.full.default,
            aten.scalar_tensor.default,
        ),
    ]
)
_ON_PRODUCTS = _MOVES | {aten.add.Tensor, aten.mul.Tensor, aten.sum.dim_IntList}
_ON_INDICES = _MOVES | {
    *(
        aten.sort.default,
        aten.sort.stable,
        operator.getitem,
        aten.histc.default,
        aten.cumsum.default,
    ),
    *(
        aten.div.Tensor_mode,
        aten.clamp_max.default,
        aten.clamp_min.default,
        aten.ge.Scalar,
        aten.lt.Scalar,
    ),
    *(torch.ops.prims.iota.default, aten.scatter.src, CAST),
}


@dataclass(frozen=True)
class _Product:
    """A matmul in which each row has its expert. The nodes are a skeleton's, apart from the weight."""

    node: Node
    rows: Node
    weight: Node
    by_row: bool  # the weight is [experts, N, K]
    chosen: (
        Node  # each row's expert, or with ``is_sorted`` where each expert's rows end
    )
    is_sorted: bool

    @property
    def shape(self) -> list[Any]:
        """Return [experts, K, N]."""
        count, *sizes = shape_of(self.weight)
        return [count, *sizes[:: -1 if self.by_row else 1]]

    def experts(self, known: dict[Node, Any]) -> torch.Tensor:
        chosen = evaluate(original(self.chosen), known).flatten().long()
        if not self.is_sorted:
            return chosen
        return torch.arange(len(chosen)).repeat_interleave(
            chosen.diff(prepend=chosen.new_zeros(1))
        )


def _product_at(node: Node) -> _Product | None:
    if node.op != "call_function" or len(node.args) not in (2, 3) or STAYS in node.meta:
        return None
    op, args = MatchedOp.of(node, {}), cast("tuple[Node, ...]", node.args)
    if len(args) == 3:
        ranks = [getattr(value_of(x), "ndim", None) for x in op.operands]
        if ranks != [2, 3, 1] or value_of(op.operands[2]).dtype != torch.int32:
            return None
        if op.operands[2] is not op.arguments.get(
            "offs", op.operands[2]
        ) or not _is_grouped_matmul(op.target):
            return None
        return _Product(node, args[0], op.operands[1], False, args[2], True)
    if node.target is not aten.bmm.default:
        return None
    for side in 0, 1:
        matrix, shape, by_row = args[side], shape_of(op.operands[side]), side == 0
        if matrix.target is aten.permute.default and list(
            MatchedOp.of(matrix, {}).arguments["dims"]
        ) == [0, 2, 1]:
            if not same_shape(shape_of(original(matrix)), shape):
                continue
            matrix, shape, by_row = (
                cast("Node", matrix.args[0]),
                [shape[0], shape[2], shape[1]],
                not by_row,
            )
        if matrix.target is not aten.index.Tensor or not same_size(
            shape_of(op.node)[2 - side], 1
        ):
            continue
        gather = MatchedOp.of(matrix, {})
        if len(gather.arguments["indices"]) == 1 and same_shape(
            shape_of(gather.operands[0])[1:], shape[1:]
        ):
            return _Product(
                node,
                args[1 - side],
                gather.operands[0],
                by_row,
                cast("Node", matrix.args[1]),
                False,
            )
    return None


@functools.cache
def _is_grouped_matmul(op: Any) -> bool:
    """Return whether it is ``_grouped_mm``, or a custom op that gives its results on the CPU."""
    if (
        not isinstance(op, OpOverload)
        or is_builtin(op)
        or not is_pure_op(op)
        or len(op._schema.arguments) != 3
    ):
        return op is aten._grouped_mm.default
    with real_tensors():
        x, weight = (
            torch.randn(7, 16) * torch.logspace(-3, 3, 7)[:, None],
            torch.randn(4, 16, 16),
        )
        want = (x[:, None] @ weight[[0, 0, 2, 3, 3, 3, 3]])[:, 0]
        with ignoring_foreign_errors():  # it may take only other devices or sizes
            got = op(x, weight, torch.tensor([2, 2, 3, 7], dtype=torch.int32))
            return bool(((got - want).norm(dim=1) < 1e-5 * want.norm(dim=1)).all())
    return False


@dataclass
class _Stretch:
    """The code that leads to a node from the experts' choice, at most one product, and other floats."""

    end: Node
    products: list[_Product]
    choices: OrderedSet[Node]
    floats: OrderedSet[Node]

    @staticmethod
    def before(end: Node, reach: int = 8) -> _Stretch:
        """``reach`` is the number of sums and products that may lie between it and a matmul."""
        stretch = _Stretch(end, [], OrderedSet(), OrderedSet())

        @functools.cache
        def is_derived(node: Node, reach: int) -> bool:
            if reach and _product_at(node):
                return True
            is_open = reach and node.target in _ON_PRODUCTS and STAYS not in node.meta
            return bool(is_open) and any(
                is_derived(x, reach - 1) for x in node.all_input_nodes
            )

        @functools.cache
        def visit(node: Node, counts: bool) -> None:
            value = value_of(original(node))
            counts = (
                counts or not torch.is_tensor(value) or not value.is_floating_point()
            )
            allowed = (
                _ON_INDICES
                if counts
                else _ON_PRODUCTS
                if is_derived(node, reach)
                else _MOVES
            )
            if reach and (product := _product_at(node)):
                stretch.products.append(product)
                visit(product.chosen, True)
            elif (
                node.target in allowed and STAYS not in node.meta and not _is_top(node)
            ):
                for source in node.all_input_nodes:
                    visit(source, counts)
            else:
                (stretch.choices if counts else stretch.floats).add(node)

        visit(end, False)
        return stretch


def ends_experts(node: Node) -> bool:
    """Return whether a skeleton's node sums the results of a matmul by experts."""
    return (
        node.target is aten.sum.dim_IntList and len(_Stretch.before(node).products) == 1
    )


def _is_top(node: Node) -> bool:
    return (
        node.target is operator.getitem
        and node.all_input_nodes[0].target is aten.topk.default
    )


def _gate() -> PatternExpr:
    def clamped(x: PatternExpr, name: str, *targets: Any) -> PatternExpr:
        inner = x
        for target in targets:
            inner = Op(target, inner, check=functools.partial(limit, name))
        return AnyOf(inner, x)

    def limit(name: str, op: MatchedOp) -> Captured:
        bound = op.arguments["max"] if "max" in op.arguments else -op.arguments["min"]
        return when(type(bound) in (int, float), **{name: bound})

    def gated(gate: PatternExpr, up: PatternExpr) -> Op:
        gate = activation(clamped(gate, "gate_limit", aten.clamp_max.default))
        up = clamped(up, "up_limit", aten.clamp_min.default, aten.clamp_max.default)
        up = maybe(lambda x: with_number(aten.add.Tensor, x, "up_offset"), up)
        return Op(aten.mul.Tensor, gate, up, check=elementwise)

    first = KeywordArg("first")
    return AnyOf(
        gated(columns(first, "gate_columns"), columns(first, "up_columns")),
        gated(first, KeywordArg("second")),
        activation(first),
    )


class Experts(PatternExpr):
    """It matches at the weighted sum, and captures the router too where that is known."""

    def __init__(self, x: PatternExpr) -> None:
        self.x, self.gate = x, _gate()

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        if not ends_experts(node):
            return Miss(node, ctx)
        last = _Stretch.before(node)
        if not isinstance(gate := self.gate.match(last.products[0].rows), Match):
            return Miss(
                node, ctx, "it does not know the function between the experts' matmuls"
            )
        found = dict(gate.kwargs)
        stretches = {"down": last}
        for name, source in ("up", "first"), ("second", "second"):
            if source in found:
                stretches[name] = _Stretch.before(found.pop(source))
        if isinstance(operands := _operands(stretches, found), str):
            return Miss(node, ctx, operands)
        x, chosen, shares = (operands.pop(name) for name in ("x", "chosen", "shares"))
        if isinstance(match := ctx.match(self.x, x), Match):
            routing = routing_of(x, chosen, shares) or {
                "chosen": chosen,
                "shares": shares,
            }
            match.kwargs |= found | operands | routing
        return match


def _operands(
    stretches: dict[str, _Stretch], gate: dict[str, Any]
) -> dict[str, Any] | str:
    """Return the operands that the stretches read, or the reason why they are no mixture."""
    unknown = "it does not know how the rows get to the experts and back"
    if any(len(x.products) != 1 for x in stretches.values()):
        return unknown
    products = {name: x.products[0] for name, x in stretches.items()}
    sources = {
        name: _Stretch.before(x.rows, 0)
        for name, x in products.items()
        if name != "down"
    }
    choices = OrderedSet(
        x for own in (*stretches.values(), *sources.values()) for x in own.choices
    )
    inputs = OrderedSet(x for own in sources.values() for x in own.floats)
    if len(choices) != 1 or len(inputs) != 1:
        return unknown
    (chosen,), (x,), (count, inner, width) = choices, inputs, products["down"].shape
    if not all(
        isinstance(size, int) for own in products.values() for size in own.shape
    ):
        return "it needs weights of static size"
    # Indices from anywhere else may repeat, or stand for an expert on another device.
    top = (
        _is_top(chosen)
        and index_of(original(chosen)) == 1
        and MatchedOp.of(chosen.all_input_nodes[0], {})
    )
    if not top or not isinstance(top.arguments["k"], int):
        return "it needs experts that topk has chosen"
    scores = shape_of(top.operands[0])
    if top.arguments["dim"] not in (-1, len(scores) - 1) or not same_size(
        scores[-1], count
    ):
        return unknown
    tokens = math.prod(scores[:-1])
    if Point()(tokens) > MAX_TOKENS:
        return f"it takes at most {MAX_TOKENS} tokens"
    found: dict[str, Any] = {"x": x, "chosen": chosen, "top": top.arguments["k"]}
    depth, is_joint = products["up"].shape[1], "up_columns" in gate
    for name, product in products.items():
        if name != "down" and product.shape != [count, depth, inner * (1 + is_joint)]:
            return unknown
        found |= {name: product.weight, f"{name}_by_row": product.by_row}
        for node in stretches[name].floats:
            is_bias = same_shape(shape_of(original(node)), [count, product.shape[2]])
            is_share = name == "down" and same_size(
                numel(original(node)), tokens * found["top"]
            )
            role = "shares" if is_share and not is_bias else f"{name}_bias"
            if not (is_bias or is_share) or found.setdefault(role, node) is not node:
                return unknown
    if is_joint:
        halves = (range(inner), 2 * inner), (range(inner, 2 * inner), 2 * inner)
        pairs = (range(0, 2 * inner, 2), 2 * inner), (range(1, 2 * inner, 2), 2 * inner)
        own = gate["gate_columns"], gate["up_columns"]
        if own not in (halves, halves[::-1], pairs, pairs[::-1]):
            return "its gate takes the halves of a matmul's columns, or every other one"
        found |= {
            "gate_half": int(own[0][0].start > 0),
            "interleaved": own[0][0].step == 2,
        }
    fits = same_size(numel(original(x)), tokens * depth)
    fits = fits and same_size(numel(original(stretches["down"].end)), tokens * width)
    if not fits or "shares" not in found:
        return unknown
    verdicts = stretches["down"].end.meta.setdefault("mixes", {})
    if (key := tuple(found.values())) not in verdicts:
        verdicts[key] = _mixes(stretches, found, Point()(tokens), count)
    return found if verdicts[key] else unknown


def _routings(tokens: int, top: int, count: int) -> Iterator[torch.Tensor]:
    """Yield choices that between them hold each expert, and one in which all tokens agree."""
    yield torch.randperm(count)[:top].repeat(tokens, 1)
    order = torch.randperm(count)
    for start in range(0, count, tokens * top):
        yield order[(start + torch.arange(tokens * top)) % count].view(tokens, top)


def _mixes(
    stretches: dict[str, _Stretch], found: dict[str, Any], tokens: int, count: int
) -> bool:
    """Return whether the code around the matmuls does what a mixture's does, whatever those give."""

    def is_right(chosen: torch.Tensor) -> bool:
        known = samples | {
            original(found["chosen"]): chosen.view(
                [*map(Point(), shape_of(original(found["chosen"])))]
            )
        }
        x = known[original(found["x"])].view(tokens, -1)
        rows = evaluate(original(stretches["up"].products[0].rows), known).view(
            chosen.numel(), -1
        )
        token = (rows[:, :1] == x[:, 0]).int().argmax(1)
        expert = stretches["up"].products[0].experts(known)
        slot = token * chosen.shape[1] + (
            chosen[token] == expert[:, None]
        ).int().argmax(1)
        if not (
            torch.equal(chosen.flatten()[slot], expert)
            and len(slot.unique()) == len(slot)
        ):
            return False
        for name, stretch in stretches.items():
            (product,) = stretch.products
            want = known[original(product.node)].view(len(slot), -1)
            if f"{name}_bias" in found:
                want = want + known[original(found[f"{name}_bias"])][expert]
            if name == "down":
                weighted = want * known[original(found["shares"])].flatten()[slot, None]
                want = want.new_zeros(tokens, want.shape[1]).index_add(
                    0, token, weighted
                )
            elif not agree(evaluate(original(product.rows), known), x[token]):
                return False
            if not (
                torch.equal(product.experts(known), expert)
                and agree(evaluate(original(stretch.end), known), want)
            ):
                return False
        return True

    with real_tensors():
        leaves = itertools.chain(
            [found["x"]],
            *([own.products[0].node, *own.floats] for own in stretches.values()),
        )
        samples = {original(node): sample_for(original(node)) for node in leaves}
        try:
            return all(map(is_right, _routings(tokens, found["top"], count)))
        except (IndexError, RuntimeError):  # sizes or indices that no mixture has
            return False

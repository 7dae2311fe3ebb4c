"""The values of dynamic sizes that a plan is made for."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TYPE_CHECKING

import sympy

import torch
import torch.utils._pytree as pytree
from torch.fx._analysis.values import inputs_of, value_of
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    ShapeEnv,
    StrictMinMaxConstraint,
)
from torch.utils._sympy.numbers import int_oo

from .limit import MemoryLimitError


if TYPE_CHECKING:
    from collections.abc import Collection, Iterator, Sequence

    from torch.fx import GraphModule


@dataclasses.dataclass(frozen=True)
class Sizes:
    values: dict[sympy.Expr, int]
    # Those that may turn out larger in a later call, which must then plan again.
    open_ended: tuple[torch.SymInt, ...]

    @staticmethod
    def of(joint: GraphModule) -> Sizes:
        """Return this call's sizes, or the largest of a range that the user has given."""
        symbols = {
            size.node.expr: size
            for x in map(value_of, inputs_of(joint))
            for size in (x.shape if isinstance(x, torch.Tensor) else [x])
            if isinstance(size, torch.SymInt)
            and size.node.expr.is_Symbol
            and size.node.hint
        }
        if not symbols:
            return Sizes({}, ())
        declared = dict(_declared_bounds(next(iter(symbols.values())).node.shape_env))
        leaves = pytree.tree_leaves([value_of(node) for node in joint.graph.nodes])
        in_shapes = free_symbols(
            [x.shape for x in leaves if isinstance(x, torch.Tensor)]
        )
        return Sizes(
            {
                symbol: declared.get(symbol, size.node.hint)
                for symbol, size in symbols.items()
            },
            tuple(
                x
                for symbol, x in symbols.items()
                if symbol in in_shapes - declared.keys()
            ),
        )

    def __call__(self, value: Any) -> Any:
        """Return a number for a symbolic one. For a size from data, that is its upper bound."""
        if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return value
        node = value.node
        expression = node.expr.xreplace(
            {k: sympy.Integer(v) for k, v in self.values.items()}
        )
        if not expression.free_symbols:
            return node.pytype(expression)
        if node.hint is not None:
            return node.hint
        if (bound := node.shape_env.bound_sympy(expression).upper) == int_oo:
            raise MemoryLimitError(
                "memory_limit cannot be planned for, because a tensor's size depends on data and "
                "has no upper bound. Give it one with torch._check(size <= ...)."
            )
        return node.pytype(bound)

    def bytes_of(self, value: object) -> int:
        if not isinstance(value, torch.Tensor):
            return 0
        return math.prod(map(self, value.shape)) * value.dtype.itemsize

    def kept_open(self, value: Any, symbols: Collection[sympy.Expr]) -> Any:
        """Return an expression in these symbols for a size that has them, and else its number."""
        if not isinstance(value, torch.SymInt) or not (
            own := value.node.expr.free_symbols
        ):
            return self(value)
        if not own <= self.values.keys() or own.isdisjoint(symbols):
            return self(value)
        return value.node.expr.xreplace(
            {x: sympy.Integer(self.values[x]) for x in own if x not in symbols}
        )

    def leave_open(
        self, args: Sequence[Any]
    ) -> dict[sympy.Symbol, tuple[int, int | None]]:
        """Return where the arguments show the open sizes. Any other gets a guard on its value."""
        shown = {
            size.node.expr: (index, dim)
            for index, x in enumerate(args)
            for dim, size in (enumerate(x.shape) if torch.is_tensor(x) else [(None, x)])
            if isinstance(size, torch.SymInt)
        }
        places = {}
        for size in self.open_ended:
            if (
                symbol := size.node.expr
            ) in shown and symbol in size.node.shape_env.var_to_sources:
                places[symbol] = shown[symbol]
            else:
                bool(size <= self(size))
        return {
            symbol: place for symbol, place in places.items() if symbol in self.values
        }


def _declared_bounds(shape_env: ShapeEnv) -> Iterator[tuple[sympy.Expr, int]]:
    """A guard would break the promise of ``mark_dynamic(..., max=)``."""
    for tracked in shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, constraint in zip(
            getattr(tracked.fake, "shape", ()), constraints, strict=False
        ):
            if isinstance(constraint, StrictMinMaxConstraint) and isinstance(
                size, torch.SymInt
            ):
                if constraint.vr.upper == int_oo:
                    raise MemoryLimitError(
                        "memory_limit cannot hold for a size that mark_dynamic gives a min and no "
                        "max. Give it a max, or neither."
                    )
                yield size.node.expr, int(constraint.vr.upper)

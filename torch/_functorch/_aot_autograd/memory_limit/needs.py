"""What a compiled plan needs at any sizes. This is cached with the plan. See Note [A memory limit]."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from typing import Any, TYPE_CHECKING

import sympy

from torch._inductor.memory_trace.dry_run import CannotDryRun, OverLimit


if TYPE_CHECKING:
    from collections.abc import Callable

    import torch
    from torch._inductor.memory_trace.dry_run import Program, Working

# A value for each open size.
Point = tuple[int, ...]


def evaluator(values: dict[Any, int]) -> Callable[[Any], Any]:
    """Return a function that gives an expression its number, and leaves anything else as it is."""
    known = {symbol: sympy.Integer(value) for symbol, value in values.items()}
    number = functools.cache(lambda expression: int(expression.xreplace(known)))
    return lambda x: number(x) if isinstance(x, sympy.Expr) else x


@dataclasses.dataclass
class Need:
    record: dict[str, Any]
    device: torch.device
    # Where each open size is among the arguments: a position, and a dimension unless it is an int.
    places: dict[sympy.Symbol, tuple[int, int | None]]
    peaks: dict[Point, float]  # the first is the one that was planned
    # For open sizes: the code, if it can be dry run, and else the distinct sizes of its tensors.
    program: Program | None
    working: Working | None
    counts: list[sympy.Expr]
    trains: bool
    is_usual: bool
    is_least: bool  # it was asked to need less, and could not
    repeats: bool  # forward may be run again, given the random state
    draws: bool

    def point_of(self, args: list[Any]) -> Point:
        places = self.places.values()
        return tuple(
            args[i] if dim is None else args[i].shape[dim] for i, dim in places
        )

    def at(self, point: Point, room: float, exactly: bool = True) -> float:
        """Return a bound on the peak, and refine it only while it is above ``room``.

        A peak grows with each size, so most points are answered by larger ones.
        """
        for finer in _rounded_up(point), point:
            if (bound := self._bound(point)) <= room or (
                finer is point and not exactly
            ):
                return bound
            if finer not in self.peaks and not self._is_above(
                finer, self.record["limit"]
            ):
                self.peaks[finer] = self._peak(finer)
        return self._bound(point)

    def _bound(self, point: Point) -> float:
        larger = (y for x, y in self.peaks.items() if all(map(operator.ge, x, point)))
        return min(larger, default=math.inf)

    def _is_above(self, point: Point, limit: int) -> bool:
        return any(
            y > limit for x, y in self.peaks.items() if all(map(operator.le, x, point))
        )

    def _peak(self, point: Point) -> float:
        planned, peak = next(iter(self.peaks.items()))
        before, now = (
            evaluator(dict(zip(self.places, x, strict=True))) for x in (planned, point)
        )
        if self.program is not None:
            with contextlib.suppress(CannotDryRun):
                try:
                    return self.program.dry_run(
                        now, self.record["limit"], self.working
                    ).peak
                except OverLimit:
                    return math.inf
        return math.ceil(
            peak * max([1, *(now(x) / max(before(x), 1) for x in self.counts)])
        )


def _rounded_up(point: Point) -> Point:
    """Keep five binary digits of each size, so that few points are ever dry run."""
    return (*(x + -x % (1 << max(x.bit_length() - 5, 0)) for x in point),)

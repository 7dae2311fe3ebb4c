"""Chooses the budgets that should keep a step within a limit. See Note [A memory limit]."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence

    from .estimate import Estimate


# None stands for the budget that holds without a limit.
Budget = float | None

_REGION_BUDGETS = 0.8, 0.6, 0.4, 0.2, 0.0
_GRAPH_BUDGETS = tuple(n / 32 for n in reversed(range(32)))
_MOST_PLANS_A_BODY = 2  # each is compiled
_WITHIN_REACH = 0.9  # of the smallest estimate, which may be too high


@dataclasses.dataclass(frozen=True)
class Plan:
    graph: Budget
    calls: tuple[Budget, ...]
    peak: int = dataclasses.field(compare=False)
    work: float = dataclasses.field(compare=False)


@dataclasses.dataclass(eq=False)
class Body:
    """A region's joint graph, which ``estimate`` partitions with a budget."""

    estimate: Callable[[Budget], Estimate]
    is_free: bool  # whether its user has left the choice to us

    @functools.cached_property
    def options(self) -> list[tuple[Budget, Estimate]]:
        """Return the budgets worth having, so that each frees bytes at a higher price."""
        hull: list[tuple[Budget, Estimate]] = [(None, self.estimate(None))]
        others = [
            (budget, self.estimate(budget))
            for budget in _REGION_BUDGETS
            if self.is_free
        ]
        while others := [
            option for option in others if option[1].saved < hull[-1][1].saved
        ]:
            hull.append(min(others, key=lambda option: _price(hull[-1][1], option[1])))
        return hull


def _price(before: Estimate, after: Estimate) -> float:
    return (after.work - before.work) / (before.saved - after.saved)


@dataclasses.dataclass(frozen=True)
class Outline:
    """The whole step under one budget for the graph, with every region at its usual one."""

    estimate: Estimate
    # Each has a call's number, whether it is backward, and its steps.
    spans: Sequence[tuple[int, bool, range]]

    @functools.cached_property
    def stretches(self) -> list[tuple[int, int | None, bool]]:
        """Return the peak of each call, and of the ops between two calls."""
        levels, start = self.estimate.levels, 0
        found: list[tuple[int, int | None, bool]] = []
        for number, is_backward, span in sorted(
            self.spans, key=lambda entry: entry[2].start
        ):
            found.append((max(levels[start : span.start], default=0), None, False))
            found.append((max(levels[span.start : span.stop]), number, is_backward))
            start = span.stop
        return [*found, (max(levels[start:]), None, False)]


class Planner:
    def __init__(
        self,
        bodies: Sequence[Body],
        outline: Callable[[Budget], Outline],
        is_free: bool,
    ) -> None:
        """``bodies`` has the body of each call, in forward's order."""
        self.bodies, self.outline = bodies, functools.cache(outline)
        self.graph_budgets = _GRAPH_BUDGETS if is_free else ()

    @property
    def usual(self) -> Plan:
        estimate = self.outline(None).estimate
        return Plan(
            None, (None,) * len(self.bodies), max(estimate.levels), estimate.work
        )

    @functools.cached_property
    def smallest(self) -> Plan:
        budgets = None, *self.graph_budgets[-1:]
        plans = (
            self._plan(budget, choice)
            for budget in budgets
            for choice in self._ladder()
        )
        # The estimate's peak may be one that no plan lowers, where the real peak is elsewhere.
        return min(
            plans, key=lambda plan: (plan.peak, plan.graph is not None, -plan.work)
        )

    def within(self, limit: int) -> Plan:
        """Return the plan with the least work that fits, or else comes closest."""
        if self.usual.peak <= limit:
            return self.usual
        if plan := self._fit_calls(None, limit):
            return plan
        if (least := self.smallest.peak) > limit:
            is_near = limit > least * _WITHIN_REACH
            return self.within(least) if is_near else self.smallest
        fits = functools.cache(lambda budget: self._fit_calls(budget, limit))
        index = bisect.bisect_left(
            self.graph_budgets, True, key=lambda x: bool(fits(x))
        )
        return next(filter(None, map(fits, self.graph_budgets[index:])), self.smallest)

    def _ladder(self) -> Iterator[dict[int, int]]:
        """Yield each call's option, as one call after another gives up its cheapest bytes."""
        steps = sorted(
            (_price(before[1], after[1]), rank, number)
            for number, body in enumerate(self.bodies)
            for rank, (before, after) in enumerate(itertools.pairwise(body.options), 1)
        )
        yield (choice := dict.fromkeys(range(len(self.bodies)), 0))
        for _, rank, number in steps:
            yield (choice := choice | {number: rank})

    def _fit_calls(self, budget: Budget, limit: int) -> Plan | None:
        choice = next(
            (c for c in self._ladder() if self._plan(budget, c).peak <= limit), None
        )
        if choice is None:
            return None
        # What a call saves does not matter once its backward has run, and the peak may come later.
        for number, body in reversed(list(enumerate(self.bodies))):
            for rank in range(choice[number]):
                eased = choice | {number: rank}
                ranks = {
                    eased[n] for n, other in enumerate(self.bodies) if other is body
                }
                if (
                    len(ranks) <= _MOST_PLANS_A_BODY
                    and self._plan(budget, eased).peak <= limit
                ):
                    choice = eased
                    break
        return self._plan(budget, choice)

    def _plan(self, budget: Budget, choice: Mapping[int, int]) -> Plan:
        outline = self.outline(budget)
        chosen = [
            body.options[choice[number]] for number, body in enumerate(self.bodies)
        ]
        pairs = [
            (body.options[0][1], new)
            for body, (_, new) in zip(self.bodies, chosen, strict=True)
        ]
        peak = shift = 0
        changed: set[int] = set()
        for level, number, is_backward in outline.stretches:
            if number is None:
                peak = max(peak, level + shift)
                continue
            usual, new = pairs[number]
            shift -= (new.saved - usual.saved) * (number in changed)
            peak = max(
                peak, level + shift + new.peaks[is_backward] - usual.peaks[is_backward]
            )
            shift += (new.saved - usual.saved) * (not is_backward)
            (changed.discard if is_backward else changed.add)(number)
        work = outline.estimate.work + sum(
            new.work - usual.work for usual, new in pairs
        )
        return Plan(budget, tuple(budget for budget, _ in chosen), peak, work)

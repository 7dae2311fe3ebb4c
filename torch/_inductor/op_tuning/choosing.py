"""Chooses the implementation of one call at one size: recall it, or measure and remember."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.compiler._cache_keys import premises
from torch.utils._ordered_set import OrderedSet

from .. import config
from . import measuring
from .benchmark import Outcome, PASSED
from .candidates import LEFT_OUT, THE_OP
from .errors import ResultNotStored
from .ranks import ALONE
from .store import behaviour, kernels, Store
from .store.keys import key_of
from .tracing import Implementation


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch._ops import OpOverload

    from .problem import Problem
    from .sizes import Point
    from .store.results import Result, TuningKey


# The winners that passed in this process, and the opaque kernels that they passed with.
_checked_with: dict[TuningKey, tuple[str, list[kernels.Kernel]]] = {}


@dataclass(frozen=True)
class Choice:
    implementation: Implementation
    basis: str
    outcomes: Sequence[Outcome]

    @property
    def gain(self) -> float:
        """Return the microseconds that the winner saves, or infinity if the op itself has no time."""
        times = {row.name: row.microseconds for row in self.outcomes}
        return (times.get(THE_OP) or math.inf) - (
            times.get(self.implementation.name) or 0.0
        )


def choose(problem: Problem, point: Point) -> Choice:
    if untimed := _without_timing(problem):
        return untimed
    if problem.ranks != ALONE:
        # A rank that found the graph in its cache would leave the others waiting to tune.
        premises.note_unverifiable(f"{problem.name} is tuned in step across ranks")
    device = problem.call.device
    before = {
        op: kernels.digest(op, device) for op in kernels.called(problem.graphs, device)
    }
    key = key_of(problem, point)
    known = _checked_with.get(key, ("", []))
    checked = known[0] if all(x.holds() for x in known[1]) else None
    choice = _recall_or_measure(problem, key, point, checked)
    if (winner := choice.implementation.name) == checked:
        for kernel in known[1]:
            premises.note(kernel, kernel)
    elif winner != THE_OP:
        # State that a run changes, such as a count of calls, would never be found again.
        steady = [op for op in before if before[op] == kernels.digest(op, device)]
        used = [
            kernels.note(op, device, state=op in steady and op is not problem.call.op)
            for op in kernels.called([choice.implementation.gm], device)
        ]
        used += [kernels.note(op, device, False) for op in _opaque_in_the_op(problem)]
        if problem.body_digest is not None:
            _checked_with[key] = winner, used
    return choice


def _without_timing(problem: Problem) -> Choice | None:
    if problem.includes_fallback and all(c.unsupported for c in problem.candidates):
        outcomes = [
            Outcome(c.name, LEFT_OUT, c.unsupported) for c in problem.candidates
        ]
        outcomes.append(Outcome(THE_OP, PASSED))
        return Choice(
            problem.implementation(THE_OP), "no candidate supports it", outcomes
        )
    builtin = problem.registration.builtin
    named = problem.named or (lambda _: problem.call.arguments)
    if builtin and (reason := builtin.why_untimed(named(problem.call.inputs))):
        chosen, basis = problem.implementations[0], f"not timed, since {reason}"
    elif (forced := config.test_configs.force_custom_op_decomposition) is not None:
        chosen, basis = (
            problem.implementations[0 if forced else -1],
            "forced by test_configs",
        )
    else:
        return None
    return Choice(chosen, basis, [Outcome(chosen.name, PASSED)])


def _opaque_in_the_op(problem: Problem) -> list[OpOverload]:
    return kernels.called([problem.implementation(THE_OP).gm], problem.call.device)


def _from_result(problem: Problem, result: Result, how: str) -> Choice:
    basis = f"{how}, timed by {result.key.timing}"
    return Choice(problem.implementation(result.winner), basis, result.candidates)


def _recall_or_measure(
    problem: Problem, key: TuningKey, point: Point, checked: str | None
) -> Choice:
    store = Store.current()
    if config.deterministic and not config.custom_op_tuning_stored_only:
        result = measuring.measure(problem, key, point, is_timed=False)
        basis = "not timed, since deterministic is set"
        return Choice(problem.implementation(result.winner), basis, result.candidates)
    if stored := _recall(problem, key, point, checked):
        behaviour.note_winner(stored)
        return _from_result(problem, stored, "stored")
    if config.custom_op_tuning_stored_only:
        if older := _from_another_version(problem, key, point):
            return older
        raise ResultNotStored(
            f"No stored result for {key.op}({key.arguments}), timed by "
            f"{key.timing} on {key.device} with {key.versions} and these "
            f"candidates, in {store.directory}. Tune it and import the results, or turn "
            "custom_op_tuning_stored_only off."
        )
    # The ranks agree on the new result, which an older one on some of them must not undo.
    replaces = problem.ranks != ALONE or store.get(key, report=False) is not None
    result = measuring.measure(problem, key, point)
    # A benchmark that ran out of memory is not stored: there may be enough next time.
    if any(outcome.verdict == "out of memory" for outcome in result.candidates):
        torch.cuda.empty_cache()  # or small tensors would split its large blocks
    else:
        result = store.add(result, replace=replaces)
        behaviour.note_winner(result)
    return _from_result(problem, result, "tuned")


def _recall(
    problem: Problem, key: TuningKey, point: Point, checked: str | None
) -> Result | None:
    store, keys = Store.current(), (key, key_of(problem, point, as_in_version_1=True))
    ways = [
        store.get,
        *(
            [store.nearest, store.covering]
            if config.custom_op_tuning_stored_only
            else []
        ),
    ]
    stored = next(filter(None, (find(key) for find in ways for key in keys)), None)
    if stored and not isinstance(problem.traced.get(stored.winner), Implementation):
        stored = None
    is_sure = (
        stored
        and stored.key.content == key.content
        and (stored.winner == checked or _key_shows_all(problem, stored.winner))
    )
    answers = problem.ranks.gather((stored and stored.winner, bool(is_sure)))
    if stored is None or len(OrderedSet(winner for winner, _ in answers)) > 1:
        return None
    if all(sure for _, sure in answers) or stored.winner == THE_OP:
        return stored
    return stored if measuring.still_passes(problem, stored.winner, point) else None


def _key_shows_all(problem: Problem, winner: str) -> bool:
    """Return whether the key shows all that the op and the winner compute.

    Of an opaque op that they call, it has at most the Python code of a ``custom_op``.
    """
    own, device = problem.call.op, problem.call.device
    called = kernels.called([problem.implementation(winner).gm], device)
    inner = [op for op in _opaque_in_the_op(problem) if op is not own]
    return (
        problem.body_digest is not None
        and all(op is own for op in called)
        and all(kernels.is_all_python(op, device) for op in inner)
    )


def _from_another_version(
    problem: Problem, key: TuningKey, point: Point
) -> Choice | None:
    """Return an older release's choice, for a problem whose traces hold code of our own."""
    is_ours = problem.registration.builtin or problem.has_backward
    if not (stored := is_ours and Store.current().nearest(key, any_content=True)):
        return None
    behaviour.note_winner(stored, is_outdated=True)
    if (winner := stored.winner) not in problem.traced:
        problem.traced.update(
            {c.name: c.implement(problem.call) for c in problem.offer(winner)}
        )
    if winner == THE_OP or (
        isinstance(problem.traced.get(winner), Implementation)
        and measuring.still_passes(problem, winner, point)
    ):
        return _from_result(problem, stored, "stored by another version")
    outcomes = [Outcome(winner, LEFT_OUT, "it does not pass the check now")]
    outcomes.append(Outcome(THE_OP, PASSED))
    return Choice(
        problem.implementation(THE_OP), "the stored winner is dropped", outcomes
    )

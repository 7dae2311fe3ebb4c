"""Checks and times the entrants for one call. It knows callables and tensors, not Inductor."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .errors import Rejected
from .ranks import ALONE, Ranks
from .timing import Sampler, race

_T = TypeVar("_T")

PASSED = "passed"
_QUIET_SECONDS = 2.0


@dataclass(frozen=True)
class Outcome:
    """Each candidate ends as a time or as a reason."""

    name: str
    verdict: str
    reason: str | None = None
    error: float | None = None
    microseconds: float | None = None


class PeerFailed(Exception):
    """Another rank gave a candidate up, and all ranks have heard of it."""


class Contest:
    def __init__(self, title: str, names: Sequence[str], ranks: Ranks = ALONE) -> None:
        self.title, self.names, self.ranks = title, names, ranks
        self.rejected: dict[str, Rejected] = {}
        self.errors: dict[str, float | None] = {}
        self.seconds: dict[str, float] = {}
        self.started = time.monotonic()

    @property
    def remaining(self) -> list[str]:
        return [name for name in self.names if name not in self.rejected]

    def stage(self, doing: str, verdict: str, step: Callable[[str], _T]) -> dict[str, _T]:
        """Takes each entrant left through a step. One that fails on any rank is out on all."""
        results, remaining = {}, self.remaining
        for index, name in enumerate(remaining):
            self._show(f"tuning {self.title}: {doing} {index + 1}/{len(remaining)}")
            failure = None
            try:
                results[name] = step(name)
            except PeerFailed as heard:
                self.rejected[name] = Rejected(*heard.args)
                continue
            except Exception as error:
                rejected = Rejected.because(verdict, error)
                failure = rejected.verdict, rejected.reason, rejected.error
            if failure := self._first_failure(failure):
                self.rejected[name] = Rejected(*failure)
                results.pop(name, None)
        self._show("")
        return results

    def wait_for_peers(self) -> None:
        """For a step to call before each collective: a rank that has failed would never join it."""
        if failure := self._first_failure(None):
            raise PeerFailed(*failure)

    def race(self, samplers: Mapping[str, Sampler]) -> None:
        if samplers:
            self.seconds = race(samplers, self.ranks)

    def outcomes(self) -> list[Outcome]:
        def outcome(name: str) -> Outcome:
            if rejected := self.rejected.get(name):
                return Outcome(name, rejected.verdict, rejected.reason, rejected.error)
            microseconds = self.seconds[name] * 1e6 if name in self.seconds else None
            return Outcome(name, PASSED, None, self.errors.get(name), microseconds)

        return [outcome(name) for name in self.names]

    def winner(self, baseline: str, min_speedup: float) -> str | None:
        remaining = self.remaining
        if baseline in remaining and not self.seconds:
            return baseline
        best = min(remaining, key=lambda name: self.seconds.get(name, 0.0), default=None)
        if baseline in self.seconds and best is not None:
            gains_enough = self.seconds[baseline] >= self.seconds[best] * min_speedup
            return best if gains_enough else baseline
        return best

    def _first_failure(self, failure: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        return next(filter(None, self.ranks.gather(failure)), None)

    def _show(self, text: str) -> None:
        if time.monotonic() - self.started > _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            printable = "".join(filter(str.isprintable, text))
            print(f"\r\033[K{printable[:79]}", end="", file=sys.stderr, flush=True)

"""Checks and times the candidates for one call. It knows callables and tensors, not Inductor."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING, TypeVar

from torch.fx._analysis.errors import report_if_internal
from torch.utils._ordered_set import OrderedSet

from .errors import Rejected
from .ranks import ALONE, Ranks
from .timing.samplers import race, Sampler


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence


_T = TypeVar("_T")

PASSED = "passed"
_QUIET_SECONDS = 2.0
# Launch times this close differ by a launch or two, which is gone once the host runs ahead of the
# device, or the caller captures a CUDA graph.
_CLOSE_LAUNCHES = 2.0
_CLOSE_DEVICE_TIMES = 1.02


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


class Benchmark:
    def __init__(self, title: str, names: Sequence[str], ranks: Ranks = ALONE) -> None:
        self.title, self.names, self.ranks = title, names, ranks
        self.rejected: dict[str, Rejected] = {}
        self.errors: dict[str, float | None] = {}
        self.seconds: dict[str, float] = {}
        self._launch_seconds: dict[str, float] = {}
        self.started = time.monotonic()

    @property
    def remaining(self) -> list[str]:
        return [name for name in self.names if name not in self.rejected]

    def stage(
        self, doing: str, verdict: str, step: Callable[[str], _T]
    ) -> dict[str, _T]:
        """Run a step on each remaining candidate, and return the results by name.

        One that fails on any rank is dropped on all.
        """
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
                report_if_internal(error)
                rejected = Rejected.because(verdict, error)
                failure = rejected.verdict, rejected.reason, rejected.error
            if failure := self._first_failure(failure):
                self.rejected[name] = Rejected(*failure)
                results.pop(name, None)
        self._show("")
        return results

    def wait_for_peers(self) -> None:
        """Wait for the other ranks, and fail if one of them has.

        A step calls this before each collective, which a rank that has failed would
        never join.
        """
        if failure := self._first_failure(None):
            raise PeerFailed(*failure)

    def race(self, samplers: Mapping[str, Sampler]) -> None:
        if samplers:
            self.seconds = race(samplers, self.ranks)

    def race_leaders_on_device(self, sampler_of: Callable[[str], Sampler]) -> None:
        """Measure the device time of the fastest launches, which the host may hide."""
        limit = min(self.seconds.values(), default=0.0) * _CLOSE_LAUNCHES
        leaders = [name for name, seconds in self.seconds.items() if seconds <= limit]
        if len(leaders) > 1:
            self._launch_seconds = {name: self.seconds[name] for name in leaders}
            on_device = race({name: sampler_of(name) for name in leaders})
            # A candidate that waits for the device is no slower there than it was with its launch.
            self.seconds |= {
                name: min(on_device[name], self.seconds[name]) for name in leaders
            }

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
        best = min(
            remaining, key=lambda name: self.seconds.get(name, 0.0), default=None
        )
        tied: dict[str, float] = {}
        if best in self._launch_seconds:
            limit = self.seconds[best] * _CLOSE_DEVICE_TIMES
            tied = {
                n: t
                for n, t in self._launch_seconds.items()
                if self.seconds[n] <= limit
            }
            best = min(tied, key=tied.__getitem__)
        if baseline in self.seconds and best is not None:
            times = (
                self._launch_seconds
                if OrderedSet([baseline, best]) <= tied.keys()
                else self.seconds
            )
            gains_enough = times[baseline] >= times[best] * min_speedup
            return best if gains_enough else baseline
        return best

    def runner_up(self, winner: str, slowdown: float) -> str | None:
        """Return the next fastest, if it takes at most this many times as long."""
        limit = self.seconds.get(winner, 0.0) * slowdown
        close = {n: t for n, t in self.seconds.items() if n != winner and t <= limit}
        return min(close, key=close.__getitem__, default=None)

    def _first_failure(self, failure: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        return next(filter(None, self.ranks.gather(failure)), None)

    def _show(self, text: str) -> None:
        if (
            time.monotonic() - self.started > _QUIET_SECONDS
            and sys.stderr
            and sys.stderr.isatty()
        ):
            printable = "".join(filter(str.isprintable, text))
            print(f"\r\033[K{printable[:79]}", end="", file=sys.stderr, flush=True)

"""One thing that costs time, and what to change."""

from __future__ import annotations

from dataclasses import dataclass


START_UP, STEP = "Start-up", "Each step"


@dataclass(frozen=True)
class Finding:
    heading: str
    topic: tuple[str, ...]  # equal for one problem in several graphs or processes
    cost: str
    cause: str
    advice: str
    count: float  # of the work that is known to be repeated or lost
    microseconds: float = 0.0  # of one call, as the tuner timed it
    seconds: float = 0.0  # over the run

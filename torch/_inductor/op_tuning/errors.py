from __future__ import annotations

import warnings

import torch
from torch.fx._analysis.errors import first_line


class TuningWarning(UserWarning):
    """A candidate was dropped, or a call was left untuned."""


class NoValidCandidate(RuntimeError):
    """No candidate passed, and the op itself was left out."""


class ResultNotStored(RuntimeError):
    """Only stored results may be used, and a call has none."""


class InvalidResults(ValueError):
    """Stored or imported results that cannot be used."""


class Rejected(Exception):
    """A candidate is out of the benchmark. The verdict is one of a few words, for tables."""

    def __init__(self, verdict: str, reason: str, error: float | None = None) -> None:
        super().__init__(reason)
        self.verdict, self.reason, self.error = verdict, reason, error

    @staticmethod
    def because(verdict: str, exception: Exception) -> Rejected:
        if isinstance(exception, Rejected):
            return exception
        if isinstance(exception, (torch.OutOfMemoryError, MemoryError)):
            verdict = "out of memory"
        summary = first_line(exception)[:300].rstrip(".")
        return Rejected(verdict, f"{type(exception).__name__}: {summary}")


def warn(message: str, stacklevel: int = 1) -> None:
    warnings.warn(message, TuningWarning, stacklevel=stacklevel + 1)

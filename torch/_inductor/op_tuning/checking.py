"""Compares what a candidate computes with what the op does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch

from .errors import Rejected

Checker = Callable[[torch.Tensor, torch.Tensor], "bool | None"]

# A few roundings' worth. Sums in another order stay well inside; a forgotten term does not.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}
_EIGHT_BIT_TOLERANCE = 0.25


def default_tolerance(tensors: Iterable[torch.Tensor]) -> float:
    """Suits the coarsest type that the op computes in. Eight-bit inputs are only decoded."""
    tolerance = 0.0
    for tensor in tensors:
        dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
        uses_tf32 = tensor.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if dtype == torch.float32 and uses_tf32:
            dtype = torch.float16  # as many bits of mantissa
        tolerance = max(tolerance, _TOLERANCES.get(dtype, 0.0))
    return tolerance


@dataclass(frozen=True)
class Accuracy:
    check: bool | Checker = True
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.check, bool) and not callable(self.check):
            raise TypeError(f"check must be True, False or a function, got {self.check!r}")
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (isinstance(value, (int, float)) and value >= 0):
                raise ValueError(f"{name} must be a number that is not negative, got {value!r}")
            if value is not None and self.check is not True:
                raise ValueError(f"{name} applies to the built-in check only. Leave out check=.")

    def compare(
        self, got: Mapping[str, torch.Tensor], want: Mapping[str, torch.Tensor], tolerance: float
    ) -> float | None:
        """The largest relative error. Raises ``Rejected`` if a tensor is not close enough."""
        if self.check is False:
            return None
        errors = [self._compare(name, got[name], want[name], tolerance) for name in want]
        return max(errors, default=0.0)

    def _compare(self, name: str, got: torch.Tensor, want: torch.Tensor, tolerance: float) -> float:
        if want.numel() == 0:
            return 0.0
        is_exact = not (want.is_floating_point() or want.is_complex())
        if is_exact:
            tolerance = 0.0
        elif want.dtype.itemsize == 1:
            tolerance = _EIGHT_BIT_TOLERANCE
        gap, size = _gap_and_size(got, want)
        # Where terms cancel, the error scales with a typical element, not with the result.
        typical = _rms(size)
        error = float((gap / (size + typical).clamp_min(1e-30)).max())
        if callable(self.check):
            verdict = self.check(got, want)
            passed = verdict is None or bool(verdict)
        elif self.rtol is None and self.atol is None:
            # The second test catches a small bias, which rounding does not produce.
            unbiased = want.numel() < 32 or _rms(gap) <= tolerance / 3 * typical
            passed = bool((got == want).all()) if is_exact else error <= tolerance and unbiased
        else:
            atol = tolerance * typical if self.atol is None else self.atol
            rtol = tolerance if self.rtol is None else self.rtol
            passed = bool((gap <= atol + rtol * size).all())
        if not passed:
            raise Rejected(
                "wrong",
                f"{name} differs from the op's, by a relative error of up to {error:.2g}. "
                "If that is acceptable, register it with rtol= and atol=",
                error if math.isfinite(error) else None,
            )
        return error if math.isfinite(error) else 0.0


def _gap_and_size(got: torch.Tensor, want: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Elementwise. NaN and infinity must be matched exactly, and have size zero."""
    if not want.is_complex() and want.dtype != torch.float64:
        wide = torch.float32 if want.is_floating_point() else torch.float64
        got, want = got.to(wide), want.to(wide)
    same = (got == want) | (got.isnan() & want.isnan())
    gap = (got - want).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    return gap, want.abs().nan_to_num(0, 0)


def _rms(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) / math.sqrt(values.numel())

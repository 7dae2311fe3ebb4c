"""Compares what a candidate computes with what the op does, each element on its own scale."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from ..errors import Rejected


Checker = Callable[[torch.Tensor, torch.Tensor], "bool | None"]

# A few roundings' worth. Sums in another order stay well inside; a forgotten term does not.
_TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.float16: 6e-3,
    torch.bfloat16: 4e-2,
}
_EIGHT_BIT_TOLERANCE = 0.25
_PIECE = 1 << 20  # elements that are widened at a time
_LOWEST_EXPONENT, _EXPONENTS = -1080, 2112
_GAP_OCTAVES = 10


def default_tolerance(
    tensors: Iterable[torch.Tensor], convolves: bool = False
) -> float:
    """Return the tolerance for the coarsest type that the op computes in.

    Eight-bit inputs do not count, since they are only decoded.
    """
    tolerance = 0.0
    has_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" or (
        convolves and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    )
    for tensor in tensors:
        dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
        if dtype == torch.float32 and tensor.is_cuda and has_tf32:
            dtype = torch.float16  # as many bits of mantissa
        tolerance = max(tolerance, _TOLERANCES.get(dtype, 0.0))
    return tolerance


@dataclass(frozen=True)
class Allowance:
    tolerance: float  # relative; zero if the op has no floats, and so rounds nothing
    slack: float = 0.0  # absolute, on top
    matches_undefined: bool = True  # whether the op's NaNs and infinities count


@dataclass(frozen=True)
class Accuracy:
    check: bool | Checker = True
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.check, bool) and not callable(self.check):
            raise TypeError(
                f"check must be True, False or a function, got {self.check!r}"
            )
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (
                isinstance(value, (int, float)) and value >= 0
            ):
                raise ValueError(
                    f"{name} must be a number that is not negative, got {value!r}"
                )
            if value is not None and self.check is not True:
                raise ValueError(
                    f"{name} applies to the built-in check only. Leave out check=."
                )

    def compare(
        self, name: str, got: torch.Tensor, want: torch.Tensor, allow: Allowance
    ) -> float:
        """Return the largest relative error. Raises ``Rejected`` if that is not close enough."""
        if want.numel() == 0:
            return 0.0
        is_float = want.is_floating_point() or want.is_complex()
        tolerance = 0.0 if not is_float else allow.tolerance
        if is_float and want.dtype.itemsize == 1:
            tolerance = _EIGHT_BIT_TOLERANCE
        rtol = tolerance if self.rtol is None else self.rtol
        scales = typical_sizes(want).to(want.device)
        error, squares, is_close = 0.0, 0.0, True
        for ours, theirs in zip(pieces(got), pieces(want), strict=True):
            gap, size = _gap_and_size(ours, theirs, allow)
            # Where terms cancel, the error scales with a typical element, not with the result.
            typical = scales.to(size.dtype)[_octave(size)].clamp_min(1e-30)
            error = max(error, float((gap / (size + typical)).max()))
            squares += float((gap / typical).square().sum())
            atol = tolerance * typical if self.atol is None else self.atol
            is_close = is_close and bool((gap <= atol + rtol * size).all())
        if callable(self.check):
            verdict = self.check(got, want)
            passed = verdict is None or bool(verdict)
        elif self.rtol is not None or self.atol is not None:
            passed = is_close
        elif (
            want.dtype.itemsize == 1
            and want.dtype != torch.bool
            and allow.tolerance
            and error
        ):
            passed = _is_other_rounding(got, want, allow)
        elif is_float:
            # The second test catches a small bias, which rounding does not produce.
            bias = math.sqrt(squares / want.numel()) if want.numel() >= 32 else 0.0
            passed = is_close and bias <= tolerance / 3
        else:
            passed = not error if allow.slack else torch.equal(got, want)
        if not passed:
            raise Rejected(
                "wrong",
                f"{name} differs from the op's, by a relative error of up to {error:.2g}. "
                "If that is acceptable, register it with rtol= and atol=",
                error if math.isfinite(error) else None,
            )
        return error if math.isfinite(error) else 0.0


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the elements in a type that can compute, without widening a large tensor at once."""
    is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    wide = (
        torch.float32
        if is_narrow
        else tensor.dtype
        if tensor.is_complex()
        else torch.float64
    )
    return (piece.to(wide) for piece in tensor.reshape(-1).split(_PIECE))


def typical_sizes(tensor: torch.Tensor) -> torch.Tensor:
    """Return, for each octave, the root mean square of the elements that belong with it.

    Elements belong together unless many empty octaves part them, as they do a mask's -1e9 from the
    scores. Zeros, and a stray small element, go with the next larger group.
    """
    counts = torch.zeros(_EXPONENTS, dtype=torch.int64, device=tensor.device)
    for piece in pieces(tensor):
        counts += torch.bincount(
            _octave(piece.abs().nan_to_num(0, 0)), minlength=_EXPONENTS
        )
    found = {octave: n for octave, n in enumerate(counts.tolist()) if n and octave}
    scales, group, start = (
        torch.zeros(_EXPONENTS, dtype=torch.float64, device="cpu"),
        [],
        0,
    )
    for octave, following in itertools.zip_longest(found, list(found)[1:], fillvalue=0):
        group.append(octave)
        total = sum(map(found.__getitem__, group))
        if not following or (following - octave > _GAP_OCTAVES and total > 1):
            mean = sum(found[o] * 4.0 ** (o - octave) for o in group) / total
            scales[start:] = math.ldexp(math.sqrt(mean / 2), octave + _LOWEST_EXPONENT)
            group, start = [], octave + 1
    return scales


def _octave(size: torch.Tensor) -> torch.Tensor:
    # Through the logarithm: on a GPU, frexp is compiled at its first use.
    return (size.log2().floor() + (1 - _LOWEST_EXPONENT)).clamp_min(0).long()


def _gap_and_size(
    got: torch.Tensor, want: torch.Tensor, allow: Allowance
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each element's error and magnitude.

    NaN and infinity have a magnitude of zero.
    """
    same = (got == want) | (got.isnan() & want.isnan())
    if not allow.matches_undefined:
        same |= ~want.isfinite()
    gap = ((got - want).abs() - allow.slack).clamp_min(0)
    return gap.nan_to_num(math.inf, math.inf).masked_fill(
        same, 0
    ), want.abs().nan_to_num(0, 0)


def _is_other_rounding(got: torch.Tensor, want: torch.Tensor, allow: Allowance) -> bool:
    """Return whether quantised values are one step apart at most, and lean to no side."""
    if allow.slack:  # on such inputs the op itself is not steady to one step
        pairs = zip(pieces(got), pieces(want), strict=True)
        if not any(_gap_and_size(*pair, allow)[0].any() for pair in pairs):
            return True
    lean, count = torch.zeros(2, device=want.device), 0
    for ours, theirs in zip(
        *(x.reshape(-1).split(_PIECE) for x in (got, want)), strict=True
    ):
        ours, theirs = _steps(ours), _steps(theirs)
        gap = ours - theirs
        # Few distinct values are flags or labels, where one step is no rounding.
        if gap.abs().max() > 1 or (gap.any() and theirs.max() - theirs.min() < 14):
            return False
        for limit in (theirs.min(), theirs.max()):  # where many meet, it is the clamp
            clamped = gap[theirs == limit]
            if len(clamped) >= 16 and clamped.abs().mean() > 0.5:
                return False
        lean += torch.stack([gap.sum(), (gap * theirs.sign()).sum()])
        count += len(gap)
    return float(lean.abs().max()) <= 0.08 * count + 2 * math.sqrt(count)


def _steps(values: torch.Tensor) -> torch.Tensor:
    if not values.is_floating_point():
        return values.float()
    bits = values.contiguous().view(torch.uint8)
    return torch.where(bits < 128, bits.float(), 128 - bits.float())

"""The public home of the warning that a region was inlined."""

from .regions.inlining import _warned, RegionInlinedWarning  # noqa: F401


__all__ = ["RegionInlinedWarning"]

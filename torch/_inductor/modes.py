"""The settings behind ``torch.compile(mode="regional")`` and its two relatives."""

from __future__ import annotations


def regional_modes() -> dict[str, dict[str, bool]]:
    regional = dict.fromkeys(["auto_compile_regions", "hoist_from_regions"], True)
    tuned = dict.fromkeys(["builtin_candidates", "dynamic_counters", "tune_with_gradients"], True)
    return {
        "regional": regional,
        "regional-autotune": {**regional, **tuned, "triton.cudagraphs": True},
        "regional-autotune-no-cudagraphs": {**regional, **tuned},
    }

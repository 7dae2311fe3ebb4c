"""The settings behind ``torch.compile(mode="regional")`` and its two relatives."""

from __future__ import annotations


def regional_modes() -> dict[str, dict[str, bool]]:
    regional = {"auto_compile_regions": True}
    settings = "builtin_candidates", "hoist_from_regions", "dynamic_counters", "tune_with_gradients"
    tuned = dict.fromkeys(settings, True)
    return {
        "regional": regional,
        "regional-autotune": {**regional, **tuned, "triton.cudagraphs": True},
        "regional-autotune-no-cudagraphs": {**regional, **tuned},
    }

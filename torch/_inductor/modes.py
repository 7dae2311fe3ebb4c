"""The settings behind ``torch.compile(mode="regional")`` and its two relatives."""

from __future__ import annotations


def regional_modes() -> dict[str, dict[str, bool]]:
    regional = {"auto_compile_regions": True}
    tuned = dict.fromkeys(["builtin_candidates", "hoist_from_regions", "dynamic_counters"], True)
    return {
        "regional": regional,
        "regional-autotune": {**regional, **tuned, "triton.cudagraphs": True},
        "regional-autotune-no-cudagraphs": {**regional, **tuned},
    }

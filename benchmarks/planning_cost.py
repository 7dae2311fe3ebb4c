"""What planning for a memory limit adds to a cold start of the ``training`` benchmark's models."""

from __future__ import annotations

import common
from training import measure, Setup


# In GiB, halfway between the peaks of stock's whole model and of its checkpoints.
LIMITS = {"Llama": 8.6, "Qwen3": 4.7}


def report() -> None:
    def pair(mode: str, gib: float) -> dict[str, Setup]:
        return {"free": Setup(mode), "held": Setup(mode, int(gib * 2**30))}

    rows = []
    for mode in "regional", "default":
        setups = {model: pair(mode, gib) for model, gib in LIMITS.items()}
        for model, results in measure(setups, layers=None).items():
            free, held = results["free"], results["held"]
            assert held["above"] <= held["limit"] < free["above"], results
            cells = (
                f"{free[end]:.1f}, {held[end]:.1f} ({held[end] / free[end]:.2f})"
                for end in ("first", "compile")
            )
            rows.append([f"{model}, `{mode}`", LIMITS[model], *cells])
    print(f"{common.hardware()}\n")
    ends = "to the end of the first step", "to the end of the compile"
    common.table(["seconds without, with the limit", "limit, GiB", *ends], rows)


if __name__ == "__main__":
    report()

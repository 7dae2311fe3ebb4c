"""max_autotune on the MLP's region alone, between the default and max_autotune everywhere."""

import common
from llama_training import main, measure, Setup


LAYERS, HIDDEN = 4, 1024
SETUPS = {
    "default|stock": Setup(LAYERS, stock=True, hidden=HIDDEN),
    "max_autotune on the MLP|ours": Setup(
        LAYERS, "MLP regions", hidden=HIDDEN, max_autotune=True
    ),
    "max_autotune everywhere|stock": Setup(
        LAYERS, stock=True, hidden=HIDDEN, max_autotune=True
    ),
}


def report() -> None:
    rows = []
    for name, result in measure(SETUPS, threads=7).items():
        # Only the MLP's matmuls have its inner size.
        inside = sum(str(HIDDEN * 11 // 4) in shapes for shapes in result["tuned"])
        figures = f"{result['compile']:.1f}", f"{result['step'] * 1e3:.2f}"
        rows.append([*name.split("|"), *figures, inside, len(result["tuned"]) - inside])
    tuned = "matmul shapes tuned in the MLP", "outside it"
    common.table(["compiled with", "torch", "compile, s", "step, ms", *tuned], rows)


if __name__ == "__main__":
    main(report)

"""Peak memory against step time, for each way of recomputing activations."""

import common
from llama_training import main, measure, Setup


LAYERS = 8
SETUPS = {
    "global budget (stock)|1": Setup(LAYERS, stock=True),
    **{
        f"global budget (stock)|{b}": Setup(LAYERS, stock=True, budget=b)
        for b in (0.7, 0.4, 0.2)
    },
    **{
        f"checkpointing (stock)|{n} layers": Setup(
            LAYERS, "checkpoint", stock=True, count=n
        )
        for n in (4, LAYERS)
    },
    **{
        f"region budgets|{b} in {n} layers": Setup(LAYERS, "regions", budget=b, count=n)
        for b, n in [
            (1, LAYERS),
            (0.5, 4),
            (0.5, LAYERS),
            (0.25, LAYERS),
            (0, 4),
            (0, LAYERS),
        ]
    },
}


def report() -> None:
    rows = [
        [*name.split("|"), f"{result['memory']:.2f}", f"{result['step'] * 1e3:.1f}"]
        for name, result in measure(SETUPS, threads=1).items()
    ]
    common.table(["way", "setting", "peak, GiB", "step, ms"], rows)


if __name__ == "__main__":
    main(report)

"""How a cold compile of a training step grows with depth, with regions and without."""

import common
from llama_training import main, measure, Setup


SHALLOW, DEEP = 2, 32
WAYS = {
    ("plain", "stock"): "plain",
    ("regions", "stock"): "regions",
    ("torch.compile on each layer", "stock"): "each layer",
    ("regions", "ours"): "regions",
}


def report() -> None:
    results = {
        depth: measure(
            {str(way): Setup(depth, WAYS[way], way[1] == "stock") for way in WAYS}, 4
        )
        for depth in (SHALLOW, DEEP)
    }
    plain, rows = next(iter(results[DEEP].values())), []
    for way in WAYS:
        shallow, deep = (results[depth][str(way)] for depth in (SHALLOW, DEEP))
        times = [f"{run['compile']:.1f}" for run in (shallow, deep)]
        ratios = [
            f"{a['compile'] / b['compile']:.2f}"
            for a, b in ((deep, shallow), (plain, deep))
        ]
        step = f"{deep['step'] * 1e3:.1f} ({deep['step'] / plain['step']:.3f})"
        memory = f"{deep['memory']:.2f} ({deep['memory'] / plain['memory']:.3f})"
        rows.append([*way, *times, *ratios, step, memory])
    header = [
        "compiled as",
        "torch",
        f"{SHALLOW} layers, s",
        f"{DEEP} layers, s",
        "growth",
    ]
    common.table(
        [*header, "plain / this", "step, ms (/ plain)", "peak, GiB (/ plain)"], rows
    )


if __name__ == "__main__":
    main(report)

"""Peak memory and device time of checkpoints around regions, against stock's without regions."""

import functools

import common
from llama_training import main, measure, Setup


SIZES = {
    "intermediate_size": 8192,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
llama = functools.partial(Setup, 16, sizes=SIZES)
BASELINE = "checkpoints, no regions|stock"
SETUPS = {
    BASELINE: llama(stock=True, gradient_checkpointing=True),
    "checkpoints around regions|stock": llama(
        "regions", stock=True, gradient_checkpointing=True
    ),
    "checkpoints around regions|ours": llama("regions", gradient_checkpointing=True),
    "regions, no checkpoints|ours": llama("regions"),
}


def report() -> None:
    results = measure(SETUPS, threads=4)

    def cell(name: str, key: str, unit: float) -> str:
        return f"{results[name][key] / unit:.2f} ({results[name][key] / results[BASELINE][key]:.3f})"

    rows = [
        [*n.split("|"), cell(n, "memory", 1), cell(n, "device", 1e-3)] for n in results
    ]
    common.table(
        ["way", "torch", "peak, GiB (/ first row)", "device, ms (/ first row)"], rows
    )


if __name__ == "__main__":
    main(report)

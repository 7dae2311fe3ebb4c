"""With no feature in use: the generated code, and the time to import and to compile."""

from __future__ import annotations

import cProfile
import difflib
import functools
import re
import sys
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import common


COMPILE_ROUNDS, IMPORT_ROUNDS = 3, 15
TEXT = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 128,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {**TEXT, "intermediate_size": 128, "use_cache": False},
    "gpt2": {**TEXT, "use_cache": False},
    "bert": {**TEXT, "intermediate_size": 128},
    "vit": {**TEXT, "intermediate_size": 128, "image_size": 32},
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
}
IMPORTS = "torch", "torch._inductor.compile_fx"


def serve(name: str) -> None:
    import transformers

    import torch
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.utils import run_and_get_code

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.for_model(name, **MODELS[name])
        model = transformers.AutoModel.from_config(config)
        takes_text = model.main_input_name == "input_ids"
        x = torch.randint(128, (2, 16)) if takes_text else torch.randn(2, 3, 32, 32)

    def run(training: bool) -> None:
        torch.compiler.reset()
        with torch.set_grad_enabled(training):
            result = torch.compile(model.train(training))(x).last_hidden_state
            if training:
                result.sum().backward()

    def compile_seconds() -> float:
        start = time.process_time()
        run(training=True)
        return time.process_time() - start

    # Building C++ kernels would take most of the time, and the series has no part in it.
    mock.patch.object(
        AsyncCompile, "cpp_pybinding", lambda *args: lambda *buffers: None
    ).start()
    torch._inductor.config.fx_graph_cache = (
        torch._functorch.config.enable_autograd_cache
    ) = False
    torch._inductor.config.shape_padding = (
        False  # decided by timing, so it differs between runs
    )
    code = [
        text
        for training in (False, True)
        for text in run_and_get_code(run, training)[1]
    ]
    # Comments and paths name the cache's directory and torch's own.
    code = [re.sub(r"(?m)^\s*# kernel path.*$|/\S*/torch/", "", text) for text in code]
    profile = cProfile.Profile()
    profile.runcall(run, training=True)
    calls = sum(entry.callcount for entry in profile.getstats())
    common.serve({"code": code, "calls": calls}, {"compile": compile_seconds})


def import_cost(module: str, stock: bool, count_calls: bool) -> float:
    program = f"""import cProfile, time
profile, start = cProfile.Profile(), time.process_time()
{"profile.enable()" if count_calls else ""}
import {module}
print(sum(entry.callcount for entry in profile.getstats()) or time.process_time() - start)"""
    return common.answer(common.start(program, stock=stock, script="-c"))


def report() -> None:
    sides = True, False  # whether it is stock
    about: dict[tuple[str, bool], Any] = {}
    best: dict[tuple[str, bool], dict[str, float]] = {}
    for name in MODELS:  # all at once would not fit a small machine's memory
        children = {
            (name, stock): common.start(
                name, stock=stock, TORCHINDUCTOR_COMPILE_THREADS="1"
            )
            for stock in sides
        }
        said, taken = common.measure_in_turns(children, COMPILE_ROUNDS, together=True)
        about |= said
        best |= taken
    rows = []

    def add(
        what: str, seconds: Sequence[float], calls: Sequence[float], note: str = ""
    ) -> None:
        ratios = (f"{ours / stock:.3f}" for stock, ours in (seconds, calls))
        rows.append([what, *(f"{x:.2f}" for x in seconds), *ratios, note])

    for name in MODELS:
        code = [about[name, stock]["code"] for stock in sides]
        lines = ("".join(texts).splitlines() for texts in code)
        sys.stderr.writelines(
            f"{line}\n" for line in difflib.unified_diff(*lines, lineterm="")
        )
        add(
            f"compile {name}",
            [best[name, stock]["compile"] for stock in sides],
            [about[name, stock]["calls"] for stock in sides],
            f"{len(code[0])} graphs, {'identical' if code[0] == code[1] else 'DIFFERENT'}",
        )
    for module in IMPORTS:
        samplers = {s: functools.partial(import_cost, module, s, False) for s in sides}
        seconds = list(common.in_turns(samplers, IMPORT_ROUNDS).values())
        add(
            f"import {module}",
            seconds,
            [import_cost(module, stock, True) for stock in sides],
        )
    print(f"{common.hardware()}\n")
    header = [
        "stock, CPU s",
        "ours, CPU s",
        "ours / stock",
        "in function calls",
        "generated code",
    ]
    common.table(["task", *header], rows)


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else report()

"""With no feature in use: the generated code, and the time to import and to compile."""

from __future__ import annotations

import difflib
import functools
import re
import sys
import time
from typing import Any

import common

ROUNDS = 3
TEXT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 128}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {**TEXT, "intermediate_size": 128, "use_cache": False},
    "gpt2": {**TEXT, "use_cache": False},
    "bert": {**TEXT, "intermediate_size": 128},
    "vit": {**TEXT, "intermediate_size": 128, "image_size": 32},
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
}
IMPORTS = "torch", "torch._inductor.compile_fx"


def serve(name: str) -> None:
    import torch
    import transformers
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

    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    torch._inductor.config.shape_padding = False  # decided by timing, so it differs between runs
    code = [text for training in (False, True) for text in run_and_get_code(run, training)[1]]
    # Comments and paths name the cache's directory and torch's own.
    code = [re.sub(r"(?m)^\s*# kernel path.*$|/\S*/torch/", "", text) for text in code]
    common.serve(code, {"compile": compile_seconds})


def import_seconds(module: str, stock: bool) -> float:
    timer = f"import time; t = time.process_time(); import {module}; print(time.process_time() - t)"
    return common.answer(common.start(timer, stock=stock, script="-c"))


def report() -> None:
    children = {
        (name, stock): common.start(name, stock=stock, TORCHINDUCTOR_COMPILE_THREADS="1")
        for name in MODELS
        for stock in (True, False)
    }
    code, best = common.measure_in_turns(children, ROUNDS, together=True)
    rows = []
    for name in MODELS:
        same = "identical" if code[name, True] == code[name, False] else "DIFFERS"
        texts = ("".join(code[name, stock]).splitlines() for stock in (True, False))
        sys.stderr.writelines(f"{line}\n" for line in difflib.unified_diff(*texts, lineterm=""))
        times = [best[name, stock]["compile"] for stock in (True, False)]
        rows.append((f"compile {name}", *times, f"{len(code[name, True])} graphs, {same}"))
    for module in IMPORTS:
        samplers = {s: functools.partial(import_seconds, module, s) for s in (True, False)}
        rows.append((f"import {module}", *common.in_turns(samplers, ROUNDS).values(), ""))
    print(f"{common.hardware()}\n")
    common.table(
        ["CPU time to", "stock, s", "ours, s", "ours / stock", "generated code"],
        [[what, f"{a:.2f}", f"{b:.2f}", f"{b / a:.3f}", note] for what, a, b, note in rows],
    )


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else report()

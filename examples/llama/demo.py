"""Generates tokens from a Llama in eager, at stock's best, and with the three controls."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import decisions
from torch._inductor.utils import fresh_cache


PROMPT = "The tiller of a boat is"
# Relative to the norm of each token's logits.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}

Decode = Callable[[Tensor, Tensor], Tensor]

started = time.monotonic()


def progress(message: str) -> None:
    print(f"[{time.monotonic() - started:4.0f} s] {message}", flush=True)


def load(name: str | None, layers: int, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model, and a tokenizer if it is a pretrained one."""
    import transformers

    if name is None:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=8192,
            hidden_size=1024,
            intermediate_size=3072,
            num_hidden_layers=layers,
            num_attention_heads=16,
            num_key_value_heads=4,
        )
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), None
    try:
        kind = transformers.AutoConfig.from_pretrained(name).model_type
        if kind != "llama":
            sys.exit(
                f"{name} is a {kind} model. Name a Llama: HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Cannot load {name}: {error}\nWithout --model, the demo downloads nothing."
        )


def generate(
    model: Any, decode: Decode, prompt: Tensor, count: int
) -> tuple[Tensor, Tensor, float]:
    """Greedy tokens, the logits of each decode step, and the median seconds that one took."""
    from controls import step

    step.position = 0
    token = model(prompt, use_cache=False).logits[:, -1:].argmax(-1)
    positions = torch.arange(prompt.shape[1] + count, device=prompt.device)
    tokens, logits, seconds = [prompt, token], [], []
    for step.position in range(prompt.shape[1], prompt.shape[1] + count):
        start = time.perf_counter()
        torch.compiler.cudagraph_mark_step_begin()
        logits.append(
            decode(token, positions[step.position].reshape(1, 1).clone()).clone()
        )
        token = logits[-1].argmax(-1)
        token.item()  # a server would now send it
        seconds.append(time.perf_counter() - start)
        tokens.append(token)
    return torch.cat(tokens, 1), torch.cat(logits, 1), statistics.median(seconds)


def worst_error(reference: Any, tokens: Tensor, logits: Tensor) -> float:
    """Against the unchanged transformers model, in eager, on the same tokens."""
    want = (
        reference(tokens[:, :-1], use_cache=False).logits[:, -logits.shape[1] :].float()
    )
    return float(((logits.float() - want).norm(dim=-1) / want.norm(dim=-1)).max())


def show_decisions(records: list[decisions.Record]) -> None:
    print()
    for record in records:
        if record["kind"] != "partitions":
            print(decisions.describe(record))
            continue
        print(decisions.describe(record).splitlines()[0])
        splits = Counter(
            (s["op"], s["reason"]) for p in record["partitions"] for s in p["splits"]
        )
        for (op, reason), count in splits.items():
            print(f"  {count} x {op}: {reason}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a pretrained Llama, by hub name or directory")
    parser.add_argument(
        "--layers", type=int, default=12, help="of the seeded model (default 12)"
    )
    parser.add_argument(
        "--tokens", type=int, default=32, help="to generate (default 32)"
    )
    options = parser.parse_args()
    if options.layers < 1 or options.tokens < 1:
        parser.error("--layers and --tokens must be at least 1")
    try:
        import controls
    except ModuleNotFoundError as error:
        sys.exit(
            f"The demo needs {error.name}. Install it with: pip install 'transformers>=5.17'"
        )

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    where = (
        torch.cuda.get_device_name()
        if on_gpu
        else "the CPU: no GPU, so CUDA graphs are off"
    )
    progress(f"torch {torch.__version__} on {where}")
    # This warning is about the rotary angles.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    # cuDNN's attention would build a plan for each new length, in every mode alike.
    torch.backends.cuda.enable_cudnn_sdp(False)
    (reference, tokenizer), (model, _) = (
        load(options.model, options.layers, dtype) for _ in "ab"
    )
    reference, model = reference.to(device).eval(), model.to(device).eval()
    prompt = torch.tensor(
        [tokenizer.encode(PROMPT) if tokenizer else range(1, 9)], device=device
    )
    controls.use_attention_op(model, prompt.shape[1] + options.tokens)
    size = f"{len(model.model.layers)} layers, {model.num_parameters() / 1e6:.0f}M parameters"
    progress(f"{options.model or 'seeded Llama'}: {size}, {dtype}")

    def decode(token: Tensor, position: Tensor) -> Tensor:
        return model(token, position_ids=position, use_cache=False).logits

    rows = {}

    def measure(name: str, fn: Decode) -> Tensor:
        progress(f"{name}: {'running' if fn is decode else 'compiling'}")
        with fresh_cache():
            start = time.monotonic()
            generate(model, fn, prompt, min(4, options.tokens))
            warm_up = time.monotonic() - start
            tokens, logits, seconds = generate(model, fn, prompt, options.tokens)
        rows[name] = seconds, warm_up, worst_error(reference, tokens, logits)
        return tokens

    measure("eager", decode)
    stock = {
        "triton.cudagraphs": on_gpu,
        "custom_should_partition_ops": ["demo::attention"],
        "coordinate_descent_tuning": True,
    }
    measure(
        "stock's best",
        torch.compile(decode, fullgraph=True, dynamic=False, options=stock),
    )
    torch.compiler.reset()
    controls.use_controls(model)
    settings = {"triton.cudagraphs": on_gpu, "triton.cudagraph_direct_replay": True}
    with decisions.collect() as records:
        compiled = torch.compile(
            decode, fullgraph=True, dynamic=False, options=settings
        )
        tokens = measure("with the controls", compiled)
    progress("done")

    show_decisions(records)
    print(f"\n{'':<18}{'ms a token':>11}{'start-up s':>12}{'logit error':>13}")
    for name, (seconds, warm_up, error) in rows.items():
        print(f"{name:<18}{seconds * 1e3:>11.2f}{warm_up:>12.1f}{error:>13.1e}")
    if tokenizer:
        print(f"\n{tokenizer.decode(tokens[0])}")
    if wrong := [name for name, row in rows.items() if not row[2] <= TOLERANCE[dtype]]:
        print(
            f"\nFAILED: the logits differ from eager's: {', '.join(wrong)}",
            file=sys.stderr,
        )
        return 1
    print(f"\nThe logits match eager transformers to within {TOLERANCE[dtype]:.0e}.")
    return 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())

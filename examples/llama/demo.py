"""Generates tokens from a seeded Llama with the three controls, and shows what they decided."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import controls
import transformers

import torch
from torch import Tensor
from torch._inductor import decisions


# Relative to the norm of each token's logits.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}

Decode = Callable[[Tensor, Tensor], Tensor]


def seeded_llama(layers: int, device: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.to(device).eval()


def generate(
    model: Any, decode: Decode, prompt: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Greedy tokens, and the logits of each decode step."""
    step = controls.step
    step.position = 0
    token = model(prompt, use_cache=False).logits[:, -1:].argmax(-1)
    positions = torch.arange(prompt.shape[1] + count, device=prompt.device)
    tokens, logits = [prompt, token], []
    for step.position in range(prompt.shape[1], prompt.shape[1] + count):
        torch.compiler.cudagraph_mark_step_begin()
        logits.append(
            decode(token, positions[step.position].reshape(1, 1).clone()).clone()
        )
        token = logits[-1].argmax(-1)
        tokens.append(token)
    return torch.cat(tokens, 1), torch.cat(logits, 1)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--layers", type=int, default=12, help="of the model (default 12)"
    )
    parser.add_argument(
        "--tokens", type=int, default=32, help="to generate (default 32)"
    )
    options = parser.parse_args()
    if options.layers < 1 or options.tokens < 1:
        parser.error("--layers and --tokens must be at least 1")

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    where = (
        torch.cuda.get_device_name()
        if on_gpu
        else "the CPU: no GPU, so CUDA graphs are off"
    )
    print(f"torch {torch.__version__} on {where}")
    # This warning is about the rotary angles.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    # cuDNN's attention would build a plan for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    reference, model = (seeded_llama(options.layers, device, dtype) for _ in range(2))
    prompt = torch.arange(1, 9, device=device)[None]
    controls.use_attention_op(model, prompt.shape[1] + options.tokens)

    def decode(token: Tensor, position: Tensor) -> Tensor:
        return model(token, position_ids=position, use_cache=False).logits

    controls.use_controls(model)
    settings = {"triton.cudagraphs": on_gpu, "triton.cudagraph_direct_replay": True}
    with decisions.collect() as records:
        compiled = torch.compile(
            decode, fullgraph=True, dynamic=False, options=settings
        )
        tokens, logits = generate(model, compiled, prompt, options.tokens)

    show_decisions(records)
    if not (error := worst_error(reference, tokens, logits)) <= TOLERANCE[dtype]:
        sys.exit(f"FAILED: the logits differ from eager's by {error:.1e}")
    print(f"\nThe logits match eager transformers to within {TOLERANCE[dtype]:.0e}.")


if __name__ == "__main__":
    with torch.no_grad():
        main()

"""200 optimizer steps on the text of Python's reference manual: ours, and eager with two seeds."""

from __future__ import annotations

import collections
import re
from pydoc_data.topics import topics

import common
import transformers
from training import MODE, ON_GPU

import torch
from torch._inductor import decisions


STEPS, WINDOW = 200, 20
BATCH, LENGTH, HIDDEN = (8, 512, 512) if ON_GPU else (2, 16, 64)
LIMIT = "450MiB" if ON_GPU else "8MiB"
DEVICE = "cuda" if ON_GPU else "cpu"


def train(text: torch.Tensor, seed: int, is_compiled: bool) -> torch.Tensor:
    """Return the mean loss of each window of steps. The seed picks the weights and the batches."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=16384 if ON_GPU else int(text.max()) + 1,
        hidden_size=HIDDEN,
        intermediate_size=4 * HIDDEN,
        num_hidden_layers=6,
        num_attention_heads=HIDDEN // 64,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE)  # type: ignore[arg-type]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(tokens, labels=tokens, use_cache=False).loss

    run, losses = (
        torch.compile(loss, mode=MODE, fullgraph=True) if is_compiled else loss,
        [],
    )
    for starts in torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1)):
        (value := run(text[starts + torch.arange(LENGTH)].to(DEVICE))).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.detach())
    return torch.stack(losses).view(-1, WINDOW).mean(1).cpu()


if __name__ == "__main__":
    words = re.findall(r"\w+|\S", "\n".join(topics[name] for name in sorted(topics)))
    number = {
        word: rank
        for rank, (word, _) in enumerate(collections.Counter(words).most_common())
    }
    text = torch.tensor([number[word] for word in words])
    eager, other = (train(text, seed, False) for seed in (0, 1))
    with (
        torch._functorch.config.patch(memory_limit=LIMIT),
        decisions.collect() as records,
    ):
        ours = train(text, 0, True)
    (plan,) = (record for record in records if record["kind"] == "memory")
    print(f"{common.hardware()}\n")
    rows = [
        [
            f"{i * WINDOW + 1} to {(i + 1) * WINDOW}",
            *(f"{x[i]:.4f}" for x in (eager, other, ours)),
        ]
        for i in range(0, len(eager), 3)
    ]
    common.table(["steps", "eager", "eager, another seed", "ours"], rows)
    print(
        f"Largest distance from eager over all windows: ours {(ours - eager).abs().max():.4f}, "
        f"the other seed {(other - eager).abs().max():.4f}. Layers that recompute: "
        f"{sum(call['budget'] is not None for call in plan['calls'])} of {len(plan['calls'])}."
    )

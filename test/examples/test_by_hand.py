"""The benchmarks' hand-written baseline computes a real step."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest

import torch
from torch.testing._internal.compile_controls import (
    run_under_interpreter,
    wherever_kernels_run,
)


SIZES = {
    "hidden_size": 64,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
DENSE = {"num_hidden_layers": 2, "intermediate_size": 32, "vocab_size": 16, **SIZES}
MIXTURE = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    **DENSE,
}


def test_under_the_interpreter():
    run_under_interpreter(__file__)


@wherever_kernels_run
@pytest.mark.parametrize(
    ("sizes", "weights"), [(DENSE, "int8"), (DENSE, "fp8"), (MIXTURE, None)]
)
def test_the_step_is_plain_torchs(monkeypatch, device, dtype, sizes, weights):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    torch.manual_seed(0)
    like = torch.empty(0, device=device, dtype=dtype)
    step = importlib.import_module("by_hand").Step(
        SimpleNamespace(**sizes), weights, 5, 16, like
    )
    assert step.error() < 4 * torch.finfo(dtype).eps

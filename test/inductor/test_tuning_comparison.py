"""How a candidate's results are judged, without a compile."""

import pytest

import torch
from torch._inductor.op_tuning.check.comparison import (
    Accuracy,
    Allowance,
    default_tolerance,
)
from torch._inductor.op_tuning.errors import Rejected


def compare(got, want, **options):
    return Accuracy(**options).compare(
        "out", got, want, Allowance(default_tolerance([want]))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_another_order_of_summation_passes_and_a_lost_term_does_not(dtype):
    terms = torch.randn(16, 256, generator=torch.manual_seed(0)).to(dtype)
    assert compare(terms[:8].sum(0) + terms[8:].sum(0), terms.sum(0)) < 0.02
    with pytest.raises(Rejected, match="out differs"):
        compare(terms[1:].sum(0), terms.sum(0))


def test_a_mask_value_does_not_hide_a_missing_scale():
    scores, hidden = torch.linspace(1, 2, 64), torch.arange(64) % 2 == 0
    with pytest.raises(Rejected):
        compare(
            scores.masked_fill(hidden, -1e9), (scores / 8).masked_fill(hidden, -1e9)
        )


def test_a_tolerance_or_a_checker_of_the_users_decides():
    want = torch.ones(64)
    assert compare(want + 0.01, want, atol=0.02, rtol=0) > 0
    with pytest.raises(Rejected):
        compare(want, want, check=lambda got, want: False)

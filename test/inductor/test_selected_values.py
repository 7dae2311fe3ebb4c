import pytest

import torch
from torch._functorch import config
from torch.utils.checkpoint import checkpoint


def scattered(x):
    rows = (torch.arange(len(x)) % 2)[:, None].expand_as(x)
    return x.new_zeros(2, x.shape[1]).scatter_reduce(
        0, rows, x, "amax", include_self=False
    )


SELECTIONS = (
    lambda x: x.amax(0),
    lambda x: x.amin(1, keepdim=True),
    torch.max,
    torch.median,
    lambda x: torch.linalg.vector_norm(x, torch.inf, 0),
    scattered,
)


def select_each(xs, y):
    return sum(select(x + y).sum() for select, x in zip(SELECTIONS, xs, strict=True))


def select_one(xs, y):
    return (xs[0] + y).exp().amax(0).sum()


@pytest.mark.parametrize(
    ("fn", "budget"),
    [
        (select_each, 1),
        (select_one, 0.5),
        (lambda *args: checkpoint(select_one, *args, use_reentrant=False), 1),
    ],
    ids=["each op", "under a budget", "in a checkpoint"],
)
def test_backward_finds_the_selected_element_of_a_rounded_sum(fn, budget):
    torch.manual_seed(0)
    # The values are far apart, so that rounding changes them but not their order.
    xs = [(torch.randperm(48) / 16 + 1).view(6, 8) for _ in SELECTIONS]
    xs = [x.bfloat16().requires_grad_() for x in xs]
    y = (torch.rand(6, 8) / 50).bfloat16()
    with config.patch(activation_memory_budget=budget):
        got, want = (
            torch.autograd.grad(run(xs, y), xs, allow_unused=True)
            for run in (torch.compile(fn, fullgraph=True), fn)
        )
    torch.testing.assert_close(got, want, rtol=3e-2, atol=0)

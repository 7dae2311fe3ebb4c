"""Low-rank updates, such as LoRA's, add to their products in place."""

import pytest

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch.testing._internal.compile_controls import (  # noqa: F401
    assert_matches_eager,
    isolated,
    on_each_device,
)


MODE = "regional-autotune-no-cudagraphs"
WIDTH, RANK = 32, 4  # which need no padding for a GPU, where timing decides on it


def weights(device="cpu", count=1):
    shapes = [(WIDTH, WIDTH), (RANK, WIDTH), (WIDTH, RANK)] * count
    return [(torch.randn(x, device=device) / 6).requires_grad_() for x in shapes]


def tokens(device="cpu"):
    return torch.randn(4, 8, WIDTH, device=device, requires_grad=True)


def adapted(x, w, a, b, scale=0.3):
    return F.linear(x, w.detach()) + F.linear(F.linear(x, a), b) * scale


def block(x, *own):
    y = F.rms_norm(x, [WIDTH])
    x = x + adapted(F.silu(adapted(y, *own[:3])) * adapted(y, *own[3:6]), *own[6:9])
    return x + adapted(F.rms_norm(x, [WIDTH]), *own[9:])


def sums_in_place(fn, *args, **options):
    """Compare with eager, and count the compiled step's calls of ``addmm_``."""
    compiled = torch.compile(fn, fullgraph=True, **options or {"mode": MODE})
    assert_matches_eager(fn, *args, compiled=compiled)
    with torch.autograd.profiler.profile() as profile:
        assert_matches_eager(fn, *args, compiled=compiled)
    return sum(event.name == "aten::addmm_" for event in profile.function_events)


@on_each_device
@pytest.mark.parametrize("limit", [None, "1GiB"])
def test_updates_in_regions_of_any_length(device, limit):
    region = torch.compiler.nested_compile_region(block)

    def model(x, *own):
        return region(region(x, *own[:12]), *own[12:])

    own, x = weights(device, 8), tokens(device)
    if not limit:
        torch._dynamo.mark_dynamic(x, 1)
    with functorch_config.patch(memory_limit=limit):
        # Forward has four sums. In backward, two updates of one input make three.
        assert sums_in_place(model, x, *own) == 2 * (4 + 5)
    assert counters["inductor"]["low_rank_scales_moved"] >= 8


def test_products_that_cannot_be_added_in_place():
    def fn(x, state, w, a, b):
        thin = [F.linear(F.linear(x.detach() + n, a), b) for n in range(4)]
        wide = [F.linear(x.detach() - n, w) for n in range(3)]
        before = F.linear(state, w.detach())
        state.add_(1)
        return (
            *(thin[0] + wide[0], thin[0].cos()),
            torch.add(thin[1], wide[1], alpha=2),
            thin[2] + wide[2].view(4, 8, WIDTH)[:1],
            thin[3] + before,
        )

    assert sums_in_place(fn, tokens(), tokens().detach(), *weights()) == 0


def test_a_scale_of_zero_keeps_a_nan():
    w, a, b = weights()
    b.detach()[0, 0] = torch.nan
    assert (
        torch.compile(adapted, mode=MODE)(tokens(), w, a, b, 0.0)[..., 0].isnan().all()
    )


def test_other_modes_leave_the_sums_alone():
    assert sums_in_place(adapted, tokens(), *weights(), mode="regional") == 0

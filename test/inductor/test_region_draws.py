import pytest

import torch
from torch._inductor import config
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


def noise(x):
    return torch.poisson(x.abs())


def scaled(x):
    return x * torch.randn(x.shape)


@pytest.mark.parametrize(
    ("first", "second"),
    [(region(noise), scaled), (noise, region(scaled)), (region(noise), region(scaled))],
    ids=["region-then-op", "op-then-region", "two-regions"],
)
@config.patch(fallback_random=True, reorder_for_locality=False)
def test_a_fusion_moves_no_draw_across_a_region(first, second):
    def fn(x, y):
        a = x.sin()  # fuses with the sum below, which needs the later draws
        return first(first(a)), second(second(y)) + x

    assert_matches_eager(fn, torch.randn(8, 8), torch.randn(8, 8))

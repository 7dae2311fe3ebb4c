import torch
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


def test_an_outputs_offset_is_applied_once():
    tail = region(lambda x: (x @ x)[3:, 1:])
    assert_matches_eager(lambda x: tail(x).sin() + tail(x * 2).cos(), torch.randn(8, 8))


def test_a_region_that_takes_no_tensor():
    ramp = region(lambda n: torch.arange(n) * 2.0)
    assert_matches_eager(
        lambda x: x * ramp(len(x)).add_(1) + ramp(len(x)), torch.randn(4)
    )

import pytest
import torch
from torch import Tensor
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:]], ids=["whole", "view"])
def test_an_op_writes_to_the_copy_of_a_slice_at_the_right_offset(part):
    def increment(x: Tensor) -> None:
        x.add_(1)

    op = define_op(increment, mutates=["x"], fake=lambda x: None)

    def fn(a, b):
        joined = torch.cat([a, b * 2])
        copy = joined[3:7].clone()
        op(part(copy))
        return copy * 2, joined

    assert_matches_eager(fn, torch.randn(4, 4), torch.randn(4, 4))

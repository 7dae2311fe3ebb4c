import pytest
import torch
from torch import Tensor
from torch._inductor import config
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
)


@pytest.mark.parametrize("read", [lambda x: x * 2, lambda x: x[2].sin()], ids=["whole", "view"])
@config.patch(reorder_for_locality=False)  # as in training; it happens to hide the fault
def test_a_fusable_read_sees_the_values_from_before_an_op_writes(read):
    def add_both(a: Tensor, b: Tensor, x: Tensor) -> None:
        a.add_(x)
        b.add_(x)

    op = define_op(add_both, mutates=["a", "b"], fake=lambda a, b, x: None)

    def fn(x):
        a, b = x @ x, x.t() @ x
        before = read(a), read(b)
        op(a, b, x)
        return before[0] + a, before[1] + b

    assert_matches_eager(fn, torch.randn(4, 4))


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

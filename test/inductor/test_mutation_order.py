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


def test_a_second_write_is_not_fused_with_a_read_of_other_elements():
    def fn(x, index, values):
        x[index] = values
        x.copy_(x.flip(0))

    assert_matches_eager(fn, torch.randn(64), torch.tensor([3]), torch.randn(1))

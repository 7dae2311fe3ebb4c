import pytest

import torch
from torch import Tensor
from torch._inductor import config


@torch.library.custom_op("test::add_to_both", mutates_args=["a", "b"])
def add_to_both(a: Tensor, b: Tensor, x: Tensor) -> None:
    a.add_(x)
    b.add_(x)


@pytest.mark.parametrize(
    "read", [lambda x: x * 2, lambda x: x[2].sin()], ids=["whole", "view"]
)
# Reordering is off as in training, since it happens to hide the fault.
@config.patch(reorder_for_locality=False)
def test_a_fusable_read_sees_the_values_from_before_an_op_writes(read):
    def fn(x):
        a, b = x @ x, x.t() @ x
        before = read(a), read(b)
        add_to_both(a, b, x)
        return before[0] + a, before[1] + b

    x = torch.randn(4, 4)
    torch.testing.assert_close(torch.compile(fn, fullgraph=True)(x), fn(x))

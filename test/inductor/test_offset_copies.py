import pytest

import torch


@torch.library.custom_op("test::increment_copy", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:]], ids=["whole", "view"])
def test_an_op_writes_to_the_copy_of_a_slice_at_the_right_offset(part):
    def fn(a, b):
        joined = torch.cat([a, b * 2])
        copy = joined[3:7].clone()
        increment(part(copy))
        return copy * 2, joined

    a, b = torch.randn(4, 4), torch.randn(4, 4)
    torch.testing.assert_close(torch.compile(fn, fullgraph=True)(a, b), fn(a, b))

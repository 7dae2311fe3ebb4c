import pytest

import torch
from torch._inductor import config
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@torch._dynamo.config.patch(strict_compile_regions=True)
@on_each_device
@config.patch(cpp_wrapper=True)
def test_cpp_wrapper(grad, device):
    inner = region(lambda x, ids: x[ids].sin())
    block = region(lambda x, w, ids: x + inner(inner(x @ w, ids), ids))

    def fn(x, w, ids):
        return block(block(x, w, ids), w, ids)

    x, w = (torch.randn(8, 8, device=device, requires_grad=grad) for _ in "xw")
    assert_matches_eager(fn, x, w, torch.randperm(8, device=device))


def test_an_op_that_is_called_through_python_in_two_regions():
    @torch.library.custom_op("region_cpp::first_sine", mutates_args=())
    def first_sine(parts: list[torch.Tensor], kind: str) -> torch.Tensor:
        return parts[0].sin()

    first_sine.register_fake(lambda parts, kind: torch.empty_like(parts[0]))
    block = region(lambda x: first_sine([x], "exact"))

    def fn(x):
        return first_sine([block(block(x))], "exact")

    with config.patch(cpp_wrapper=True):
        torch.testing.assert_close(torch.compile(fn)(x := torch.randn(8)), fn(x))

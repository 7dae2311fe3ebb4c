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

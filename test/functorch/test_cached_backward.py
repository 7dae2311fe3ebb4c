from contextlib import nullcontext

import pytest

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache


def halved(x):
    return x[..., :4].sin()  # whose backward makes zeros of a dynamic size


@pytest.mark.parametrize("is_region", [False, True])
def test_a_backward_that_makes_a_tensor_of_dynamic_size_is_loaded(is_region):
    block = torch.compiler.nested_compile_region(halved) if is_region else halved

    def fn(x):
        return (block(x * 2) + block(x * 3)).sum()

    def loss_after_a_restart():
        torch.compiler.reset()
        torch._dynamo.mark_dynamic(x, 1)
        return torch.compile(fn, fullgraph=True)(x)

    x = torch.randn(2, 5, 8, requires_grad=True)
    expected = torch.autograd.grad(fn(x), x)
    counters.clear()
    with fresh_cache(), torch._functorch.config.patch(enable_autograd_cache=True):
        torch.autograd.grad(loss_after_a_restart(), x)
        loss = loss_after_a_restart()
        # A region's graph is part of what is loaded. Only compiled autograd needs the rest.
        with nullcontext() if is_region else compiled_autograd._enable(lambda x: x):
            torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    torch.compiler.reset()

import pytest
import torch
from torch._inductor import decisions
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
)
from torch.testing._internal.two_tensor import TwoTensor


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@torch._dynamo.config.patch(strict_compile_regions=True)
def test_tensor_subclasses(grad):
    block = region(lambda x, w: (x @ w).tanh())
    fn = lambda x, w: block(block(x, w), w)
    results = []
    for run in (fn, torch.compile(fn, fullgraph=True)):
        torch.manual_seed(0)
        x, w = (TwoTensor(torch.randn(8, 8), torch.randn(8, 8)).requires_grad_(grad) for _ in "xw")
        with decisions.collect() as records:
            y = run(x, w)
        grads = torch.autograd.grad(y, (x, w), y.detach()) if grad else ()
        results.append([(t.a, t.b) for t in (y, *grads)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert (records[0]["calls"], records[0]["bodies"]) == (2, 1)

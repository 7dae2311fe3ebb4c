import pytest

import torch
import torch.nn.functional as F
from torch._functorch import config


@pytest.mark.parametrize("budget", [0.0, 0.1, 0.5])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_backward_sees_the_dropout_mask_of_forward(budget, backend):
    def fn(x, w):
        return F.dropout(F.dropout(x @ w, 0.5) @ w, 0.5) @ w

    # With these, the result is the product of the masks, and so is the gradient of x.
    x, w = torch.ones(64, 32, requires_grad=True), torch.eye(32, requires_grad=True)
    torch.compiler.reset()
    with config.patch(activation_memory_budget=budget):
        y = torch.compile(fn, backend=backend, fullgraph=True)(x, w)
        y.sum().backward()
    assert y.std() > 0.1
    torch.testing.assert_close(x.grad, y)

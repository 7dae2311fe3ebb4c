"""With regions too, a budget never has backward draw other random numbers than forward did."""

import pytest

import torch
import torch.nn.functional as F
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)


NOISE = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "rand": lambda x: x * torch.rand_like(x),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.5)),
}


def check_noise(noise, where, budget, backend, device):
    def block(x, w):
        return noise(x @ w) @ w

    if where != "no region":
        own = budget if where == "own budget" else None
        options = NestedCompileRegionOptions(activation_memory_budget=own)
        block = nested_compile_region(block, backend_options=options)
    # With these, the result is the product of the noise, and so is the gradient of x.
    x = torch.ones(64, 32, device=device, requires_grad=True)
    w = torch.eye(32, device=device, requires_grad=True)
    with torch._functorch.config.patch(
        activation_memory_budget=1.0 if where == "own budget" else budget
    ):
        y = torch.compile(lambda x, w: block(block(x, w), w), backend=backend)(x, w)
        y.sum().backward()
    assert y.std() > 0.1
    torch.testing.assert_close(x.grad, y)


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize("where", ["no region", "own budget", "global budget"])
@pytest.mark.parametrize("budget", [0.0, 0.1, 0.5])
def test_backward_sees_the_noise_of_forward(noise, where, budget):
    check_noise(NOISE[noise], where, budget, "aot_eager", "cpu")


@on_each_device
@pytest.mark.parametrize("where", ["no region", "own budget"])
def test_inductors_seeds_are_saved(where, device):
    check_noise(NOISE["rand"], where, 0.0, "inductor", device)

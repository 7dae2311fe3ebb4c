import torch
from torch._functorch import config


def test_a_budget_applies_to_a_graph_with_an_assertion():
    def fn(x, w):
        torch._assert_async((x == x).all(), "NaN")
        return ((x @ w).sin() @ w).sin() @ w

    def gradients(run):
        return torch.autograd.grad(run(x, w).sum(), (x, w))

    x, w = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    with config.patch(activation_memory_budget=0.5):
        got = gradients(torch.compile(fn, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(got, gradients(fn))

"""Regions work with the caches and the other features of PyTorch."""

import pytest

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    graph_caches,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


training = pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])


def rand(*shape, grad=True, device="cpu"):
    return torch.randn(*shape or (8, 8), device=device, requires_grad=grad)


# ---- ordinary code


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    @region
    def step(self, layer, x):
        return x + layer(x).tanh()

    @region
    def finish(self, x):
        return x.sin()

    def forward(self, x):
        for layer in self.layers:
            x = self.step(layer, x)
        return self.finish(self.finish(x))


def test_nested_regions_start_warm():
    inner = region(lambda x: x.tanh() * 5)
    outer = region(lambda x: inner(inner(x + 1)).sin())
    with graph_caches():
        for _ in range(2):
            torch.compiler.reset()
            assert_matches_eager(lambda x: outer(outer(x)), rand())
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_compiled_autograd_takes_a_cached_region_of_dynamic_size():
    block = region(lambda x: x[..., :4].sin())

    def fn(x):
        return (block(x * 2) + block(x * 3)).sum()

    x = rand(2, 5, 8)
    torch._dynamo.mark_dynamic(x, 1)
    with graph_caches():
        torch.compile(fn, fullgraph=True)(x).backward()
        torch.compiler.reset()
        loss = torch.compile(fn, fullgraph=True)(x)
        with torch._dynamo.compiled_autograd._enable(lambda gm: gm):
            gradient = torch.autograd.grad(loss, x)
    torch.testing.assert_close(gradient, torch.autograd.grad(fn(x), x))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_a_warm_start_from_the_disk_cache():
    model = Layers()
    with graph_caches():
        for _ in range(2):
            torch.compiler.reset()
            assert_matches_eager(lambda x: model(x), rand())
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_the_eager_backend_trains():
    block = region(lambda x: x.sin())
    assert_matches_eager(lambda x: block(block(x)), rand(), backend="eager")


# ---- other features of PyTorch, around a region and inside it


@pytest.mark.parametrize(
    "write",
    [
        lambda a, b: torch._foreach_mul_([a, b], 2.0),
        lambda a, b: torch.aminmax(torch.stack([a * 2, b]), dim=0, out=(a, b)),
    ],
    ids=["foreach", "out"],
)
def test_a_write_that_returns_a_list_of_its_arguments(write):
    block = region(write)

    def fn(x, y):
        block(x, y)
        block(y, x)
        return x + y

    assert_matches_eager(fn, rand(grad=False), rand(grad=False))


@torch._inductor.config.patch(force_layout_optimization=True)
def test_convolutions_whose_saved_values_become_channels_last():
    block = region(lambda x, w: F.conv2d(x, w, padding=1).tanh())

    def fn(x, w):
        return block(block(block(x, w), w), w) + F.conv2d(x, w, padding=1)

    x, w = (torch.randn(n, 4, 3, 3) / 4 for n in (2, 4))
    assert_matches_eager(fn, x.requires_grad_(), w.requires_grad_())


def test_a_custom_autograd_function_inside():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    block = region(lambda x, factor: Scale.apply(x, factor) * 2)
    assert_matches_eager(lambda x: block(block(block(x, 2), 2), 3), rand())


@training
def test_a_region_called_inside_and_outside_cond(grad):
    block = region(lambda x: x.sin() * 2)
    branches = lambda x: block(block(x)), lambda x: block(x).cos()
    assert_matches_eager(
        lambda x: torch.cond(x.sum() > 0, *branches, (block(x),)), rand(grad=grad)
    )


def test_a_torch_function_mode_sees_the_ops_inside():
    class Swap(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))

    block, mode = region(lambda x: torch.sin(x) + torch.empty(0).is_meta), Swap()

    def fn(x):
        x = block(block(x))
        with mode:
            x = block(block(x))
        return block(x)

    x = rand()
    assert_matches_eager(fn, x, backend="aot_eager")
    with torch.device("meta"):
        assert_matches_eager(fn, x, backend="aot_eager")


def test_a_conjugated_gradient():
    block = region(lambda z: z * z)
    z = torch.randn(4, dtype=torch.cfloat, requires_grad=True)

    def fn(z):
        return (block(block(z).conj() * z).conj() * 2).real

    assert_matches_eager(fn, z, backend="aot_eager")


def test_bound_methods_and_builtins_can_be_regions():
    linear, sine = region(nn.Linear(8, 8).forward), region(torch.sin)
    assert_matches_eager(
        lambda x: sine(linear(sine(linear(x)))), rand(), backend="aot_eager"
    )

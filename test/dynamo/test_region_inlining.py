"""A region that cannot be kept is inlined, with right results and one warning."""

import warnings

import pytest

import torch
from torch._dynamo.regions.inlining import RegionInlinedWarning
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    inlining_allowed,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


def rand(*shape, grad=True, device="cpu"):
    return torch.randn(*shape or (8, 8), device=device, requires_grad=grad)


def breaks(x, y):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def raises(x, y):
    raise ValueError("not today")


def writes_overlapping(x, y):
    return x.add_(1) * y


def reshapes_input(x, y):
    return x.t_().sin()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (breaks, "tracing it as one graph failed"),
        (raises, "it raises ValueError."),
        (writes_overlapping, "overlaps another of its inputs"),
        (reshapes_input, "changes the shape or the storage of an input"),
    ],
)
def test_inlining_gives_right_results_and_one_warning_or_an_error(body, cause):
    block = region(body)

    def call(x):
        x = x * 2
        return block(x, x.view(8, 8))

    def guarded(x):
        try:
            return call(x)
        except ValueError:
            return x + 1

    step = guarded if body is raises else call

    def fn(x):
        return step(step(x))

    with pytest.raises(
        Exception, match=f"{body.__name__} cannot be kept, because .*{cause}"
    ):
        torch.compile(fn)(rand(grad=False))
    torch.compiler.reset()
    with (
        inlining_allowed(),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        assert_matches_eager(fn, rand(grad=False), fullgraph=body is not breaks)
    (message,) = [str(w.message) for w in caught if w.category is RegionInlinedWarning]
    assert cause in message and "options were not applied" in message


def hooks_its_input(x):
    x.register_hook(lambda grad: grad * 2)
    return x.sin()


def enables_grad(x):
    with torch.enable_grad():
        return x.sin()


def disables_grad(x):
    y = x.sin()
    torch.set_grad_enabled(False)
    return y


def prints(x):
    torch.ops.aten._print("")
    return x.sin()


@torch.compiler.allow_in_graph
def writes_and_views(x):
    return x.add_(1).t()


def twice(block, x):
    with torch.enable_grad():
        y = block(x * 2)
        z = y * x
    with torch.enable_grad():
        return block(y * 2) + z


def without_grad(block, x):
    with torch.no_grad():
        y = block(block(x))
    return y * x


def uses_its_operand_again(block, x):
    y, z = x * 2, x * 3
    return block(y) * block(z) + y * x + z


@pytest.mark.parametrize(
    ("body", "call", "cause"),
    [
        (hooks_its_input, twice, "puts a hook on a tensor"),
        (enables_grad, without_grad, "starts to record gradients"),
        (disables_grad, twice, "leaves the grad mode"),
        (lambda x: x.detach_() + 1, uses_its_operand_again, "calls detach_"),
        (
            lambda x: x.detach().add_(x.cos().detach() * (x + 1)),
            twice,
            "alias made by detach",
        ),
        (prints, twice, "has an ordered effect"),
        (
            lambda x: (writes_and_views(x), x * 2),
            lambda f, x: sum(f(x * 2)),
            "writes_and_views",
        ),
        (
            lambda x: x.sin(),
            lambda f, x: torch.vmap(f)(x),
            "under a torch.func transform",
        ),
        (
            lambda x: x.sin().sum(),
            lambda f, x: torch.func.grad(f)(x),
            "torch.func transform",
        ),
        (
            lambda x: x * 2,
            lambda f, x: f(torch.complex(x, x).conj().imag),
            "conjugated or negated",
        ),
    ],
)
def test_what_cannot_cross_a_border_is_inlined(body, call, cause):
    block = region(body)
    with (
        inlining_allowed(),
        pytest.warns(RegionInlinedWarning, match=cause),
    ):
        assert_matches_eager(lambda x: call(block, x), rand(), backend="aot_eager")

"""A region never changes what a program computes."""

import pytest

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.regions.inlining import RegionInlinedWarning
from torch.compiler import nested_compile_region as region
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    inlining_allowed,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)
from torch.utils.checkpoint import checkpoint


training = pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])


def rand(*shape, grad=True, device="cpu"):
    return torch.randn(*shape or (8, 8), device=device, requires_grad=grad)


# ---- what a reused trace depends on


def holder(**attributes):
    module = nn.Module()
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize(
    "nest", [region, lambda f: lambda *a: checkpoint(f, *a, use_reentrant=False)]
)
def test_a_setting_that_only_a_nested_body_reads(nest):
    activate = nest(lambda m, x: x.relu() if m.kind == "relu" else x.tanh())
    block = region(lambda m, x: activate(m, x - 0.5) * 2)
    first, second = holder(kind="relu"), holder(kind="tanh")
    assert_matches_eager(lambda x: block(second, block(first, x)), rand())


def test_closures_of_one_function():
    def make(weight, shift):
        return region(lambda x: x * weight + shift)

    first, second = make(rand(grad=False), 1), make(rand(grad=False), 2)
    assert_matches_eager(lambda x: second(first(second(first(x)))), rand())


def test_graphs_that_differ_only_in_a_keyword_a_length_or_a_type():
    clamp = region(lambda x, bound: x.clamp(**{bound: 0}))
    join = region(lambda x, n: torch.cat([x] * n))
    scale = region(lambda x, factor: x.long() * factor)

    def fn(x):
        return (
            clamp(x, "min"),
            clamp(x, "max"),
            join(x, 2),
            join(x, 3),
            scale(x, 2),
            scale(x, 2.0),
        )

    assert_matches_eager(fn, rand(grad=False))


def test_state_that_the_caller_changes_between_calls():
    settings, block = holder(gain=1), region(lambda x: x.sin() * settings.gain)

    def fn(x):
        for gain in (1, 2, 3):
            settings.gain = gain
            x = block(x)
        return x

    assert_matches_eager(fn, rand())


@training
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_each_call(dtype, grad):
    @region
    def block(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return x @ x, exact

    def fn(x):
        with torch.autocast("cpu", dtype):
            low = block(x)
        return low, block(x)

    assert_matches_eager(fn, rand(grad=grad) / 4, tol=5e-2)


def test_the_grad_mode_and_attention_backend_follow_each_call():
    block = region(lambda x: F.scaled_dot_product_attention(x, x, x))

    def fn(x):
        with torch.no_grad():
            frozen = block(x)
        with sdpa_kernel(SDPBackend.MATH):
            plain = block(x)
        return block(x) * frozen + plain

    assert_matches_eager(fn, rand(1, 2, 4, 8))


# ---- random state


@on_each_device
@pytest.mark.parametrize("wrapper", ["none", "checkpoint", "region", "budget"])
def test_backward_uses_the_mask_that_forward_drew(wrapper, device):
    drop = region(lambda x: F.dropout(x, 0.5))

    def twice(x):
        return drop(x) * drop(x)

    call = {
        "checkpoint": lambda x: checkpoint(twice, x, use_reentrant=False),
        "region": region(twice),
    }
    fn = torch.compile(
        lambda x: [call.get(wrapper, twice)(x) for _ in "ab"], fullgraph=True
    )
    x = torch.ones(512, device=device, requires_grad=True)
    budget = 0.01 if wrapper == "budget" else 1.0
    with torch._functorch.config.patch(activation_memory_budget=budget):
        a, b = fn(x)
        (a + 3 * b).sum().backward()
    assert not torch.equal(a, b) and 64 < int(a.count_nonzero()) < 192
    torch.testing.assert_close(x.grad, 2 * a + 6 * b)


def test_a_call_without_a_gradient_among_equal_calls():
    drop = region(lambda x: F.dropout(x, 0.5))
    x = torch.ones(256, requires_grad=True)
    fn = torch.compile(
        lambda x: (drop(x).detach(), drop(x), drop(x).detach()), fullgraph=True
    )
    _, y, _ = fn(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)


# ---- ordinary code


CHANGES = {
    "add_": lambda value, w: value.add_(w.sum()),
    "detach_": lambda value, w: value.detach_(),
    "t_": lambda value, w: value.t_(),
    "as_strided_": lambda value, w: value.as_strided_((2, 2), (1, 2)),
}


@pytest.mark.parametrize("changed", ["operand", "result"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_caller_changes_in_place_what_a_call_was_traced_with(change, changed):
    block = region(lambda x: (x + 1).cumsum(-1).flatten().view(x.shape) + x.mean(0))

    def fn(x, w):
        operand = x * 2 if change == "detach_" else x.detach() * 2
        result = block(operand)
        CHANGES[change](operand if changed == "operand" else result, w)
        return result * 2, block(x * 3) * 2, x * w

    compiled = torch.compile(fn, fullgraph=True, backend="aot_eager")
    assert_matches_eager(fn, rand(2, 3), rand(2, 3), compiled=compiled)


def test_an_operand_that_needs_a_gradient_once_the_region_has_updated_it():
    block = region(lambda x, w: (x + 1, x.add_(w))[0])

    def fn(x, w):
        total = x.detach() * 2
        return block(total, w) * block(total, w) + x

    assert_matches_eager(fn, rand(), rand())


def test_a_write_keeps_its_gradient_though_the_caller_detaches_the_operand_later():
    block = region(lambda x, w: x.add_(w.sin()) + 1)

    def fn(x, w):
        total = x * 2
        result = block(total, w) + total
        return result * total.detach_()

    assert_matches_eager(fn, rand(), rand())


@training
def test_an_inner_region_returns_a_value_that_the_outermost_caller_uses_again(grad):
    swap = region(lambda x, y: (y, x))
    outer = region(lambda x, y: torch.add(*swap(x, y)).sin())
    assert_matches_eager(
        lambda x, y: outer(x, y) * x - y, rand(grad=grad), rand(grad=grad)
    )


@training
@pytest.mark.parametrize(
    "twice", ["as two arguments", "as an attribute", "in the closure"]
)
def test_one_tensor_in_two_parts_is_not_assumed_of_later_calls(twice, grad):
    layer = torch.nn.Linear(8, 8).requires_grad_(grad)
    block = region(lambda layer, x, y: (x - 2 * y).sin() + layer.weight)
    if twice == "in the closure":
        closed = region(lambda x, y: (x - 2 * y).sin() + layer.weight)

        def block(layer, x, y):
            return closed(x, y)

    def fn(x, y):
        first = block(layer, x, x if twice == "as two arguments" else layer.weight)
        second = block(layer, block(layer, first, y), first)
        return block(layer, second, second)

    assert_matches_eager(fn, rand(8, 8, grad=grad), rand(8, 8, grad=grad))


@training
def test_a_region_called_from_another_region_and_then_directly(grad):
    inner = region(lambda x: x.tanh())
    outer = region(lambda x: inner(inner(x)) * 2)
    assert_matches_eager(lambda x: inner(outer(inner(outer(x)))), rand(grad=grad))


def test_a_region_that_writes_called_from_another_region_and_then_directly():
    inner = region(lambda x: x.add_(1).tanh())
    outer = region(lambda x: inner(x) + inner(x))
    assert_matches_eager(lambda x: outer(x) + inner(x) + outer(x), rand(grad=False))


@training
def test_unused_results_of_an_inner_region_whose_caller_is_called_twice(grad):
    inner = region(lambda x: (x.sin(), x.cos(), x.tanh()))
    outer = region(lambda x: torch.sub(*inner(x)[1:]))
    assert_matches_eager(lambda x: outer(outer(x)), rand(grad=grad))


def test_sizes_that_were_equal_when_traced_may_differ_later():
    block = region(lambda x: x.cumsum(0) / x.shape[0])

    def fn(x, y):
        return (block(x), block(y))

    compiled = torch.compile(fn, fullgraph=True)
    for rows in ((2, 2), (3, 3), (4, 4), (4, 6), (7, 5)):
        assert_matches_eager(
            fn, *(rand(n, 8, grad=False) for n in rows), compiled=compiled
        )


@training
@torch._dynamo.config.patch(
    capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
)
@pytest.mark.parametrize(
    "use", ["inside", "as a result", "in another region", "as a number"]
)
def test_a_size_from_data_differs_between_calls(use, grad):
    total, positive = (
        region(lambda x: x[x > 0].sin().sum()),
        region(lambda x: x[x > 0].sin()),
    )
    count = region(lambda x: (x.sin(), (x > 0).sum().item()))

    def with_ones(y, n):
        return y, torch.ones(n)

    once = {
        "inside": total,
        "as a result": lambda x: positive(x) * 2,
        "in another region": lambda x: total(positive(x)),
        "as a number": lambda x: with_ones(*count(x)),
    }[use]

    def fn(x):
        return (once(x), once(x - 1))

    compiled = torch.compile(fn, fullgraph=True)
    for _ in range(2):
        assert_matches_eager(fn, rand(grad=grad), compiled=compiled)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_from_data_that_no_result_shows_is_inlined():
    doubled = region(lambda x: x[x > 0].repeat(2))
    with (
        inlining_allowed(),
        pytest.warns(RegionInlinedWarning, match="computes from data"),
    ):
        assert_matches_eager(lambda x: doubled(x) + 1, rand(), backend="aot_eager")


def test_a_returned_size_shapes_a_tensor_of_the_caller():
    block = region(lambda x: (x.tanh(), x.size(0) + 3))

    def fn(x):
        y, rows = block(block(x)[0])
        return y, torch.full((rows, 2), 1.5)

    assert_matches_eager(fn, rand(4, 8, grad=False), dynamic=True)


@training
def test_nested_regions_with_keywords_containers_and_none(grad):
    @region
    def inner(pair, *, bias=None, func=torch.sin):
        y = func(pair["a"] @ pair["b"][0])
        return {
            "y": y if bias is None else y + bias,
            "nothing": None,
            "ids": y.argmax(-1),
        }

    @region
    def outer(x, w):
        first = inner({"a": x, "b": [w]}, func=torch.cos)
        return inner({"a": first["y"], "b": [w]}, bias=w[first["ids"]])["y"], first[
            "nothing"
        ]

    def fn(x, w):
        return outer(outer(x, w)[0], w)[0]

    assert_matches_eager(fn, rand(grad=grad), rand(grad=grad))


def scale_a_row(x):
    y = x.sin()
    y[0].mul_(2)
    return y.cos()


def update_after_a_read(x):
    y = (x @ x).tanh() / 2
    before = y.t() * 2
    return y.add_(1) * before


@pytest.mark.parametrize(
    "body", [scale_a_row, update_after_a_read, lambda x: (x @ x).relu_().sin()]
)
@pytest.mark.parametrize("also_direct", [False, True])
def test_an_inner_region_trains_with_in_place_ops_on_its_own_values(body, also_direct):
    inner = region(body)
    outer = region(lambda x: inner(inner(x)) / 2)
    assert_matches_eager(
        lambda x: outer(outer(inner(x) if also_direct else x)), rand(4, 4)
    )


def test_an_outer_region_updates_a_view_that_an_inner_one_returned():
    inner = region(lambda x: (x @ x).t())
    outer = region(lambda x: inner(x).mul_(0.5).tanh())
    assert_matches_eager(lambda x: outer(outer(x)), rand(4, 4))


def test_an_outer_region_updates_what_it_passed_to_an_inner_one():
    inner = region(lambda x, w: x + w.sin())

    @region
    def outer(x):
        y = x * 2
        z = inner(y, x)
        return inner(y.add_(1), z).tanh()

    assert_matches_eager(lambda x: outer(outer(x)), rand(4, 4))


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


@pytest.mark.parametrize(
    "use",
    [torch.Tensor.detach, torch.ones_like, lambda y: y > 0],
    ids=["detach", "like", "mask"],
)
def test_an_operand_that_gets_no_gradient(use):
    block = region(lambda x, y: x.sin() * use(y))
    assert_matches_eager(lambda x: block(block(x, attend(x)), attend(x * 2)), rand())


@training
def test_a_region_called_once_holds_two_that_share_an_inner_one(grad):
    inner = region(lambda x: x.sin() * x.shape[0])
    left, right = region(lambda x: inner(x) + 1), region(lambda x: inner(x) * 2)
    outer = region(lambda x: right(left(x)))
    assert_matches_eager(lambda x: outer(x).cos(), rand(grad=grad))


def test_a_constant_made_inside_trains():
    block = region(
        lambda x: x * torch.tensor([[float(i + j) for i in range(8)] for j in range(8)])
    )
    assert_matches_eager(lambda x: block(block(x).sin()), rand() / 8)


def twice(block, x):
    with torch.enable_grad():
        y = block(x * 2)
        z = y * x
    with torch.enable_grad():
        return block(y * 2) + z

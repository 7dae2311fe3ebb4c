"""Views and writes at a region's boundary behave as they do in eager."""

import pytest

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)


training = pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])


def rand(*shape, grad=True, device="cpu"):
    return torch.randn(*shape or (8, 8), device=device, requires_grad=grad)


# ---- who owns a buffer


@on_each_device
def test_a_saved_view_keeps_the_callers_buffer_alive(device):
    loss = region(lambda x, w: (x @ w).tanh().sum())

    def fn(x, w):
        return loss(x[0] * 2, w) + loss(x[1] * 2, w)

    assert_matches_eager(fn, rand(2, 4, 8, device=device), rand(device=device))


@on_each_device
def test_backward_overwrites_neither_inputs_nor_outputs(device):
    block = region(lambda x, w: (x * w).tanh())

    def fn(x, m):
        w = m @ m
        return block(block(block(x, w), w), w).view(-1)

    assert_matches_eager(fn, rand(device=device), rand(device=device))


@on_each_device
def test_saved_slices_of_one_buffer_keep_their_offsets(device):
    @region
    def attend(x, w):
        q, k, v = (x @ w).split(8, -1)
        return F.scaled_dot_product_attention(
            *(t.view(1, 1, 4, 8) for t in (q, k, v))
        ).view(4, 8)

    def fn(x, w):
        return attend(attend(x, w), w)

    assert_matches_eager(fn, rand(4, 8, device=device), rand(8, 24, device=device) / 4)


def test_an_output_with_an_offset_trains():
    tail = region(lambda x: (x @ x)[3:, 1:])
    assert_matches_eager(lambda x: tail(x).sin() + tail(x * 2).cos(), rand())


@training
def test_outputs_that_are_inputs_or_views_still_alias(grad):
    @region
    def block(x):
        y = x * 3 + 1
        return x, x.t()[1:], y, y.view(-1), y

    def fn(x):
        x = x * 1.5
        same, part, y, flat, again = block(block(x)[0])
        part.mul_(2)
        flat.add_(1)
        return x, same, y, again

    assert_matches_eager(fn, rand(grad=grad))


def test_a_view_that_escapes_through_a_side_effect():
    def fn(x):
        kept = []
        return keep_row(keep_row(x, kept), kept), kept

    @region
    def keep_row(x, kept):
        y = x.sin()
        kept.append(y[0])
        return y

    assert_matches_eager(fn, rand())


# ---- mutation


@training
@on_each_device
def test_updates_of_an_input_are_ordered_with_the_callers_reads(grad, device):
    @region
    def step(state, x):
        state.mul_(0.5).add_(x)
        return (state + 1).sin()

    def fn(state, x):
        before = state * 3
        first = step(state, x)
        between = state + 1
        return before, first, between, step(state, x), state * 2

    assert_matches_eager(
        fn, rand(grad=False, device=device), rand(grad=grad, device=device)
    )


@training
def test_a_region_that_only_writes_to_slices_of_one_cache(grad):
    @region
    def write(row, x):
        row[2:4] = x[:2].cos()

    def fn(cache, x):
        for index in range(3):
            write(cache[index], x)
        return cache.sum(0)

    assert_matches_eager(fn, rand(3, 8, 8, grad=False), rand(grad=grad))


def test_writes_by_keyword_by_custom_op_and_by_an_inner_region():
    def accumulate(total: Tensor, x: Tensor) -> None:
        total.add_(x)

    op = define_op(accumulate, mutates=["total"])
    inner = region(lambda a, x: (torch.add(a, x, out=a), x.sin())[1])

    @region
    def outer(a, b, x):
        op(b, x)
        return inner(a, x)

    def fn(a, b, x):
        return outer(a, b, outer(a, b, x))

    assert_matches_eager(fn, *(rand(grad=False) for _ in range(3)))


def test_batch_norm_updates_its_statistics_in_training():
    block = region(
        lambda x, mean, var: F.batch_norm(x, mean, var, training=True).tanh()
    )

    def fn(x, mean, var):
        return block(block(x, mean, var), mean, var)

    assert_matches_eager(fn, rand(), torch.zeros(8), torch.ones(8))


def test_the_caller_may_update_an_operand_that_backward_does_not_need():
    block = region(lambda x, w: x + w.sin())

    def fn(x, w):
        h = x * 2
        y = block(block(h, w), w)
        return y, h.add_(1)

    assert_matches_eager(fn, rand(), rand())


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]

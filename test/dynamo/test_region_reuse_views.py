"""Calls that each take another view of one tensor."""

import warnings

import pytest

import torch
from torch._dynamo.utils import counters
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    inlining_allowed,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


DEPTH = 6


def reused():
    return counters["compile_regions"]["reused_traces"]


def with_a_slice_for_each_call(body, width=4):
    block = nested_compile_region(body)

    def run(x, table):
        x, table = x * 2, table * 2
        for index in range(DEPTH):
            x = block(x, table[:, index]).sin()
        return x

    return run, torch.randn(3, width), torch.randn(3, DEPTH, width)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_slices_that_only_go_into_arithmetic_share_a_trace(backend, trains):
    run, *args = with_a_slice_for_each_call(lambda x, own: x * own + own)
    args = [x.requires_grad_(trains) for x in args]
    assert_matches_eager(run, *args, backend=backend)
    assert reused() == DEPTH - 1


def test_verifying_traces_each_slice():
    with torch._dynamo.config.patch(verify_region_reuse=True):
        run, *args = with_a_slice_for_each_call(lambda x, own: x * own)
        assert_matches_eager(run, *args, backend="aot_eager")
    assert reused() == counters["compile_regions"]["verified_traces"] == 0


@pytest.mark.parametrize(
    "body",
    [
        lambda x, own: x * own.as_strided((3, 4), (4, 1), 4),
        lambda x, own: x * own.unfold(1, 4, 1)[:, 0],
        lambda x, own: x * own.add_(1),
    ],
)
def test_slices_whose_offsets_may_matter_are_traced(body):
    assert_matches_eager(*with_a_slice_for_each_call(body), backend="aot_eager")
    assert reused() == 0


def test_only_aligned_slices_share_a_trace():
    arguments = with_a_slice_for_each_call(lambda x, own: x * own, width=2)
    assert_matches_eager(*arguments, backend="aot_eager")
    assert reused() == DEPTH // 2 - 1


def test_a_slice_of_what_the_block_writes_is_traced():
    block = nested_compile_region(lambda x, own, first: x * first.add_(1) + own)

    def run(x, table):
        x, table = x * 2, table * 2
        for index in reversed(range(DEPTH)):
            x = block(x, table[index], table[0])
        return x

    with inlining_allowed(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        assert_matches_eager(run, torch.randn(4), torch.randn(DEPTH, 4))
    assert reused() == 0


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_slice_is_compared_with_the_layout_that_was_traced(backend):
    block = nested_compile_region(lambda own: own * own.shape[0])

    def run(table):
        table = table * 2
        result = block(first := table[0])
        first.t_()
        return result, block(table[1].t())

    assert_matches_eager(run, torch.randn(2, 2, 4), backend=backend)
    assert reused() == 0

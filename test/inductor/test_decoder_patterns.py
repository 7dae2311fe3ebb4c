"""What the built-in patterns find in a traced graph, without a compile."""

import pytest

import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.op_tuning.patterns.sites import largest
from torch._inductor.op_tuning.patterns.skeleton import Skeleton
from torch.fx.experimental.proxy_tensor import make_fx


pytest.importorskip("triton")


def matched_arguments(fn, *shapes):
    from torch._inductor.kernel.candidates.linear_pattern import PATTERN

    args = [torch.ones(shape, dtype=torch.float16) for shape in shapes]
    graph = make_fx(fn, select_decomp_table(), tracing_mode="fake")(*args).graph
    found = largest(PATTERN.find(Skeleton(graph)))
    return [
        {name for name, x in site.arguments.items() if x is not None} for site in found
    ]


def test_a_matmul_takes_the_residual_after_it():
    def fn(x, weight, skip):
        return F.linear(x, weight) + skip

    (plain,) = matched_arguments(
        lambda x, weight: F.linear(x, weight), (2, 64), (32, 64)
    )
    fused, *_ = matched_arguments(fn, (2, 64), (32, 64), (2, 32))
    assert fused - plain == {"residual"}


def test_code_without_a_matmul_does_not_match():
    assert matched_arguments(lambda x, y: F.silu(x) * y, (2, 64), (2, 64)) == []

"""What the built-in patterns find in a traced graph, without a compile."""

import importlib

import pytest

import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fusion import registry
from torch._inductor.fusion.skeleton import Skeleton
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx


pytest.importorskip("triton")


def matched_arguments(fn, *shapes, device="cpu"):
    importlib.import_module("torch._inductor.kernel.fused.skinny_linear")
    with FakeTensorMode():
        args = [torch.empty(x, dtype=torch.float16, device=device) for x in shapes]
    graph = make_fx(fn, select_decomp_table(), tracing_mode="fake")(*args).graph
    found, _ = registry.builtins["skinny_linear"].find(Skeleton(graph))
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


def test_the_matmuls_that_coordinate_descent_spells_out_match_alike():
    def fn(x, gate, up, down):
        normed = F.rms_norm(x, [64])
        return torch.mm(F.silu(torch.mm(normed, gate)) * torch.mm(normed, up), down) + x

    shapes = (1, 64), (64, 32), (64, 32), (32, 64)
    usual = matched_arguments(fn, *shapes, device="cuda")
    with config.patch(coordinate_descent_tuning=True):
        assert matched_arguments(fn, *shapes, device="cuda") == usual
    assert len(usual) == 2 and {"norm", "gated"} <= usual[0]

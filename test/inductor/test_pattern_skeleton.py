"""The graph that patterns are matched in has no reshapes or casts."""

import pytest

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fusion.skeleton import Skeleton
from torch.fx.experimental.proxy_tensor import make_fx


def ops_left(fn, x):
    graph = make_fx(fn, select_decomp_table(), tracing_mode="fake")(x).graph
    calls = (node for node in Skeleton(graph).graph.nodes if node.op == "call_function")
    return [node.target.__name__.partition(".")[0] for node in calls]


@pytest.mark.parametrize(
    "between",
    [lambda x: x.view(-1), lambda x: x.double(), lambda x: x[None].transpose(0, 1)],
)
def test_what_keeps_the_order_of_elements_is_dropped(between):
    assert ops_left(lambda x: between(x.sin()).cos(), torch.ones(2, 3)) == [
        "sin",
        "cos",
    ]


@pytest.mark.parametrize(
    "between", [lambda x: x.t(), lambda x: x[1:], lambda x: x.long()]
)
def test_what_moves_drops_or_rounds_elements_stays(between):
    assert len(ops_left(lambda x: between(x.sin()).abs(), torch.ones(2, 3))) == 3

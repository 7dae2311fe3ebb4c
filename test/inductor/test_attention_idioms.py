"""A rotation is known by what it computes, however it is spelled."""

import pytest

import torch
from torch._inductor.fusion.idioms.rotation import recognize, Rotation
from torch._inductor.fusion.skeleton import Skeleton
from torch._inductor.pattern_matcher import KeywordArg
from torch.fx.experimental.proxy_tensor import make_fx


SHAPE = [1, 3, 1, 8]


def recognized(first, second):
    def fn(x, cos, sin):
        parts = *x.split(4, -1), cos, sin
        return torch.cat([first(*parts), second(*parts)], -1)

    args = torch.empty(SHAPE), torch.empty(4), torch.empty(4)
    graph = Skeleton(make_fx(fn, tracing_mode="fake")(*args).graph).graph
    (result,) = graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    match = Rotation(KeywordArg("x"), "mixing").match(result)
    return recognize(match.kwargs["mixing"], SHAPE, by_token=False)


@pytest.mark.parametrize(
    ("first", "second", "reverses"),
    [
        (lambda a, b, c, s: a * c - b * s, lambda a, b, c, s: s * a + c * b, False),
        (lambda a, b, c, s: -b * s + a * c, lambda a, b, c, s: b * c - -a * s, False),
        (lambda a, b, c, s: a * c + b * s, lambda a, b, c, s: b * c - a * s, True),
    ],
)
def test_a_rotation_is_recognized(first, second, reverses):
    found = recognized(first, second)
    assert (found["rotary"], found["interleaved"]) == (8, False)
    assert found["half_tables"] and found.get("reverses", False) == reverses


def test_a_reflection_is_not():
    assert not recognized(
        lambda a, b, c, s: a * c + b * s, lambda a, b, c, s: a * s - b * c
    )

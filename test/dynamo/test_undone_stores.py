"""A checkpoint in a region may set an outside attribute, if it also sets it back."""

import pytest

import torch
from torch._dynamo.utils import counters
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    inlining_allowed,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)
from torch.utils.checkpoint import checkpoint


class Settings:
    def __init__(self):
        self.table, self.scale = None, 1.0


settings = Settings()


def stack(body):
    vars(settings).update(vars(Settings()))
    block = torch.compiler.nested_compile_region(
        lambda x: checkpoint(body, x, use_reentrant=False)
    )
    return lambda x: block(block(block(x * 2))) * settings.scale


def restoring(x):
    before, settings.table = settings.table, {"scale": 3.0}
    try:
        return (x * settings.table["scale"]).sin()
    finally:
        settings.table = before


def resetting(x):
    settings.scale = 3.0
    try:
        return (x * settings.scale).sin()
    finally:
        settings.scale = 1.0


@pytest.mark.parametrize("body", [restoring, resetting])
def test_an_undone_store_keeps_the_graph_and_the_trace(body):
    assert_matches_eager(
        stack(body), torch.randn(4, requires_grad=True), backend="aot_eager"
    )
    assert counters["compile_regions"]["reused_traces"] == 2
    assert vars(settings) == vars(Settings())


def test_a_store_that_no_longer_undoes_the_first_takes_effect():
    compiled, x = torch.compile(stack(resetting), backend="aot_eager"), torch.randn(4)
    expected = compiled(x)
    settings.scale = 5.0
    with inlining_allowed(), pytest.warns(UserWarning, match="was inlined"):
        torch.testing.assert_close(compiled(x), expected)
    assert settings.scale == 1.0

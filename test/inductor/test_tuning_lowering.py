"""A registration makes Inductor lower an op's call as its winner."""

import pytest

import torch
from torch._inductor import decisions
from torch._inductor.fusion.ops import registry
from torch._inductor.op_tuning.errors import TuningWarning
from torch._inductor.op_tuning.options import CustomOpConfig, Registration
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
)


def test_the_right_candidate_is_inlined_and_the_wrong_one_is_dropped():
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def added(x):
        return x + x

    def squared(x):
        return x * x

    op, configs = define_op(double), (CustomOpConfig(squared), CustomOpConfig(added))
    registry.register(
        Registration(op._opoverload, "double", configs, include_fallback=False)
    )
    with decisions.collect() as records, pytest.warns(TuningWarning, match="squared"):
        assert_matches_eager(lambda x: op(x.sin()).cos(), torch.randn(64))
    assert [record["winner"] for record in records] == ["added"]

"""The controls can be reached from ``torch.compiler``, at no cost to ``import torch``."""

import pytest

import torch
from torch._higher_order_ops.invoke_subgraph import (
    NestedCompileBackend,
    NestedCompileRegionOptions,
)
from torch._inductor.kernel import custom_op
from torch._inductor.scheduler import register_should_partition_rule
from torch.testing._internal.compile_controls import run_script


@pytest.mark.parametrize(
    "control",
    [
        NestedCompileBackend,
        NestedCompileRegionOptions,
        register_should_partition_rule,
        custom_op.CustomOpConfig,
        custom_op.Unsupported,
        custom_op.register_custom_op_autotuning,
        custom_op.register_pattern_autotuning,
    ],
)
def test_a_public_name_is_the_object_at_the_old_path(control):
    assert getattr(torch.compiler, control.__name__) is control
    assert control.__name__ in torch.compiler.__all__


@pytest.mark.parametrize(
    "name",
    [
        "RegionInlinedWarning",
        "TuningWarning",
        "MemoryLimitError",
        "NoValidCandidate",
        "PartitionRuleError",
        "ResultNotStored",
    ],
)
def test_the_warnings_and_errors_are_public(name):
    assert issubclass(getattr(torch.compiler, name), Exception)
    assert name in torch.compiler.__all__


def test_another_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'register_rule'"):
        _ = torch.compiler.register_rule


def test_importing_torch_loads_no_compiler(tmp_path):
    script = "import sys, torch; print({'torch._dynamo', 'torch._inductor'} & {*sys.modules})"
    assert run_script(tmp_path, script) == "set()"

"""The check of torch's names sees one that has moved, in code that never runs."""

import ast
import runpy
import types

import pytest

from torch_tiller.series import SOURCE


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("from torch._inductor.utils import clone_preserve_strides", 0),
        ("from torch._inductor.utils import has_moved", 1),
        ("from . import has_moved", 1),
        ("import torch; torch.cuda.CUDAGraph.replay", 0),
        ("import torch; torch.cuda.CUDAGraph.has_moved", 1),
        ("import torch; torch.ops.aten.has_moved.default", 1),
    ],
)
def test_a_name_inside_a_function(code, count):
    missing = runpy.run_path(str(SOURCE / ".ci/check_names.py"))["missing"]
    module = types.ModuleType("torch._inductor.ours")
    module.__package__ = "torch._inductor"
    faults = list(missing(ast.parse(f"def on_the_gpu(): {code}"), module, {}))
    assert len(faults) == count and all("has_moved" in fault for fault in faults)

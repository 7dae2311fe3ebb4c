"""The manual's page on adding a kernel works as it is written."""

import importlib
import re
from pathlib import Path

from torch._inductor.fusion import registry
from torch.testing._internal.compile_controls import (  # noqa: F401
    assert_example_runs,
    isolated,
    run_under_interpreter,
    wherever_kernels_run,
)


PAGE = Path(__file__).parents[2] / "docs/kernels.md"


def test_under_the_interpreter():
    run_under_interpreter(__file__)


@wherever_kernels_run
def test_the_pages_kernel_replaces_its_example(device, dtype, tmp_path, monkeypatch):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
    (tmp_path / "norm_and_activate.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        importlib.import_module("norm_and_activate")
        assert_example_runs("norm_and_activate", 0, device, dtype)
    finally:
        del registry.builtins["norm_and_activate"]

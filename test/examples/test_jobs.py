"""The programs at the head of the manual run, and use what they are there to show."""

import json
import re
import subprocess
import sys

import pytest

from torch.testing._internal.compile_controls import on_each_device
from torch_tiller.series import SOURCE


pytestmark = on_each_device


@pytest.fixture
def decisions_of(tmp_path, monkeypatch, device):
    def run(heading, kind):
        section = (SOURCE / "docs/jobs.md").read_text().split(f"## {heading}\n")[1]
        program, report = tmp_path / "program.py", tmp_path / "report.json"
        program.write_text(re.search(r"(?s)```python\n(.*?)```", section)[1])
        command = "-m", "torch_tiller", "explain", "--json", report, program
        subprocess.run([sys.executable, *command], check=True)
        return [x for x in json.loads(report.read_text()) if x["kind"] == kind]

    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return run


def test_generation_compiles_one_layer(decisions_of):
    prefill, step = decisions_of("Speed up generation", "region")
    assert all((layer["calls"], layer["bodies"]) == (4, 1) for layer in (prefill, step))


def test_a_quick_start_traces_one_layer_of_32(decisions_of):
    (layer,) = decisions_of("Start quickly", "region")
    assert (layer["calls"], layer["traced"]) == (32, 1)


def test_training_recomputes_to_stay_within_the_limit(decisions_of):
    (plan,) = decisions_of("Train within a memory limit", "memory")
    assert plan["peak"] <= 20 * 2**20
    assert any(call["budget"] is not None for call in plan["calls"])

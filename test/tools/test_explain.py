import json
import os
import subprocess
import sys
import time
from html.parser import HTMLParser

import pytest

import torch
from torch_tiller.explain import as_page, as_text
from torch_tiller.explain.findings import summarize
from torch_tiller.explain.program import read_records


NAME = "<script>alert('x')</script>\x1b[2J"

PROGRAM = """
import sys, torch
from torch._dynamo.utils import counters
from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning
from torch._inductor.scheduler import register_should_partition_rule
from torch.testing._internal.compile_controls import define_op, partitioned_on_cpu

def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2

tuned, split = define_op(double), define_op(double)
register_custom_op_autotuning(tuned, [CustomOpConfig(lambda x: x + x)], name=sys.argv[1])
register_should_partition_rule(split, lambda x: True)
block = torch.compiler.nested_compile_region(lambda x: tuned(x.sin()))
with partitioned_on_cpu():
    torch.compile(lambda x: block(split(block(x))))(torch.ones(4))
print("hits", counters["inductor"]["fxgraph_cache_hit"])
sys.exit(3)
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.classes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.classes += [value for name, value in attributes if name == "class"]

    def handle_data(self, data):
        self.text += data


def test_a_cold_and_a_warm_run_report_the_same_and_names_stay_text(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [
        "explain",
        "--json",
        "out.json",
        "--html",
        "out.html",
        "program.py",
        NAME,
    ]
    reports = []
    for hits in (0, 1):
        done = subprocess.run(
            [sys.executable, "-m", "torch_tiller", *command],
            env={
                **os.environ,
                "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
                "TORCHINDUCTOR_VEC_ISA_OK": "0",
            },
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 3, done.stderr
        assert f"hits {hits}" in done.stdout and "bodies compiled 1" in done.stdout
        assert "\x1b" not in done.stdout
        records = json.loads((tmp_path / "out.json").read_text())
        reports.append([x for x in records if x["kind"] not in ("compile", "calls")])
        assert done.stdout.index("s to compile") < done.stdout.index("Decisions")
    assert reports[0] == reports[1]
    assert {record["kind"] for record in reports[0]} == {
        "region",
        "partitions",
        "tuning",
    }
    page = Page((tmp_path / "out.html").read_text(encoding="utf-8"))
    assert NAME in page.text and "script" not in page.tags
    assert [page.classes.count(name) for name in ("captured", "outside", "winner")] == [
        2,
        1,
        1,
    ]


def test_the_page_plots_memory_over_the_step():
    record = {
        "kind": "memory",
        "levels": [0, 50, 100, 25, 0],
        "limit": 200,
        "backward_from": 2,
    }
    page = as_page([record | {"text": f"memory\n  call 1 ({NAME})"}])
    assert "0.2500,0.7500 0.5000,0.5000" in page and 'd="M0,0.0000H1"' in page
    assert NAME in Page(page).text and "script" not in Page(page).tags


def test_names_in_findings_stay_text():
    records = [
        {"kind": "inlined", "name": NAME, "cause": f"it raises {NAME}", "text": ""}
    ]
    assert Page(as_page(records)).text.count(NAME) == 2 and "<script" not in as_page(
        records
    )
    assert "\x1b" not in as_text(records)


SLOW = {
    "a size": ("for n in range(2, 8): step(torch.ones(n))", "mark_dynamic"),
    "a number": ("for n in range(6): step(x, str(n))", "Keep that the same"),
    "the loop": (
        "for _ in range(64): step(x), time.sleep(0.03)",
        "outside compiled graphs",
    ),
    "a break": ("for _ in range(4): step(x, None)", "`print`"),
}


@pytest.mark.parametrize("cause", SLOW)
def test_the_first_finding_names_the_cause(cause, tmp_path, monkeypatch):
    loop, words = SLOW[cause]
    monkeypatch.setenv("TORCHINDUCTOR_DECISIONS_DIR", str(tmp_path))

    def step(x, name=""):
        y = x.sin()
        if name is None:
            print(end="")
        return y * len(name or "")

    torch.compiler.reset()
    compiled = torch.compile(step, backend="eager", dynamic=False)
    exec(loop, {"step": compiled, "x": torch.ones(2), "torch": torch, "time": time})
    first = summarize(read_records(tmp_path), None).sections[0].findings[0]
    assert words in first.cause + first.advice and "#" not in first.cause

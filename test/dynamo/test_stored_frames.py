"""Under store_frames a new start traces nothing, and anything that has changed compiles anew."""

import importlib
import json
import os
import sys

import pytest

import torch
from torch._dynamo.stored_frames import store
from torch._dynamo.utils import counters
from torch._inductor import decisions
from torch.testing._internal.compile_controls import (
    graph_caches,
    isolated,  # noqa: F401
    on_each_device,
    peak_bytes,
    run_script,
)


SOURCE = """
import enum, os, types, torch
from torch import nn

class Kind(enum.Enum):
    A, B = 1, 2

def activate(x):
    return x.relu()

@torch.compiler.assume_constant_result
def factor():
    return int(os.environ.get("STORED_FACTOR", 2))

def build():
    class Block(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.config, self.linear = config, nn.Linear(8, 8)

        def forward(self, x):
            return x + activate(self.linear(x)) * self.config.scale * (self.config.kind is Kind.A)

    config = types.SimpleNamespace(scale=3, kind=Kind.A)
    return nn.Sequential(*(Block(config) for _ in range(3)))

def run(model, x):
    assert type(x * 2) is torch.Tensor
    return model(x) + 1
"""


class Program:
    """Each start has new classes, functions and tensors, as a new process has."""

    def __init__(self, folder):
        self.path = folder / "stored_program.py"
        self.path.write_text(SOURCE)

    def start(self, change=lambda self: None, device="cpu", rows=4, **how):
        torch.compiler.reset()
        counters.clear()
        sys.modules.pop("stored_program", None)
        importlib.invalidate_caches()
        self.module = importlib.import_module("stored_program")
        self.model, self.x = (
            self.module.build().to(device),
            torch.randn(rows, 8, device=device),
        )
        change(self)
        self.compiled = torch.compile(self.module.run, **{"mode": "regional"} | how)
        with decisions.collect() as records:
            self.check()
        self.causes = " ".join(
            r["cause"]
            for r in records
            if r["kind"] == "unchanged" and " start " in r["name"]
        )
        return (
            counters["frames"]["recalled"] == 1
            and not counters["stats"]["unique_graphs"]
        )

    def check(self):
        def results(fn):
            value = fn(self.model, self.x)
            trained = [x for x in self.model.parameters() if x.requires_grad]
            return value, value.requires_grad and torch.autograd.grad(
                value.sum(), trained, allow_unused=True
            )

        torch.testing.assert_close(
            results(self.compiled), results(self.module.run), rtol=1e-4, atol=1e-3
        )


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # Workers share Inductor's directory.
    monkeypatch.setattr(store, "cache_dir", lambda: tmp_path)
    with (
        graph_caches(),
        torch._dynamo.config.patch(store_frames=True),
        torch._functorch.config.patch(enable_autograd_cache=True),
    ):
        yield Program(tmp_path)


def entries():
    return list(store.cache_dir().glob("frames/*/*.entry"))


@on_each_device
@pytest.mark.parametrize("trains", [True, False])
def test_a_second_start_traces_nothing_and_keeps_its_guards(program, device, trains):
    with torch.set_grad_enabled(trains):
        assert not program.start(device=device) and not program.causes
        assert program.start(device=device, mode="regional"), program.causes
        program.check()
        assert not counters["stats"]["unique_graphs"]
        program.module.activate = torch.sin
        program.check()
        assert counters["stats"]["unique_graphs"] == 1


def of_another_class(p):
    type(p.model[0]).forward = lambda self, x: self.linear(x).sin()


CHANGES = {
    "config": lambda p: setattr(p.model[0].config, "scale", 4),
    "enum": lambda p: setattr(p.model[0].config, "kind", p.module.Kind.B),
    "class": of_another_class,
    "function": lambda p: setattr(p.module, "activate", lambda x: x.sin()),
    "hook": lambda p: p.model[2].linear.register_forward_hook(lambda _, __, y: y * 2),
    "dtype": lambda p: (p.model.double(), setattr(p, "x", p.x.double())),
    "frozen": lambda p: p.model[1].linear.weight.requires_grad_(False),
    "tied": lambda p: setattr(p.model[1].linear, "weight", p.model[0].linear.weight),
    "depth": lambda p: p.model.pop(1),
    "size": lambda p: setattr(p, "x", p.x[:3]),
    "strides": lambda p: setattr(p, "x", p.x.t().contiguous().t()),
    "own forward": lambda p: setattr(p.model[1], "forward", torch.cos),
}


def test_a_changed_object_is_noticed(program):
    program.start()
    for name, change in CHANGES.items():
        assert not program.start(change) and program.causes, name
    assert program.start()


def test_a_changed_file_setting_or_method_of_torchs_is_noticed(program, monkeypatch):
    program.start()
    with torch._inductor.config.patch(emulate_precision_casts=True):
        assert not program.start()
    with torch.no_grad():
        assert not program.start()
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Linear, "forward", lambda self, x: x @ self.weight)
        assert not program.start()
    assert program.start()
    program.path.write_text(SOURCE.replace("+ 1", "+ 1  # changed"))
    assert not program.start() and "stored_program.py has changed" in program.causes


def test_a_constant_result_is_asked_for_again(program, monkeypatch):
    source = SOURCE.replace("return model(x) + 1", "return model(x) + helpers.factor()")
    program.path.with_name("stored_helpers.py").write_text(SOURCE)
    program.path.write_text("import stored_helpers as helpers\n" + source)
    program.start()
    assert program.start()
    monkeypatch.setenv("STORED_FACTOR", "5")
    assert not program.start() and "factor gives another result" in program.causes


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("Settings.offset", lambda p, patch: setattr(p.module.Settings, "offset", 2)),
        ("shift()", lambda p, patch: setattr(p.module.shift, "__defaults__", (2,))),
        (
            "len(os.getenv('STORED_TEXT', ''))",
            lambda p, patch: patch.setenv("STORED_TEXT", "abc"),
        ),
    ],
)
def test_what_dynamo_reads_without_a_guard_is_noticed(
    program, monkeypatch, expression, change
):
    more = "class Settings: offset = 1\ndef shift(by=1): return by\n"
    program.path.write_text(SOURCE.replace("+ 1", f"+ {expression}") + more)
    program.start()
    assert program.start(), program.causes
    assert not program.start(lambda p: change(p, monkeypatch))


def test_dynamic_sizes_keep_their_conditions(program):
    program.path.write_text(SOURCE.replace("+ 1", "+ (1 if len(x) < 10 else 2)"))
    program.start(dynamic=True)
    assert program.start(rows=7, dynamic=True)
    assert (
        not program.start(rows=12, dynamic=True) and "a guard fails" in program.causes
    )


def test_a_plan_for_a_memory_limit_comes_back_with_its_guard(program):
    with torch._functorch.config.patch(memory_limit=(limit := 400_000)):
        program.start(rows=1024, dynamic=True)
        assert program.start(rows=1100, dynamic=True), program.causes
        assert (
            peak_bytes(
                lambda: program.compiled(program.model, program.x).sum().backward()
            )
            <= limit
        )
        with pytest.raises(Exception, match="smallest limit"):
            program.start(rows=20000, dynamic=True)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("(torch._dynamo.graph_break() or 1)", "graph break"),
        ("(seen.update({id(model): 1}) or 1)", "the id of an object"),
        ("(id(marker) > 0)", "no other process could recognize"),
    ],
)
def test_what_cannot_be_stored_starts_as_usual_and_says_why(program, ending, cause):
    program.path.write_text(
        SOURCE.replace("+ 1", f"+ {ending}")
        + "class Marker: pass\nmarker, seen = Marker(), {}\n"
    )
    for _ in range(2):
        assert not program.start() and cause in program.causes


def test_a_damaged_entry_is_replaced(program):
    program.start()
    (path,) = entries()
    os.truncate(path, 100)
    assert not program.start() and program.start()


SCRIPT = """
import json, sys, torch, transformers
from torch._dynamo.utils import counters
from torch._inductor import decisions

sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, head_dim=16)
config = transformers.Qwen3Config(vocab_size=50, num_key_value_heads=1, **sizes)
model = transformers.Qwen3ForCausalLM(config).to(sys.argv[1]).eval()
prompt, how = torch.ones(1, 5, dtype=torch.int64, device=model.device), {"max_new_tokens": 4}
settings = transformers.CompileConfig(mode="regional-autotune")
settings._compile_all_devices = True
with decisions.collect() as records:
    got = model.generate(prompt, cache_implementation="static", compile_config=settings, **how)
assert got.equal(model.generate(prompt, **how))
causes = [r["cause"] for r in records if " start " in r.get("name", "")]
print(json.dumps([counters["frames"]["recalled"], counters["stats"]["unique_graphs"], causes]))
"""


@on_each_device
def test_a_transformers_model_in_a_new_process(device, tmp_path):
    pytest.importorskip("transformers")
    settings = {
        "TORCHDYNAMO_STORE_FRAMES": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    starts = [
        json.loads(run_script(tmp_path, SCRIPT, device, **settings)) for _ in range(2)
    ]
    assert starts == [[0, 1, []], [1, 0, []]]

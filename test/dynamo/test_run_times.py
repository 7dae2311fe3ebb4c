"""With a directory for decisions, compiles and calls are timed."""

import json

import pytest

import torch
from torch._inductor import decisions
from torch.testing._internal.compile_controls import (
    gpu,
    isolated,  # noqa: F401
    on_each_device,
)


@on_each_device
def test_each_compile_has_its_cause_and_each_graph_its_calls(
    device, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_DECISIONS_DIR", str(tmp_path))

    @torch.compile(backend="eager", dynamic=False)
    def fn(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y

    with decisions.collect() as collected:
        for rows in [2] * 8 + [3]:
            x = torch.randn(rows, device=device)
            torch.testing.assert_close(fn(x), x.sin())
    (path,) = tmp_path.glob("*.jsonl")
    records = [*map(json.loads, path.read_text().splitlines())]
    first, second = (r for r in records if r["kind"] == "compile" and r["name"] == "fn")
    assert first["cause"] is None and "size mismatch" in second["cause"]
    assert first["ops"] == 1
    assert "graph break" in first["breaks"][0] and first["seconds"] > 0
    calls = [
        r for r in records if r["kind"] == "calls" and r["number"] == first["number"]
    ]
    assert [r["calls"] for r in calls] == [1, 2, 4, 8] and calls[-1]["period"] > calls[
        -1
    ]["on_host"]
    assert (calls[-1]["on_device"] is not None) == (device == "cuda") and not collected
    assert calls[-1]["replayed"] == 0


@gpu
@pytest.mark.parametrize("is_direct", [False, True])
def test_replayed_calls_are_counted(is_direct, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_DECISIONS_DIR", str(tmp_path))
    options = {"triton.cudagraphs": True, "triton.cudagraph_direct_replay": is_direct}
    fn = torch.compile(lambda x: x.sin(), options=options)
    x = torch.randn(8, device="cuda")
    with torch.no_grad():
        for _ in range(16):
            torch.testing.assert_close(fn(x), x.sin())
    (path,) = tmp_path.glob("*.jsonl")
    last = json.loads(path.read_text().splitlines()[-1])
    assert last["calls"] == 16 and 12 <= last["replayed"] < 16

"""Stored results, their file format and their command."""

import codecs
import dataclasses
import json
import multiprocessing
import os
import signal
import sys
import time

import pytest

import torch
from torch._inductor.op_tuning import __main__ as command
from torch._inductor.op_tuning.benchmark import Outcome
from torch._inductor.op_tuning.errors import InvalidResults, TuningWarning
from torch._inductor.op_tuning.store import device_name, results, Store, versions
from torch._inductor.op_tuning.store.results import Result, TuningKey
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
)


def result(n=0, winner="a", device=None):
    device = device or device_name(torch.device("cpu"))
    key = TuningKey(
        "lib::op", f"x=float32[{n}]", "launch and run", device, versions("cpu"), "c"
    )
    return Result(
        key, winner, tuple(Outcome(name, "passed", None, 0.0, 1.5) for name in "ab")
    )


@pytest.fixture
def store():
    return Store.current()


@pytest.fixture
def tuning(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["tuning", *map(str, args)])
        return command.main(), "".join(capsys.readouterr())

    return run


def test_the_first_writers_result_stands(store):
    assert (
        store.add(result(winner="a"))
        == store.add(result(winner="b"))
        == result(winner="a")
    )
    assert store.get(result().key) == result() and store.get(result(1).key) is None


def write_forever(store, start):
    for n in range(start, 10**9):
        store.add(result(n))


@pytest.mark.filterwarnings("error::torch._inductor.op_tuning.errors.TuningWarning")
def test_parallel_writers_that_are_killed_leave_only_whole_results(store):
    context = multiprocessing.get_context("fork")
    writers = [
        context.Process(target=write_forever, args=(store, n % 2 * 10**6))
        for n in range(4)
    ]
    for writer in writers:
        writer.start()
    while not (store.get(result(100).key) and store.get(result(10**6 + 100).key)):
        time.sleep(0.01)
    for writer in writers:
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
    stored = store.all()
    assert len(stored) == len(list(store.directory.glob("*.json")))
    assert {result(base + n) for base in (0, 10**6) for n in range(100)} <= set(stored)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "",
        lambda text: text.replace('"winner": "a"', '"winner": "c"'),
        lambda text: text.replace("float32", "float64"),
        lambda text: results.dumps([result(1)]),
    ],
)
def test_a_damaged_entry_is_reported_and_replaced(store, damage):
    store.add(result())
    (path,) = store.directory.glob("*.json")
    path.write_text(damage(path.read_text()))
    with pytest.warns(TuningWarning, match=f"damaged tuning result.*{path.name}"):
        assert store.get(result().key) is None
    assert (
        store.add(result(winner="b")) == store.get(result().key) == result(winner="b")
    )


def test_a_store_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(TuningWarning, match="Set TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR"):
        assert Store(tmp_path / "file/store").add(result()) == result()


def test_show_export_clear_and_import(store, tuning, tmp_path):
    stored, file = (
        [store.add(result(n)) for n in range(3)],
        tmp_path / "tuned results.json",
    )
    assert "lib::op(x=float32[2])" in tuning("show")[1]
    assert tuning("export", file)[0] == 0
    assert "Removed 3" in tuning("clear")[1] and store.all() == []
    assert tuning("export", file)[0] == 1  # and the file is kept
    for new in (3, 0):
        assert f"Imported 3 results, {new} of them new" in tuning("import", file)[1]
    assert store.all() == stored


def test_what_export_writes_import_reads(store, tuning, tmp_path, monkeypatch):
    stored, file = (
        [store.add(result()), store.add(result(1, device="Other GPU"))],
        tmp_path / "all",
    )
    monkeypatch.setattr(results, "MAX_BYTES", len(results.dumps(stored)) - 1)
    assert (
        tuning("export", file)[0]
        == tuning("clear")[0]
        == tuning("import", file)[0]
        == 0
    )
    assert store.all() == stored
    monkeypatch.setattr(results, "MAX_BYTES", file.stat().st_size - 1)
    assert tuning("export", file)[0] == tuning("export", tmp_path)[0] == 1


def test_format_version_1_opens(tmp_path):
    (tmp_path / "v1.json").write_text("""
        {"format": "torch-custom-op-tuning", "version": 1, "results": [{
          "key": "b52cfee254dd94d4b9550a8d8901fd12", "op": "lib::op", "arguments": "x=float32[4]",
          "timing": "CUDA-graph replay", "device": "a GPU", "versions": "torch 2.11.0",
          "content": "c", "winner": "a", "candidates": [
            {"name": "a", "verdict": "passed", "reason": null, "error": 0, "microseconds": 2.5}]}]}
    """)
    (found,) = results.load(tmp_path / "v1.json")
    assert (found.key.device, found.winner) == ("a GPU", "a")
    assert found.candidates == (Outcome("a", "passed", None, 0, 2.5),)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
    ],
)
def test_a_file_that_an_editor_saved_reads_the_same(tmp_path, save):
    odd = dataclasses.replace(
        result(), candidates=(Outcome("a", "passed", '[{"\\' * 20),)
    )
    (tmp_path / "file").write_bytes(save(results.dumps([odd, result(1)])))
    assert results.load(tmp_path / "file") == [odd, result(1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: results.dumps([result(1, device="Other GPU")]), "tuned on Other GPU"),
        (
            lambda: results.dumps([result()]).replace('"version": 1', '"version": 2'),
            "format version 2",
        ),
        (lambda: results.dumps([result()]).replace('"op"', '"of"'), '"op" is missing'),
        (lambda: "[" * 100_000, "nested deeper than the limit of 16"),
        (lambda: " " * (results.MAX_BYTES + 1), "larger than the limit of 16 MiB"),
        (lambda: "cos\nsystem\n(S'true'\ntR.", "not valid JSON"),
        (lambda: "{}", "holds no tuning results"),
    ],
)
def test_an_unusable_file_is_refused_by_name_and_nothing_is_imported(
    store, tuning, tmp_path, text, message
):
    (tmp_path / "bad.json").write_text(text())
    status, output = tuning("import", tmp_path / "bad.json")
    assert status == 1 and message in output and "bad.json" in output
    assert store.all() == []
    if "GPU" not in message:
        with pytest.raises(InvalidResults):
            results.load(tmp_path / "bad.json")

"""Timing, storing and keeping ranks in step, mostly without a compile."""

import codecs
import dataclasses
import io
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from unittest import mock

import pytest
import torch
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.op_tuning import __main__ as command
from torch._inductor.op_tuning import contest, results, timing
from torch._inductor.op_tuning.contest import Contest, Outcome
from torch._inductor.op_tuning.errors import InvalidResults, TuningWarning
from torch._inductor.op_tuning.launch_configs import device_milliseconds
from torch._inductor.op_tuning.ranks import Ranks
from torch._inductor.op_tuning.results import Result, TuningKey
from torch._inductor.op_tuning.store import Store, device_name, versions
from torch._inductor.op_tuning.timing import race
from torch.testing._internal.compile_controls import (
    gpu,
    isolated,  # noqa: F401
    run_script,
)


def test_a_race_interleaves_drops_losers_early_and_sees_through_noise():
    rng, order = random.Random(0), []

    def sampler(name, seconds):
        def sample():
            order.append(name)
            drift, spike = 1 + len(order) / 1000, 5 * (rng.random() < 0.2)
            return seconds * (drift + spike + rng.random() / 100)

        return sample

    true = {"slow": 10.0, "close": 1.015, "best": 1.0, "behind": 1.3}
    times = race({name: sampler(name, seconds) for name, seconds in true.items()})
    counts = Counter(order)
    assert sorted(times, key=times.get) == ["best", "close", "behind", "slow"]
    assert set(order[:4]) == set(order[4:8]) == set(true)
    assert counts["slow"] == 2 and counts["behind"] <= 6 and counts["best"] == counts["close"] > 10


@pytest.mark.parametrize(
    ("launch_and_device", "winner"),
    [
        ({"op": (40, 30), "split": (60, 5)}, "split"),
        ({"op": (40, 30), "split": (400, 5)}, "op"),
        ({"op": (60, 5.0), "fused": (40, 5.05)}, "fused"),
        ({"op": (40, 5.05), "fused": (60, 5.0)}, "op"),
    ],
)
def test_close_launches_go_by_device_time_and_close_device_times_by_launch(
    launch_and_device, winner
):
    contest = Contest("", list(launch_and_device))
    contest.race({name: lambda t=times: t[0] for name, times in launch_and_device.items()})
    contest.race_leaders_on_device(lambda name: lambda: launch_and_device[name][1])
    assert contest.winner("op", 1.0) == winner


def test_a_slow_start_does_not_shorten_a_candidates_batches(monkeypatch):
    def batch(slow_calls):
        costs, clock = iter([300e-6] * slow_calls), [0.0]

        def run():
            clock.append(clock[-1] + next(costs, 21e-6))

        monkeypatch.setattr(timing, "time", mock.Mock(perf_counter=lambda: clock[-1]))
        sample, before = timing.launch_sampler(run, torch.device("cpu")), len(clock)
        assert sample() == pytest.approx(21e-6)
        return len(clock) - before

    assert batch(slow_calls=3) == batch(slow_calls=0) > 10


@gpu
def test_a_slow_host_does_not_decide_between_launch_configs():
    def launch(host_seconds, device_cycles):
        time.sleep(host_seconds)
        torch.cuda._sleep(device_cycles)

    quick = device_milliseconds(lambda: launch(8e-3, 1_000))
    assert quick < device_milliseconds(lambda: launch(0, 1_000_000))
    assert device_milliseconds(mock.Mock(side_effect=RuntimeError("invalid configuration"))) is None


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_tuning_shows_progress_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    Contest("quick", ["a"]).stage("timing", "raises", str)
    monkeypatch.setattr(contest, "_QUIET_SECONDS", -1)
    Contest("long", ["a", "b"]).stage("timing", "raises", str)
    assert "quick" not in stream.getvalue()
    assert ("tuning long: timing 2/2" in stream.getvalue()) == is_terminal


def result(n=0, winner="a", device=None):
    device = device or device_name(torch.device("cpu"))
    key = TuningKey("lib::op", f"x=float32[{n}]", "launch and run", device, versions("cpu"), "c")
    return Result(key, winner, tuple(Outcome(name, "passed", None, 0.0, 1.5) for name in "ab"))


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
    assert store.add(result(winner="a")) == store.add(result(winner="b")) == result(winner="a")
    assert store.get(result().key) == result() and store.get(result(1).key) is None


def write_forever(store, start):
    for n in range(start, 10**9):
        store.add(result(n))


@pytest.mark.filterwarnings("error::torch._inductor.op_tuning.errors.TuningWarning")
def test_parallel_writers_that_are_killed_leave_only_whole_results(store):
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=write_forever, args=(store, n % 2 * 10**6)) for n in range(4)]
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
    assert store.add(result(winner="b")) == store.get(result().key) == result(winner="b")


def test_a_store_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(TuningWarning, match="Set TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR"):
        assert Store(tmp_path / "file/store").add(result()) == result()


def test_show_export_clear_and_import(store, tuning, tmp_path):
    stored, file = [store.add(result(n)) for n in range(3)], tmp_path / "tuned results.json"
    assert "lib::op(x=float32[2])" in tuning("show")[1]
    assert tuning("export", file)[0] == 0
    assert "Removed 3" in tuning("clear")[1] and store.all() == []
    assert tuning("export", file)[0] == 1  # and the file is kept
    for new in (3, 0):
        assert f"Imported 3 results, {new} of them new" in tuning("import", file)[1]
    assert store.all() == stored


def test_what_export_writes_import_reads(store, tuning, tmp_path, monkeypatch):
    stored, file = [store.add(result()), store.add(result(1, device="Other GPU"))], tmp_path / "all"
    monkeypatch.setattr(results, "MAX_BYTES", len(results.dumps(stored)) - 1)
    assert tuning("export", file)[0] == tuning("clear")[0] == tuning("import", file)[0] == 0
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
    odd = dataclasses.replace(result(), candidates=(Outcome("a", "passed", '[{"\\' * 20),))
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


@pytest.mark.slow
def test_tune_once_and_deploy_in_another_process(tmp_path, tuning, monkeypatch):
    source = """
        import torch
        from torch._inductor import decisions
        from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning
        from torch.testing._internal.compile_controls import define_op

        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        op = define_op(double)
        register_custom_op_autotuning(op, [CustomOpConfig(lambda x: x + x)])
        with decisions.collect() as records:
            torch.compile(lambda x: op(x))(torch.ones(4))
        print(records[0]["basis"].partition(",")[0])
    """
    assert run_script(tmp_path, source, PYTHONHASHSEED="1") == "tuned"
    tuning("export", tmp_path / "results.json")
    monkeypatch.setenv("TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR", str(tmp_path / "deployed"))
    tuning("import", tmp_path / "results.json")
    deployed = {"TORCHINDUCTOR_CUSTOM_OP_TUNING_STORED_ONLY": "1", "PYTHONHASHSEED": "2"}
    deployed["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
    assert run_script(tmp_path, source, **deployed) == "stored"


@pytest.mark.slow
def test_two_ranks_choose_alike_and_a_failure_on_one_hangs_nobody(tmp_path):
    source = """
        import datetime, os, sys, time, torch
        import torch.distributed as dist
        from torch._inductor import decisions
        from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning
        from torch.testing._internal.compile_controls import define_op

        def total(x: torch.Tensor) -> torch.Tensor:
            c10d = torch.ops._c10d_functional
            return c10d.wait_tensor(c10d.all_reduce(x, "sum", dist.group.WORLD.group_name))

        def local(x: torch.Tensor, delays: list[float]) -> torch.Tensor:
            time.sleep(delays[dist.get_rank()])  # raises if negative
            return x.clone()

        def main(rank, directory):
            os.environ["TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR"] = f"{directory}/rank{rank}"
            dist.init_process_group(
                "gloo", f"file://{directory}/meet", datetime.timedelta(seconds=120), 2, rank
            )
            op = define_op(total, fake=torch.empty_like)
            before = define_op(local, fake=lambda x, delays: torch.empty_like(x))
            candidates = {
                "untraceable": lambda x: total(x if rank else x.numpy()),
                "raises": lambda x: total(before(x, [0.0, -1.0])),
                "wrong": lambda x: total(x) + rank,
                "lopsided": lambda x: before(total(x), [0.0, 0.1]),
                "even": lambda x: before(total(x), [0.02, 0.02]),
            }
            for name, fn in candidates.items():
                fn.__name__ = name
            configs = list(map(CustomOpConfig, candidates.values()))
            register_custom_op_autotuning(op, configs, include_fallback=False)
            lines = []
            for _ in range(2):
                torch.compiler.reset()
                with decisions.collect() as records:
                    y = torch.compile(lambda x: op(x) + 1)(torch.full((4,), rank + 1.0))
                verdicts = [row["verdict"] for row in records[0]["candidates"][:3]]
                lines.append(f"{y[0]} {records[0]['winner']} {verdicts}")
                if rank:  # one rank has the result stored, and the other has not
                    os.environ["TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR"] += "-empty"
            os.write(1, "".join(line + "\\n" for line in lines).encode())
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
    """
    output = run_script(tmp_path, source, str(tmp_path), GLOO_SOCKET_IFNAME="lo")
    lines = [line for line in output.splitlines() if not line.startswith("[Gloo]")]
    assert lines == ["4.0 even ['cannot be traced', 'raises', 'wrong']"] * 4


def test_an_exchange_between_ranks_does_not_go_through_python_kernels():
    """They hold the GIL, which now and then deadlocks with gloo's worker."""
    seen = []

    def gather(gathered, values, group):
        seen.append(torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher))
        gathered[:] = [values] * len(gathered)

    with (
        mock.patch("torch.distributed.all_gather_object", gather),
        mock.patch("torch.distributed.distributed_c10d._resolve_process_group") as resolve,
        enable_python_dispatcher(),
    ):
        resolve.return_value.size.return_value = 2
        assert Ranks(("world",)).gather(7) == [7, 7]
    assert seen == [False]

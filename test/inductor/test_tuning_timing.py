"""How candidates are raced, without a compile."""

import io
import random
import sys
import time
from collections import Counter
from unittest import mock

import pytest

import torch
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.op_tuning import benchmark
from torch._inductor.op_tuning.benchmark import Benchmark
from torch._inductor.op_tuning.ranks import Ranks
from torch._inductor.op_tuning.timing import samplers
from torch._inductor.op_tuning.timing.launch_configs import device_milliseconds
from torch._inductor.op_tuning.timing.samplers import race
from torch.testing._internal.compile_controls import (
    gpu,
    isolated,  # noqa: F401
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
    assert (
        counts["slow"] == 2
        and counts["behind"] <= 6
        and counts["best"] == counts["close"] > 10
    )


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
    benchmark = Benchmark("", list(launch_and_device))
    benchmark.race(
        {name: lambda t=times: t[0] for name, times in launch_and_device.items()}
    )
    benchmark.race_leaders_on_device(lambda name: lambda: launch_and_device[name][1])
    assert benchmark.winner("op", 1.0) == winner


def test_a_slow_start_does_not_shorten_a_candidates_batches(monkeypatch):
    def batch(slow_calls):
        costs, clock = iter([300e-6] * slow_calls), [0.0]

        def run():
            clock.append(clock[-1] + next(costs, 21e-6))

        monkeypatch.setattr(samplers, "time", mock.Mock(perf_counter=lambda: clock[-1]))
        sample, before = samplers.launch_sampler(run, torch.device("cpu")), len(clock)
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
    assert (
        device_milliseconds(
            mock.Mock(side_effect=RuntimeError("invalid configuration"))
        )
        is None
    )


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_tuning_shows_progress_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    Benchmark("quick", ["a"]).stage("timing", "raises", str)
    monkeypatch.setattr(benchmark, "_QUIET_SECONDS", -1)
    Benchmark("long", ["a", "b"]).stage("timing", "raises", str)
    assert "quick" not in stream.getvalue()
    assert ("tuning long: timing 2/2" in stream.getvalue()) == is_terminal


def test_an_exchange_between_ranks_does_not_go_through_python_kernels():
    """They hold the GIL, which now and then deadlocks with gloo's worker."""
    seen = []

    def gather(gathered, values, group):
        seen.append(
            torch._C._dispatch_tls_is_dispatch_key_included(
                DispatchKey.PythonDispatcher
            )
        )
        gathered[:] = [values] * len(gathered)

    with (
        mock.patch("torch.distributed.all_gather_object", gather),
        mock.patch(
            "torch.distributed.distributed_c10d._resolve_process_group"
        ) as resolve,
        enable_python_dispatcher(),
    ):
        resolve.return_value.size.return_value = 2
        assert Ranks(("world",)).gather(7) == [7, 7]
    assert seen == [False]

"""Times callables against each other, the way that they will run."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping

import torch

from ...runtime.graph_capture import capture
from ..errors import Rejected
from ..ranks import ALONE, Ranks


Run = Callable[[], object]
# Takes one measurement, in seconds a call.
Sampler = Callable[[], float]

_BATCH_SECONDS = 1e-3
_MAX_CALLS = 16
_MAX_ROUNDS = 30
_MAX_SECONDS = 2.0
_FIRST_WAIT_CYCLES, _LONGEST_WAIT_CYCLES = 1 << 20, 1 << 27


def launch_sampler(run: Run, device: torch.device, ranks: Ranks = ALONE) -> Sampler:
    """Time calls back to back, which gives the slower of launching and running."""

    def synchronize() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    def sample(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize()
        return (time.perf_counter() - start) / calls

    run()
    # Synchronizing weighs more on a shorter batch, so each grows until it lasts as long as any.
    calls, wanted = 0, 1
    while wanted > calls * 1.2:
        calls = wanted
        (seconds,) = ranks.slowest([min(sample(calls), sample(calls))])
        wanted = min(200, math.ceil(_BATCH_SECONDS / seconds))
    return functools.partial(sample, calls)


def queued_sampler(run: Run) -> Sampler:
    """Time calls on the device, all queued before the first starts.

    Nothing is captured.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    calls, cycles = 1, _FIRST_WAIT_CYCLES

    def sample() -> float:
        nonlocal calls, cycles
        while True:
            torch.cuda._sleep(cycles)
            start.record()
            for _ in range(calls):
                run()
            end.record()
            host_was_late = start.query()
            end.synchronize()
            if host_was_late and cycles < _LONGEST_WAIT_CYCLES:
                cycles *= 2
            elif host_was_late and calls > 1:
                calls //= 2
            else:
                return start.elapsed_time(end) * 1e-3 / calls

    calls = min(_MAX_CALLS, math.ceil(_BATCH_SECONDS / max(sample(), 1e-6)))
    return sample


def replay_sampler(
    run: Run, estimate: Callable[[Run], float] | None = None, period: int = 1
) -> Sampler:
    """Time calls on the device, replayed from a CUDA graph.

    ``estimate`` gives a rough time in milliseconds.

    ``run`` may go round ``period`` sets of inputs, which each get the same number of calls.
    """
    stream = _capture_stream(torch.cuda.current_device())
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        start.record()
        run()
        end.record()
    end.synchronize()
    milliseconds = estimate(run) if estimate else start.elapsed_time(end)
    # Several calls to a graph, so that the gap between two replays does not count.
    calls = min(_MAX_CALLS, math.ceil(4 / max(milliseconds, 1e-3)))
    calls = period * math.ceil(calls / period)
    graph = _capture(run, calls, stream)

    def sample(replays: int) -> float:
        graph.replay()  # keeps the device busy while the timed replays are queued
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e-3 / (calls * replays)

    once = max(sample(1) * calls, 1e-6)
    return functools.partial(sample, min(8, math.ceil(_BATCH_SECONDS / 4 / once)))


def race(samplers: Mapping[str, Sampler], ranks: Ranks = ALONE) -> dict[str, float]:
    """Return the time of each sampler.

    They take turns, so that drift hits all alike, and clear losers leave early.
    """
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    running, spent = list(samplers), 0.0
    for rounds in range(1, _MAX_ROUNDS + 1):
        running.append(running.pop(0))
        start = time.perf_counter()
        latest = [samplers[name]() for name in running]
        *latest, elapsed = ranks.slowest([*latest, time.perf_counter() - start])
        spent += elapsed
        for name, seconds in zip(running, latest, strict=True):
            samples[name].append(seconds)
        if rounds >= 2:
            limit = min(_typical(samples[name]) for name in running) * (
                1.02 + 2.5 / rounds**2
            )
            running = [name for name in running if min(samples[name]) <= limit]
            if len(running) == 1 or spent > _MAX_SECONDS:
                break
    times = {name: _typical(taken) for name, taken in samples.items()}
    # One that dropped out was not sampled through the same drift as the leaders, and cannot win.
    best = min(times[name] for name in running)
    floor = math.nextafter(best, math.inf)
    return {name: t if name in running else max(t, floor) for name, t in times.items()}


def _typical(samples: list[float]) -> float:
    """Return the lower quartile, since disturbances only ever add time."""
    return sorted(samples)[len(samples) // 4]


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    # One for all tuning, because cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream(device_index)


def _capture(run: Run, calls: int, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    def repeat() -> None:
        for _ in range(calls):
            run()

    try:
        return capture(repeat, torch.cuda.graph_pool_handle(), stream)[0]
    except RuntimeError as error:
        raise Rejected.because("cannot be captured", error) from error

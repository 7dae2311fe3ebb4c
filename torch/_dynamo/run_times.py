"""Times each compile and each call of a graph, while ``TORCHINDUCTOR_DECISIONS_DIR`` is set."""

from __future__ import annotations

import atexit
import collections
import functools
import os
import re
import statistics
import time
from typing import Any, TYPE_CHECKING

import torch

from .utils import counters, get_compilation_metrics


if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType

_CYCLES_A_SECOND = 3e9  # more than any GPU has
_FIRST_TIMED_ON_DEVICE = 8


def timing_runs(compile_frame: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the function that turns a frame into guarded code."""

    @functools.wraps(compile_frame)
    def call(code: CodeType, scope: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        kwargs["skip"] = kwargs.get("skip", 0) + 1  # in the stacks that are logged
        if not os.environ.get("TORCHINDUCTOR_DECISIONS_DIR"):
            return compile_frame(code, scope, *args, **kwargs)
        breaks, start = counters["graph_break"].copy(), time.perf_counter()
        result = compile_frame(code, scope, *args, **kwargs)
        seconds, number = time.perf_counter() - start, str(kwargs["compile_id"])
        # After a reset, numbers come again.
        metrics = {x.compile_id: x for x in get_compilation_metrics()}.get(number)
        about = {
            "name": code.co_name,
            "source": f"{code.co_filename}:{code.co_firstlineno}",
            "number": number,
        }
        if result.guarded_code is not None and metrics is not None:
            _write(
                kind="compile",
                seconds=seconds,
                ops=metrics.graph_op_count or 0,
                cause=_guard_in(metrics.recompile_reason),
                breaks=[*map(_gist, counters["graph_break"] - breaks)],
                **about,
            )
            for name in result.guarded_code.code.co_names:
                if name.startswith("__compiled_fn") and name in scope:
                    scope[name] = torch.compiler.disable(
                        _Timer(about).around(scope[name])
                    )
        return result

    return call


def _guard_in(cause: str | None) -> str | None:
    """Leave out the number before a failed guard, and the comment and the stack after it."""
    return cause and re.split(r"\s+# |\n", cause)[0].split(": ", 1)[-1]


def _gist(graph_break: str) -> str:
    text = graph_break.rpartition("Explanation:")[2]
    return text.strip().partition("\n")[0].removesuffix(".")


def _write(**record: Any) -> None:
    from torch._inductor import decisions

    decisions.append_to_directory([record])


class _Timer:
    """Its record is written at each power of two, since a server may be killed, and at the exit."""

    def __init__(self, about: dict[str, Any]) -> None:
        self.about, self.calls, self.last_start = about, 0, 0.0
        self.replayed = 0  # calls in which a CUDA graph was
        # The latest calls' seconds: inside, and from one start to the next.
        self.inside: collections.deque[float] = collections.deque(maxlen=256)
        self.periods: collections.deque[float] = collections.deque(maxlen=256)
        atexit.register(self.write)

    def around(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            self.calls += 1
            if self.calls == 1:
                on_gpu = any(getattr(x, "is_cuda", False) for x in args)
                trains = torch.is_grad_enabled() and any(
                    getattr(x, "requires_grad", False) for x in args
                )
                self.about |= {"on_gpu": on_gpu, "trains": trains, "on_device": None}
            replays = counters["cudagraphs"]["replays"]
            is_due = self.calls.bit_count() == 1
            if (
                is_due
                and self.about["on_gpu"]
                and self.calls >= _FIRST_TIMED_ON_DEVICE
                and not torch.cuda.is_current_stream_capturing()
            ):
                result, self.last_start = self._queued_ahead(lambda: graph(*args)), 0.0
            else:
                start = time.perf_counter()
                result = graph(*args)
                self.inside.append(time.perf_counter() - start)
                self.periods.extend([start - self.last_start] * bool(self.last_start))
                self.last_start = start
            self.replayed += counters["cudagraphs"]["replays"] > replays
            if is_due:
                self.write()
            return result

        return run

    def _queued_ahead(self, call: Callable[[], Any]) -> Any:
        """Hold the device back while the host launches, so that it never waits."""
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(
            int(min(statistics.median(self.inside or [0]), 1) * _CYCLES_A_SECOND)
        )
        begin.record()
        result = call()
        end.record()
        end.synchronize()
        self.about["on_device"] = begin.elapsed_time(end) / 1e3
        return result

    def write(self) -> None:
        if self.inside:
            period = statistics.median(self.periods) if self.periods else None
            _write(
                kind="calls",
                calls=self.calls,
                replayed=self.replayed,
                on_host=statistics.median(self.inside),
                period=period,
                **self.about,
            )

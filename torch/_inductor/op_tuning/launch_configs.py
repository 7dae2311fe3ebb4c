"""Has the launch configurations of a tuned op's kernels timed the way that its candidates were.

Inductor's benchmark records an event on each side of one launch. Where the host is slower than the
device, that measures the host, so a kernel could be configured one way in tuning, another in use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from ..virtualized import V

# In a node's meta, and in the inductor_meta of the kernels that it ends up in.
BACK_TO_BACK = "benchmark_back_to_back"

_BATCH_MILLISECONDS = 1.0
_MAX_LAUNCHES = 16
_SAMPLES = 3
_FIRST_WAIT_CYCLES, _LONGEST_WAIT_CYCLES = 1 << 20, 1 << 27


def mark(nodes: Iterable[Node]) -> None:
    for node in nodes:
        node.meta[BACK_TO_BACK] = True


def kernel_meta() -> dict[str, bool]:
    """For the kernel that the scheduler is generating, if it is generating one."""
    current = getattr(getattr(V.graph, "scheduler", None), "current_node", None)
    if current is None or getattr(current.get_device(), "type", None) != "cuda":
        return {}
    origins = (origin for part in current.get_nodes() if part.node for origin in part.node.origins)
    return {BACK_TO_BACK: True} if any(BACK_TO_BACK in node.meta for node in origins) else {}


def device_milliseconds(launch: Callable[[], object]) -> float | None:
    """The time of one among launches that are all queued before the first starts.

    None if it fails: Inductor's benchmark knows which failures only rule a configuration out.
    """
    try:
        launch()
    except RuntimeError:
        return None
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    fastest, launches, cycles, taken = math.inf, 1, _FIRST_WAIT_CYCLES, 0
    while taken <= _SAMPLES and cycles <= _LONGEST_WAIT_CYCLES:
        torch.cuda._sleep(cycles)
        start.record()
        for _ in range(launches):
            launch()
        end.record()
        host_was_late = start.query()
        end.synchronize()
        fastest = min(fastest, start.elapsed_time(end) / launches)
        if host_was_late:
            cycles *= 2
        else:
            taken += 1
            launches = min(_MAX_LAUNCHES, math.ceil(_BATCH_MILLISECONDS / max(fastest, 1e-3)))
    return fastest

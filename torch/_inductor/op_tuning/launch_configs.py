"""Has the launch configurations of a tuned op's kernels timed the way that its candidates were.

Inductor's benchmark records an event on each side of one launch. Where the host is slower than the
device, that measures the host, so a kernel could be configured one way in tuning, another in use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch.fx import Node

from ..virtualized import V
from .timing import queued_sampler

# In a node's meta, and in the inductor_meta of the kernels that it ends up in.
BACK_TO_BACK = "benchmark_back_to_back"

_SAMPLES = 3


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
    sample = queued_sampler(launch)
    return min(sample() for _ in range(_SAMPLES)) * 1e3

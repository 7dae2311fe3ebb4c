"""Has the launch configurations of a tuned op's kernels timed the way that its candidates were.

Inductor's benchmark records an event on each side of one launch. Where the host is slower than the
device, that measures the host, so a kernel could be configured one way in tuning, another in use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...virtualized import V
from .samplers import queued_sampler


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from torch.fx import Node


# In a node's meta, and in the inductor_meta of the kernels that it ends up in.
BACK_TO_BACK = "benchmark_back_to_back"

_SAMPLES = 3
# Each timed launch gets a copy of all that the kernel writes in place.
_LARGEST_COPY_BYTES = 64 << 20
_ONE_CONFIG = {
    "autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "deterministic": True,  # leaves one for a reduction
    "max_autotune": False,
    "max_autotune_pointwise": False,
}


def mark(nodes: Iterable[Node]) -> None:
    for node in nodes:
        node.meta[BACK_TO_BACK] = True


def kernel_meta() -> dict[str, bool]:
    """Return extra metadata for the kernel that the scheduler is generating."""
    current = getattr(getattr(V.graph, "scheduler", None), "current_node", None)
    if current is None or getattr(current.get_device(), "type", None) != "cuda":
        return {}
    origins = (
        origin
        for part in current.get_nodes()
        if part.node
        for origin in part.node.origins
    )
    if not any(BACK_TO_BACK in node.meta for node in origins):
        return {}
    outputs = current.get_outputs()
    if (
        _bytes(name for x in outputs for name in x.get_mutations())
        > _LARGEST_COPY_BYTES
    ):
        # This may be a KV cache that fills the card.
        return {BACK_TO_BACK: True, **_ONE_CONFIG}
    if _bytes(x.get_name() for x in outputs) > _LARGEST_COPY_BYTES:
        return {BACK_TO_BACK: True}
    # To save memory Inductor would keep the copy on the host, which takes longer than most kernels.
    return {BACK_TO_BACK: True, "optimize_mem": False}


def _bytes(names: Iterable[str]) -> int:
    buffers = map(V.graph.get_buffer, names)
    return sum(
        V.graph.sizevars.optimization_hint(x.get_numel()) * x.get_dtype().itemsize
        for x in buffers
        if x.has_tensor_output()
    )


def device_milliseconds(launch: Callable[[], object]) -> float | None:
    """Return the time of one launch, among many that are all queued first.

    None if it fails: Inductor's benchmark knows which failures only rule a configuration out.
    """
    try:
        launch()
    except RuntimeError:
        return None
    sample = queued_sampler(launch)
    return min(sample() for _ in range(_SAMPLES)) * 1e3

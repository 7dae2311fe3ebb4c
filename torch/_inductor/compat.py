"""What our part of Inductor does differently from one PyTorch release to the next."""

from __future__ import annotations

import contextlib
import math
from typing import Any, TYPE_CHECKING

import torch

from . import config, utils


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])

# Whether autotune_custom_op returns its choice without being asked to.
ALWAYS_RETURNS_CHOICE = _RELEASE >= (2, 12)
# Whether a config_generator may return nothing, to have the op run untuned.
ALLOWS_NO_CONFIGS = _RELEASE >= (2, 12)
# Whether CUDA graph trees take a partition with an opaque argument.
CAPTURES_OPAQUE_ARGUMENTS = _RELEASE >= (2, 12)
# Whether a capture makes the default generator raise in other threads.
CAPTURE_STOPS_ALL_DRAWS = _RELEASE < (2, 12)
# Whether direct replay has been tested on a GPU, so that a mode may turn it on.
HAS_TESTED_DIRECT_REPLAY = _RELEASE == (2, 11)


def unpartitioned() -> dict[str, Any]:
    """Arguments for a ``GraphLowering`` that is run directly, never from a CUDA graph."""
    plan = getattr(utils, "GraphPartitionPlan", None)
    return {"partition_plan": plan.no_partition()} if plan else {}


def set_config_patches(operation: Any, patches: dict[str, Any]) -> None:
    """Puts settings in force while the kernel that holds ``operation`` is generated."""
    if hasattr(operation, "set_config_patches"):
        operation.set_config_patches(dict(patches))
    else:
        operation.annotations["config_patches"] = patches


def config_patches_of(node_schedule: Sequence[Any]) -> dict[str, Any]:
    """For releases whose operations have no ``set_config_patches``."""
    operations = [entry.node for entry in node_schedule if hasattr(entry, "node")]
    found = [
        getattr(op, "annotations", {}).get("config_patches", {}) for op in operations
    ]
    return {key: value for patches in found for key, value in patches.items()}


def stock_replay_timer() -> Callable[[Callable[[], object]], float] | None:
    """Inductor's own CUDA-graph timer, in milliseconds."""
    from .runtime.benchmarking import benchmarker

    return getattr(benchmarker, "benchmark_gpu_with_cuda_graph", None)


def announce_current_stream() -> None:
    """Tell the ops on streams and events which stream is current, in releases that must."""
    if _RELEASE >= (2, 12):
        from .cudagraph_trees import _update_current_stream_external_object  # type: ignore[attr-defined]

        with _update_current_stream_external_object():
            pass


def recorded_sizes_limit() -> float:
    """Return for how many sets of sizes a graph may be recorded. The rest then run without."""
    limit = getattr(config.triton, "cudagraph_dynamic_shape_rerecord_limit", None)
    return math.inf if limit is None else limit


def own_device_state(wrapper: Any) -> contextlib.AbstractContextManager[None]:
    """Surround a subgraph's C++ code, in releases that track which streams are declared."""
    return getattr(wrapper, "_preserve_device_guard_state", contextlib.nullcontext)()


def has_two_wrappers(graph: Any) -> bool:
    """Return whether a first wrapper must run every kernel, to tune it for the exported one."""
    return bool(getattr(graph, "is_dual_wrapper_mode", False))

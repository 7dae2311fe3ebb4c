"""Puts a region's own Inductor settings in force, and in the cache keys."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch._higher_order_ops.region_options import NAME, OPTIONS, inherit_meta, settings_of
from torch.fx import GraphModule

from . import config, decisions
from .fingerprint import cache_key_part
from .region_report import count_calls, describe_regions

_Pass = TypeVar("_Pass", bound=Callable[..., Any])

# Read before a region is reached, after it is left, or once for the whole process.
_GLOBAL_SETTINGS = {
    *("cpp_wrapper", "fx_wrapper", "graph_partition", "custom_should_partition_ops"),
    *("force_disable_caches", "bundle_triton_into_fx_graph_cache", "compile_threads"),
    *("benchmark_harness", "wrap_inductor_compiled_regions", "keep_output_stride"),
    *("triton.autotune_at_compile_time", "triton.reorder_for_reducing_graph_partitions"),
    "fallback_random",
}
_GLOBAL_PREFIXES = (
    *("aot_inductor", "freezing", "fx_graph_", "trace.", "worker_", "cudagraph_"),
    *("triton.cudagraph_", "cpp_wrapper_"),
)


def in_force(body: GraphModule) -> AbstractContextManager[Any]:
    """Regions nest, so an inner one inherits the outer one's settings and overrides them."""
    return config.patch(settings_of(body.meta.get(OPTIONS)))


def under_region_settings(run_passes: _Pass) -> _Pass:
    """For the functions that run graph passes on a module and, recursively, its subgraphs."""

    @functools.wraps(run_passes)
    def run(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        with in_force(gm):
            result = run_passes(gm, *args, **kwargs)
        if isinstance(result, GraphModule):
            inherit_meta(result, gm)
        return result

    return run  # type: ignore[return-value]


def reduce_for_cache_key(options: Any) -> tuple[type[str], tuple[str]]:
    return str, (cache_key_part("a region's options", vars(options)),)


def settings_for_cache_key(options: Any) -> dict[str, str]:
    settings = settings_of(options)
    return {key: cache_key_part(f"a region's {key}", settings[key]) for key in settings}


def review(gm: GraphModule) -> list[dict[str, Any]]:
    """Refuses settings that a region cannot have, and describes each region for the record."""
    calls = count_calls(gm)
    for body in calls:
        for key, value in settings_of(body.meta.get(OPTIONS)).items():
            is_global = key in _GLOBAL_SETTINGS or key.startswith(_GLOBAL_PREFIXES)
            if is_global and value != getattr(config, key):
                raise ValueError(
                    f"The region {body.meta.get(NAME)} sets {key!r}, which can only apply to a "
                    f"whole graph. Pass it as torch.compile(..., options={{{key!r}: {value!r}}}) "
                    "instead."
                )
    return describe_regions(calls)


def record(regions: list[dict[str, Any]]) -> None:
    for region in regions:
        decisions.record("region", **region)

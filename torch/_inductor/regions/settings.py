"""Puts a region's own Inductor settings in force in the graph passes, and in the cache keys."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TYPE_CHECKING, TypeVar

from torch._higher_order_ops.regions.info import (
    inherit_info,
    own_settings,
    region_info,
    settings_in_force,
)
from torch._higher_order_ops.regions.options import SAFEGUARDS, settings_of
from torch._higher_order_ops.regions.phases import Phase, phase_of
from torch.compiler._cache_keys.self_contained import cache_key_part
from torch.fx import GraphModule
from torch.fx._analysis.values import graphs_in

from .. import config, decisions
from .report import count_calls, describe_regions


if TYPE_CHECKING:
    import torch
    from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions

_Pass = TypeVar("_Pass", bound=Callable[..., Any])


def under_region_settings(run_passes: _Pass) -> _Pass:
    """Decorate a function that runs graph passes on a module and, recursively, its subgraphs."""

    @functools.wraps(run_passes)
    def run(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        with settings_in_force(gm):
            result = run_passes(gm, *args, **kwargs)
        if isinstance(result, GraphModule):
            inherit_info(result, gm)
        return result

    return run  # type: ignore[return-value]


def with_safeguards(
    gm: torch.nn.Module, patches: dict[str, Any] | None
) -> dict[str, Any] | None:
    """Return a compile's settings, with those that guard the numerics of its inlined regions.

    They then hold for the whole graph. CUDA graphs are split around such a region instead.
    """
    kept = {
        key: value
        for graph in graphs_in(gm)
        for node in graph.graph.nodes
        for key, value in node.meta.get("custom", {}).get(SAFEGUARDS, {}).items()
        if key != "triton.cudagraphs"
        and (patches or {}).get(key, getattr(config, key)) != value
    }
    return {**(patches or {}), **kept} if kept else patches


def reduce_for_cache_key(
    options: NestedCompileRegionOptions,
) -> tuple[type[str], tuple[str]]:
    return str, (cache_key_part("a region's options", vars(options)),)


def settings_for_cache_key(
    options: NestedCompileRegionOptions | None,
) -> dict[str, str]:
    settings = settings_of(options)
    return {key: cache_key_part(f"a region's {key}", settings[key]) for key in settings}


def review(gm: GraphModule) -> list[dict[str, Any]]:
    """Report the settings that a region cannot have, and describe each region for the record."""
    calls = count_calls(gm)
    for body in calls:
        for key, value in own_settings(body).items():
            if value != getattr(config, key):
                _check_setting(region_info(body).name, key, value)
    return describe_regions(calls)


def _check_setting(name: str, key: str, value: object) -> None:
    phase = phase_of(key)
    fix = f"Pass it as torch.compile(..., options={{{key!r}: {value!r}}}) instead."
    if phase is Phase.WHOLE_GRAPH:
        raise ValueError(
            f"The region {name} sets {key!r}, which can only apply to a whole graph. {fix}"
        )
    # The C++ wrapper builds all kernels together.
    if phase is Phase.ELSEWHERE or (phase is Phase.LOADING and config.cpp_wrapper):
        warnings.warn(
            f"The region {name} sets {key!r}, which is read outside any region and so has no "
            f"effect there. {fix}",
            stacklevel=1,
        )


def record(regions: list[dict[str, Any]]) -> None:
    for region in regions:
        decisions.record("region", **region)

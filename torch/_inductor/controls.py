"""All that Inductor calls in every compile: our passes in their order, and our parts of its cache key.

A feature's modules are imported once it is in use.
"""

from __future__ import annotations

import functools
import re
from typing import Any, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.info import own_settings
from torch._higher_order_ops.regions.verify import verify_prepared
from torch.compiler._cache_keys.self_contained import cache_key_part
from torch.fx._analysis.passes import run_passes
from torch.utils._ordered_set import OrderedSet

from . import config
from .cudagraph_partition import rules, splits
from .fusion import padding, registry
from .fusion.ops import registry as tuned_ops


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.fx import GraphModule

    from .decisions import Record
    from .pattern_matcher import Match


def cache_key(gm: GraphModule | None) -> dict[str, Any]:
    """Return our parts of the graph caches' key. See Note [Users' code in cache keys]."""
    return {
        "partition rules": rules.cache_key(),
        "uncaptured nodes": rules.uncaptured_nodes(gm),
        "tuned ops": tuned_ops.cache_key(),
        # An outdated winner still computes what the matched code, which is in the key, does.
        "patterns": [
            cache_key_part(f"the pattern {x.options.name}", x, affects_results=False)
            for x in registry.from_users
        ],
        "built-in kernels": _load_builtins(gm)
        and sorted((k, x.version) for k, x in registry.builtins.items()),
    }


def before_autograd(gm: GraphModule, may_finish: bool) -> list[Any]:
    """Tune Dynamo's graph. ``_dynamo/graph_passes/passes.py`` has this pass's place."""
    from .fusion.training.passes import tune_with_gradients

    _load_builtins(gm)
    return tune_with_gradients(gm, may_finish)


def before_post_grad_passes(gm: GraphModule, is_inference: bool) -> list[Record]:
    """Run the passes over the functional graph, and return the records of their choices."""
    records: list[Record] = []

    def tune_patterns(gm: GraphModule) -> None:
        from .fusion import passes

        records.extend(passes.tune_patterns(gm, is_inference))

    run_passes(gm, [(tune_patterns, _load_builtins(gm) or registry.from_users)])
    return records


def before_lowering(gm: GraphModule, is_inference: bool, cpp_wrapper: bool) -> None:
    """Run the passes over the post-grad graph and its regions. See Note [Life of a region]."""
    from .cudagraph_partition.hoisting import hoist_split_ops
    from .regions.cpp_wrapper import separate_calls
    from .regions.host_counters import load_counters_from_tensors
    from .regions.invariants import hoist_counters, hoist_from_regions

    has_counters = (
        config.dynamic_counters and config.graph_partition and splits.captures_graphs()
    )
    hoist = functools.partial(hoist_from_regions, must_stay=splits.may_split)

    def fuse_low_rank_updates(gm: GraphModule) -> None:
        from .fusion import low_rank

        low_rank.fuse_low_rank_updates(gm)

    passes = [
        (load_counters_from_tensors, has_counters),
        (hoist_counters, has_counters and not is_inference),
        (hoist, config.hoist_from_regions and is_inference),
        (hoist_split_ops, True),
        (
            fuse_low_rank_updates,
            not (is_inference or cpp_wrapper) and _load_builtins(gm),
        ),
        (separate_calls, cpp_wrapper),
    ]
    run_passes(gm, passes)
    verify_prepared(gm)


def leaving_matches_unpadded(should_pad: Callable[..., bool]) -> Callable[..., bool]:
    """Decorate the decision to pad a matmul."""

    @functools.wraps(should_pad)
    def decide(match: Match, mat1: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
        _load_builtins(None)
        usual = functools.partial(should_pad, match, mat1, *args, **kwargs)
        return padding.should_pad(usual, match, mat1)

    return decide


def declare_kernels_in(source: str) -> None:
    """Declare the built-in kernels if generated code, which another process made, calls one."""
    names = re.findall(r"\binductor(?:\.|::)(\w+)(?:\.default|\")", source)
    if not all(hasattr(torch.ops.inductor, name) for name in OrderedSet(names)):
        from .kernel import fused

        fused.declare_all()


def _load_builtins(gm: GraphModule | None) -> bool:
    """Declare the built-in kernels, if the graph or one of its regions has them on."""
    bodies = gm.modules() if isinstance(gm, torch.nn.Module) else ()
    if config.builtin_candidates or any(
        own_settings(x).get("builtin_candidates") for x in bodies
    ):
        from .kernel import fused

        fused.declare_all()
        return True
    return False

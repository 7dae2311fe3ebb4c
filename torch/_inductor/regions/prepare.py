"""The passes over a graph's regions, between the post-grad passes and lowering.

See Note [Life of a region].
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch._higher_order_ops.regions.verify import verify_prepared

from .. import config
from ..cudagraph_partition.hoisting import hoist_split_ops
from ..cudagraph_partition.splits import captures_graphs
from .cpp_wrapper import separate_calls
from .host_counters import load_counters_from_tensors
from .invariants import hoist_from_regions


if TYPE_CHECKING:
    from torch.fx import GraphModule


def prepare_regions(gm: GraphModule, is_inference: bool, cpp_wrapper: bool) -> None:
    has_counters = (
        config.dynamic_counters and config.graph_partition and captures_graphs()
    )
    passes = (
        (load_counters_from_tensors, has_counters),
        (hoist_from_regions, config.hoist_from_regions and is_inference),
        (hoist_split_ops, True),
        (separate_calls, cpp_wrapper),
    )
    for run_pass, is_enabled in passes:
        if is_enabled:
            run_pass(gm)
    verify_prepared(gm)

"""The optional passes over a graph's regions, between the post-grad passes and lowering."""

from __future__ import annotations

from torch.fx import GraphModule

from .. import config
from ..cudagraph_partition.splits import captures_graphs
from .host_counters import load_counters_from_tensors
from .invariants import hoist_from_regions


def prepare_regions(gm: GraphModule, is_inference: bool) -> None:
    if config.dynamic_counters and config.graph_partition and captures_graphs():
        load_counters_from_tensors(gm)
    if config.hoist_from_regions and is_inference:
        hoist_from_regions(gm)

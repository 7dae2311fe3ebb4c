"""Says what was planned, and why a limit cannot be met."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from torch._higher_order_ops.regions.graphs import direct_calls
from torch._higher_order_ops.regions.info import region_info
from torch.fx._analysis.values import attribute_of

from ..regions.planned_calls import planned_call


if TYPE_CHECKING:
    from torch._inductor.memory_trace.dry_run import Usage
    from torch.fx import GraphModule

    from .plans import Plan
    from .sizes import Sizes


_MOST_POINTS = 400
_MOST_TENSORS = 5


def record_of(
    limit: int,
    plan: Plan,
    usage: Usage,
    basis: str,
    forward: GraphModule,
    sizes: Sizes,
    trains: bool,
) -> dict[str, Any]:
    stride = -(-len(usage.levels) // _MOST_POINTS)
    bodies = [
        (label, region_info(attribute_of(call.all_input_nodes[0])))
        for call in direct_calls(forward)
        if (label := planned_call(call))
    ]
    return {
        "kind": "memory",
        "graph": "training" if trains else "inference",
        "limit": limit,
        "peak": usage.peak,
        "basis": basis,
        "budget": plan.graph,
        "calls": [
            {"name": info.name, "budget": label.budget, "saved_bytes": info.saved_bytes}
            for label, info in bodies
        ],
        "sizes": [sizes(size) for size in sizes.open_ended],
        "largest": [
            {"what": what, "bytes": size}
            for what, size in usage.at_peak[:_MOST_TENSORS]
        ],
        "levels": [
            max(usage.levels[i : i + stride])
            for i in range(0, len(usage.levels), stride)
        ],
        "backward_from": usage.backward_from // stride,
    }


def describe_excess(limit: int, least: Usage) -> str:
    largest = [
        f"{what} ({size / 2**20:,.1f} MiB)"
        for what, size in least.at_peak[:_MOST_TENSORS]
    ]
    return (
        f"memory_limit is {limit:,} bytes, and the smallest limit that this step can meet is "
        f"{least.peak:,} bytes. Raise it, or use a smaller batch."
        + f" The largest at the peak: {'; '.join(largest)}."
        * bool(largest)
    )

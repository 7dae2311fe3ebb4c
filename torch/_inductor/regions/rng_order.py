"""Keeps a region's random ops in their place among its caller's, as ``fallback_random`` needs."""

from __future__ import annotations

import itertools

from torch.fx._analysis.effects import may_draw

from .. import config, ir
from ..virtualized import V
from .lowering import lowered


def preserve_rng_order() -> None:
    """Chain the random ops, or a fusion can pull one across a region that has another.

    Inductor's own ordering, where a base has it, does not look into regions. It also wraps
    each node in ``control_deps``, which would hide a call from the passes over regions.
    """
    if not config.fallback_random:
        return
    rng_ops = list(filter(_uses_rng, V.graph.operations))
    if any(isinstance(op, ir.InvokeSubgraph) for op in rng_ops):
        for earlier, later in itertools.pairwise(rng_ops):
            names = (buffer.get_name() for buffer in earlier.get_outputs())
            V.graph.additional_buffer_deps[later.get_operation_name()].update(names)


def _uses_rng(op: ir.Operation) -> bool:
    if isinstance(op, ir.InvokeSubgraph):
        return any(map(_uses_rng, lowered(op.subgraph).operations))
    return may_draw(getattr(op, "op_overload", None))

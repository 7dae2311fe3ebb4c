"""Keeps a region's random draws in their place among its caller's, as ``fallback_random`` needs."""

from __future__ import annotations

import itertools

import torch

from . import config, ir
from .virtualized import V


def order_draws() -> None:
    """Nothing else relates two draws, so a fusion can pull one across a region that makes one."""
    if not config.fallback_random:
        return
    draws = list(filter(_draws, V.graph.operations))
    if any(isinstance(op, ir.InvokeSubgraph) for op in draws):
        for earlier, later in itertools.pairwise(draws):
            names = (buffer.get_name() for buffer in earlier.get_outputs())
            V.graph.additional_buffer_deps[later.get_operation_name()].update(names)


def _draws(op: ir.Operation) -> bool:
    if isinstance(op, ir.InvokeSubgraph):
        return any(map(_draws, op.subgraph.graph.operations))
    tags = getattr(getattr(op, "op_overload", None), "tags", ())
    return torch.Tag.nondeterministic_seeded in tags

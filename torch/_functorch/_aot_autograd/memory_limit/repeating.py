"""Whether a forward may be run again to get back what it saved. See Note [The graphs of a step]."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch._ops import OpOverload
from torch.fx._analysis.effects import draws
from torch.fx._analysis.values import graphs_in, inputs_of, unbacked_symbols, value_of


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node

    from ..schemas import ViewAndMutationMeta

_OWN = "aten", "prims", "inductor"
_NUMBERS = torch.Tensor, torch.SymInt, torch.SymFloat, int, float


def _nodes(forward: GraphModule) -> list[Node]:
    return [node for gm in graphs_in(forward) for node in gm.graph.nodes]


def may_repeat(forward: GraphModule, metadata: ViewAndMutationMeta) -> bool:
    """Ranks that repeated other collectives would hang, and CUDA graphs keep their memory anyway."""
    nodes = _nodes(forward)
    return not (
        metadata.tokens
        or torch._inductor.config.triton.cudagraphs
        or any(
            x.mutates_data or x.mutates_metadata or x.mutates_storage_metadata
            for x in metadata.input_info
        )
        or not all(isinstance(value_of(node), _NUMBERS) for node in inputs_of(forward))
        or any("c10d" in getattr(node.target, "namespace", "") for node in nodes)
        or unbacked_symbols([*map(value_of, nodes)])
    )


def may_draw(forward: GraphModule) -> bool:
    """A custom op may draw without saying so."""
    ops = (x for node in _nodes(forward) for x in (node.target, *node.args[:1]))
    return any(map(draws, forward.graph.nodes)) or any(
        isinstance(op, OpOverload) and op.namespace not in _OWN for op in ops
    )

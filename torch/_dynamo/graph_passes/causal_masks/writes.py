"""Tells whether anything in Dynamo's graph may write to a tensor. See Note [Causal masks].

Version counters miss ``.data``, foreach ops, Triton kernels and some custom ops. So each node that
takes the tensor's memory counts as a write, unless it is known only to read it.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, TYPE_CHECKING

from torch.fx._analysis.effects import reads, subgraph_inputs, writes
from torch.fx._analysis.values import graphs_in, storages, value_of


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node


class Writes:
    def __init__(self, gm: GraphModule) -> None:
        self.result = gm.graph.output_node()
        self.readers: dict[object, list[Node]] = collections.defaultdict(list)
        self._written_by = functools.cache(_written_by)
        for node in (node for graph in graphs_in(gm) for node in graph.graph.nodes):
            for memory in reads(node):
                self.readers[memory].append(node)

    def writer_of(self, tensor: Any) -> Node | None:
        """Return a node that may write to the fake tensor, through any alias."""
        pending = list(storages(tensor))
        for memory in pending:
            for node in self.readers[memory]:
                if (inner := subgraph_inputs(node)) is not None:
                    # A body that is shared has the fake values of its first call.
                    own = (x for x in inner if memory in storages(value_of(inner[x])))
                    pending += storages([*map(value_of, own)]).difference(pending)
                elif node is not self.result and memory in self._written_by(node):
                    return node
        return None


def _written_by(node: Node) -> set[Any]:
    """Count a subgraph's results as written, since the caller's values of them show no aliases."""
    return reads(node) if node.op == "output" else writes(node, trusts_schemas=False)

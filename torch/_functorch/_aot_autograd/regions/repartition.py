"""Partitions one joint graph under several budgets, without repeating the work that they share.

That is Inductor's joint passes, and the minimum cuts with which each budget starts.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TYPE_CHECKING

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.utils._ordered_set import OrderedSet

from .planned_calls import copy_with_subgraphs, Halves


if TYPE_CHECKING:
    from torch._functorch.partitioners import MinCutOptions, NodeInfo
    from torch.fx import Graph, GraphModule, Node


_Solve = Callable[..., tuple[list["Node"], OrderedSet["Node"]]]

# For each problem, the names of the nodes that are saved, and of those that may not be recomputed.
_Cuts = dict[object, list[list[str]]]
_known_cuts: contextvars.ContextVar[_Cuts] = contextvars.ContextVar("known_cuts")


def remembering_cuts(solve: _Solve) -> _Solve:
    """Decorate the partitioner's solver. Outside a ``Repartitioner`` it remembers nothing."""

    @functools.wraps(solve)
    def run(
        joint_graph: Graph,
        node_info: NodeInfo,
        min_cut_options: MinCutOptions,
        dont_ban: OrderedSet[Node] | None = None,
    ) -> tuple[list[Node], OrderedSet[Node]]:
        if (cuts := _known_cuts.get(None)) is None or dont_ban is not None:
            return solve(joint_graph, node_info, min_cut_options, dont_ban)
        nodes = {node.name: node for node in joint_graph.nodes}
        key = (
            dataclasses.astuple(min_cut_options),
            tuple((name, node.meta.get("recompute")) for name, node in nodes.items()),
            tuple(node.name for node in node_info.inputs),
        )
        if key not in cuts:
            found = solve(joint_graph, node_info, min_cut_options)
            cuts[key] = [[node.name for node in part] for part in found]
        saved, banned = ([nodes[name] for name in part] for part in cuts[key])
        return saved, OrderedSet(banned)

    return run


class AfterJointPasses(CustomPartitionerFn):
    """A partitioner, in the form in which Inductor runs one after its joint passes."""

    def __init__(self, partitioner: Callable[..., Halves] | str) -> None:
        from torch._functorch import partitioners

        self.partitioner: Callable[..., Halves] = (
            getattr(partitioners, partitioner)
            if isinstance(partitioner, str)
            else partitioner
        )

    def __call__(self, gm: GraphModule, joint_inputs: Any, **kwargs: Any) -> Any:
        kwargs.pop("compiler", None)  # not in default_partition's signature
        return self.partitioner(gm, joint_inputs, **kwargs)

    def uuid(self) -> None:
        return None  # the cache keys hold the region's options and the limit instead


class Repartitioner:
    """Stands in for ``partition``. Every call must pass a copy of the same graph and arguments."""

    def __init__(self, partition: Callable[..., Halves]) -> None:
        self._partition = partition
        self._cuts: _Cuts = {}
        self._passed: tuple[GraphModule, Any, dict[str, Any]] | None = None

    def __call__(
        self,
        joint: GraphModule,
        *args: Any,
        mark: Callable[[GraphModule], None] = lambda joint: None,
        **kwargs: Any,
    ) -> Halves:
        """``mark`` may tag the nodes to save, just before the graph is cut."""
        from torch._functorch.partitioners import min_cut_rematerialization_partition
        from torch._inductor.compile_fx import partition_fn

        def cut(gm: GraphModule, inputs: Any, **options: Any) -> Halves:
            mark(gm)
            token = _known_cuts.set(self._cuts)
            try:
                return min_cut_rematerialization_partition(gm, inputs, **options)
            finally:
                _known_cuts.reset(token)

        def keep_and_cut(gm: GraphModule, inputs: Any, **options: Any) -> Halves:
            self._passed = copy_with_subgraphs(gm), inputs, options
            return cut(gm, inputs, **options)

        if self._passed is not None:
            gm, inputs, options = self._passed
            return cut(copy_with_subgraphs(gm), inputs, **options)
        if self._partition is partition_fn and config.custom_partitioner_fn is None:
            with config.patch(custom_partitioner_fn=AfterJointPasses(keep_and_cut)):
                return self._partition(joint, *args, **kwargs)
        mark(joint)
        return self._partition(joint, *args, **kwargs)

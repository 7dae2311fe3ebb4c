"""A part of a graph that a candidate may replace."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TYPE_CHECKING

from torch.fx import Node
from torch.fx._analysis import effects
from torch.fx._analysis.values import (
    holds_tensors,
    nodes_in,
    storages,
    value_key,
    value_of,
)
from torch.utils._ordered_set import OrderedSet

from ..cudagraph_partition import splits
from .skeleton import keeps_order


if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    import torch

    from ..pattern_matcher import Match
    from .skeleton import Skeleton


def _annotations(node: Node) -> dict[Any, Any]:
    """Leave out the marks that export puts on the ops of a decomposition."""
    return {
        key: value
        for key, value in (node.meta.get("custom") or {}).items()
        if not str(key).startswith("_torchdynamo_disable")
    }


@dataclass(eq=False)
class Site:
    """The code between some arguments and some results."""

    # Nodes and constants, by the names that candidates take them by.
    arguments: dict[str, Any]
    outputs: list[Node]
    # The new value of a written argument.
    writes: dict[str, Node] = field(default_factory=dict)
    # In Dynamo's graph, the casts of arguments that autocast makes.
    casts: dict[Node, torch.dtype] = field(default_factory=dict)

    @property
    def results(self) -> list[Node]:
        return [*self.outputs, *self.writes.values()]

    @property
    def given(self) -> OrderedSet[Node]:
        return OrderedSet(nodes_in(self.arguments))

    @cached_property
    def nodes(self) -> list[Node]:
        """Return the matched code, in the graph's order."""
        found: OrderedSet[Node] = OrderedSet()
        queue, given = self.results, self.given
        while queue:
            node = queue.pop()
            if node not in found and node not in given and holds_tensors(node):
                found.add(node)
                queue.extend(node.all_input_nodes)
        return sorted(found)

    @cached_property
    def sizes(self) -> list[Node]:
        """Return what the code reads besides its arguments, none of which holds a tensor."""
        read = OrderedSet(x for node in self.nodes for x in node.all_input_nodes)
        return list(read - self.given - OrderedSet(self.nodes))

    @cached_property
    def work(self) -> frozenset[Node]:
        """Return the nodes that this site and another cannot both replace."""
        return frozenset(
            n for n in self.nodes if n.all_input_nodes and not keeps_order(n)
        ) or frozenset(self.nodes)

    def is_read_by(self, inputs: Sequence[Node]) -> bool:
        """Return whether one of the inputs is computed from a result."""
        results, seen = OrderedSet(self.results), OrderedSet[Node]()
        queue, first = list(inputs), min(results)
        while queue:
            if (node := queue.pop()) in results:
                return True
            if node not in seen and node > first:
                seen.add(node)
                queue.extend(node.all_input_nodes)
        return False

    def obstacle(self) -> str | None:
        """Return why one call, where the last node is, could not stand for the nodes."""
        nodes = self.nodes
        if any(node.op not in ("call_function", "call_method") for node in nodes):
            return "it reads a tensor that is none of the pattern's arguments"
        if any(splits.may_split(node.target) for node in nodes):
            return "CUDA graphs may split at one of its ops"
        annotations = _annotations(max(self.work))
        if any(_annotations(x) != annotations for x in self.work):
            return "its ops have different annotations"
        if self.is_read_by(list(self.given)):
            return "one of its arguments is computed from one of its results"
        users = (
            user for node in self.results for user in node.users if user not in nodes
        )
        # Only a functional graph can be put in another order.
        if value_key(nodes[0]) != "val" and any(user < nodes[-1] for user in users):
            return "a result is used in the middle of it"
        memory, node = set(), nodes[0]  # noqa: set_linter
        while node is not nodes[-1].next:
            if node in nodes:
                memory |= effects.reads(node) | storages(value_of(node))
            if effects.reads(node) & memory and effects.writes(node) & memory:
                return "a tensor is written to in the middle of it"
            node = node.next
        return None

    def needed_elsewhere(self, match: Match, skeleton: Skeleton) -> Node | None:
        """Return a matched node whose value is used outside the match, and is none of its results."""
        matched = OrderedSet(match.nodes)
        for argument in self.given:
            if skeleton.node_for.get(argument) in matched:
                return argument
        nodes, kept = OrderedSet(self.nodes), self.given | OrderedSet(self.results)
        for node in reversed(nodes):
            # A constant, or a reshape of what stays, can stay too.
            is_free = any(
                n in kept or not n.all_input_nodes for n in skeleton.upstream(node)
            )
            if not is_free and any(
                user not in nodes and _is_live(user) for user in node.users
            ):
                return node
        return None


def _is_live(node: Node) -> bool:
    """Count all of Dynamo's nodes, since a method may write or register a hook."""
    return bool(node.users) or node.is_impure() or "val" not in node.meta


def largest(sites: Iterable[Site]) -> list[Site]:
    """Drop each of one pattern's sites that lies within another."""
    kept: list[Site] = []
    for site in sorted(sites, key=lambda site: -len(site.work)):
        if not any(site.work <= other.work for other in kept):
            kept.append(site)
    return sorted(kept, key=lambda site: max(site.results))

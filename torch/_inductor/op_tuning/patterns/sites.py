"""Finds the places in a graph where a pattern matches and its nodes can be replaced."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TYPE_CHECKING

import torch
from torch.fx import Node
from torch.utils._ordered_set import OrderedSet

from ...cudagraph_partition import splits
from ...pattern_matcher import Match, PatternExpr
from .expressions import STAYS
from .skeleton import holds_tensors, keeps_order, original, Skeleton


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


@dataclass(eq=False)
class Site:
    """The code between some arguments and some results."""

    # Nodes and constants, by the names that candidates take them by.
    arguments: dict[str, Any]
    outputs: list[Node]
    # The new value of a written argument.
    writes: dict[str, Node] = field(default_factory=dict)

    @property
    def results(self) -> list[Node]:
        return [*self.outputs, *self.writes.values()]

    @property
    def tensors(self) -> OrderedSet[Node]:
        return OrderedSet(
            value for value in self.arguments.values() if isinstance(value, Node)
        )

    @property
    def nodes(self) -> list[Node]:
        """Return the matched code, in the graph's order."""
        found: OrderedSet[Node] = OrderedSet()
        queue, tensors = self.results, self.tensors
        while queue:
            node = queue.pop()
            if node not in found and node not in tensors and holds_tensors(node):
                found.add(node)
                queue.extend(node.all_input_nodes)
        return sorted(found)

    @cached_property
    def work(self) -> frozenset[Node]:
        """Return the nodes that this site and another cannot both replace."""
        return frozenset(
            n for n in self.nodes if n.all_input_nodes and not keeps_order(n)
        )

    def reads_own_result(self) -> bool:
        results, seen = OrderedSet(self.results), OrderedSet[Node]()
        queue, first = list(self.tensors), min(results)
        while queue:
            node = queue.pop()
            if node in results:
                return True
            if node not in seen and node > first:
                seen.add(node)
                queue.extend(node.all_input_nodes)
        return False


class MustStay(Exception):
    """A node cannot be part of the match. The pattern is tried again with it as an input."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Pattern(abc.ABC):
    """What to look for in a graph."""

    name: str

    @abc.abstractmethod
    def find(self, skeleton: Skeleton) -> Iterable[Site]: ...

    # Makes the tuner's random inputs like real ones, in place, given all arguments by name.
    arrange: Any = None


class ExpressionPattern(Pattern):
    """A pattern that is written as an expression, so that it can have optional parts."""

    expression: PatternExpr

    @abc.abstractmethod
    def site(self, match: Match, root: Node, skeleton: Skeleton) -> Site | None:
        """Name the arguments and results of a match, or refuse it. May raise ``MustStay``."""

    def find(self, skeleton: Skeleton) -> Iterator[Site]:
        for node in skeleton.graph.nodes:
            if site := self._largest_site(node, skeleton):
                yield site

    def _largest_site(self, root: Node, skeleton: Skeleton) -> Site | None:
        match = self.expression.match(root)
        if not isinstance(match, Match):
            return None
        try:
            site = self.site(match, original(root), skeleton)
            if (
                site is None
                or (needed := needed_elsewhere(site, match, skeleton)) is None
            ):
                return site
        except MustStay as error:
            needed = error.node
        staying = skeleton.node_for[needed]
        if STAYS in staying.meta:
            return None
        staying.meta[STAYS] = True
        try:
            return self._largest_site(root, skeleton)
        finally:
            del staying.meta[STAYS]


def needed_elsewhere(site: Site, match: Match, skeleton: Skeleton) -> Node | None:
    """Return a matched node whose value is used outside the match, and is none of its results."""
    matched = OrderedSet(match.nodes)
    for argument in site.tensors:
        if skeleton.node_for[argument] in matched:
            return argument
    nodes, kept = OrderedSet(site.nodes), site.tensors | OrderedSet(site.results)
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
    return bool(node.users) or node.is_impure()


def largest(sites: Iterable[Site]) -> list[Site]:
    """Drop each of one pattern's sites that lies within another."""
    kept: list[Site] = []
    for site in sorted(sites, key=lambda site: -len(site.work)):
        if not any(site.work <= other.work for other in kept):
            kept.append(site)
    return sorted(kept, key=lambda site: max(site.results))


def obstacle(site: Site) -> str | None:
    """Return why the site's nodes cannot be replaced by one call."""
    nodes = site.nodes
    if any(node.op != "call_function" for node in nodes):
        return "it reads a tensor that is none of the pattern's arguments"
    if any(splits.may_split(node.target) for node in nodes):
        return "CUDA graphs may split at one of its ops"
    if any(
        node.meta.get("custom") != max(site.work).meta.get("custom")
        for node in site.work
    ):
        return "its ops have different annotations"
    if site.reads_own_result():
        return "one of its arguments is computed from one of its results"
    node = nodes[0]
    while node is not nodes[-1]:
        if (
            isinstance(node.target, torch._ops.OpOverload)
            and node.target._schema.is_mutable
        ):
            return "a tensor is written to in the middle of it"
        node = node.next
    return None

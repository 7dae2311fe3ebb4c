"""Tunes the sites of a graph, and splices the winners in. See Note [Pattern autotuning]."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Protocol, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch.fx import Graph, GraphModule, Node
from torch.fx._analysis.splicing import insert_graph, replace_uses
from torch.fx._analysis.values import source_line, value_of
from torch.utils._ordered_set import OrderedSet

from .. import compat, decisions
from ..graph import GraphLowering
from ..op_tuning.tuner import tune
from ..pattern_matcher import stable_topological_sort
from ..virtualized import V
from . import registry
from .expressions import keeping
from .site import largest, Site


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence

    from ..op_tuning.options import Registration
    from ..op_tuning.problem import Problem
    from ..op_tuning.tracing import Implementation
    from .declaration import Declaration
    from .skeleton import Skeleton


log = logging.getLogger(__name__)


class Declined(Exception):
    """A site stays as it is. The message says why."""


class SiteCall(Protocol):
    """A site as the call of an op. Making one, like each method, may raise ``Declined``."""

    inputs: list[Node]
    problem: Problem

    def replacement(
        self, winner: Implementation, inputs: Sequence[Node]
    ) -> GraphModule | None:
        """Return the graph to put in the site's place, or None if the site holds the winner."""


def host_graph(is_inference: bool) -> GraphLowering:
    """Return a graph to lower the tuner's probes in, before the real one exists."""
    empty = Graph()
    empty.output(())
    return GraphLowering(
        GraphModule({}, empty),
        example_inputs=[],
        shape_env=V.fake_mode.shape_env,
        is_inference=is_inference,
        **compat.unpartitioned(),
    )


def builtin_sites(
    skeleton: Skeleton, has_backward: bool
) -> Iterator[tuple[Registration, Site]]:
    """Yield the matches of the built-in kernels, and record the near misses."""
    found = []
    for builtin in registry.builtins_in_force():
        if builtin.kernel.has_backward == has_backward:
            sites, misses = builtin.find(skeleton)
            found += [(builtin, site) for site in sites]
            for node, cause in misses:
                note_unchanged(builtin.options, node, cause)
    found = _without_clashes(found, skeleton)
    # A match sees through casts, but must read what another one returns, and nothing inside that.
    results = {
        x: y for _, site in found for y in site.outputs for x in skeleton.upstream(y)
    }
    for builtin, site in found:
        arguments = pytree.tree_map_only(
            Node, lambda x: results.get(x, x), site.arguments
        )
        yield builtin.options, dataclasses.replace(site, arguments=arguments)


def _without_clashes(
    found: Sequence[tuple[Declaration, Site]], skeleton: Skeleton
) -> list[tuple[Declaration, Site]]:
    """Match the smaller of two sites again, without the nodes that both want, such as one sum.

    A site that lies wholly within another is kept, and competes with it.
    """
    taken: list[Site] = []
    instead: dict[Site, list[Site]] = {}
    for builtin, site in sorted(found, key=lambda x: -len(x[1].work)):
        wanted = (
            x
            for other in taken
            if not site.work <= other.work
            for x in site.work & other.work
        )
        instead[site] = [site]
        if shared := OrderedSet(map(skeleton.node_for.__getitem__, wanted)):
            with keeping(shared):
                smaller = [
                    builtin.site_at(skeleton.node_for[x], skeleton)
                    for x in sorted(site.work)
                ]
            instead[site] = largest(
                x for x in smaller if isinstance(x, Site) and x.work <= site.work
            )
        taken += instead[site]
    return [(builtin, own) for builtin, site in found for own in instead[site]]


def note_unchanged(options: Registration, node: Node, cause: str) -> None:
    log.info("Not tuning %s, because %s", options.name, cause)
    fields = {"name": options.name, "source": source_line(node), "cause": cause}
    if options.builtin and not any(
        fields.items() <= x.items() for x in decisions.recorded(V.graph)
    ):
        decisions.record("unchanged", **fields)


def replace_winners(
    graph: Graph,
    found: Iterable[tuple[Registration, Site]],
    as_call: Callable[[Registration, Site], SiteCall],
) -> bool:
    """Return whether the graph has changed. Of two sites that overlap, the one that gains more goes."""
    tuned = []
    for options, site in found:
        try:
            if cause := site.obstacle():
                raise Declined(cause)
            if decision := tune((call := as_call(options, site)).problem):
                tuned.append((options, site, call, decision))
        except Declined as reason:
            note_unchanged(options, site.nodes[-1], str(reason))
    taken: OrderedSet[Node] = OrderedSet()
    replaced: dict[Node, Any] = {}
    for options, site, call, decision in sorted(tuned, key=lambda x: -x[3].choice.gain):
        inputs = [replaced.get(node, node) for node in call.inputs]
        if options.builtin and taken.issuperset(site.work):
            continue
        try:
            if not taken.isdisjoint(site.work):
                raise Declined("it gives way to a match that gains more")
            if gm := call.replacement(decision.choice.implementation, inputs):
                if site.is_read_by(inputs):
                    raise Declined("one of its arguments is computed from its results")
                replaced |= _splice(
                    site, gm, dict(zip(call.inputs, inputs, strict=True)), inputs
                )
                taken.update(site.nodes)
            decision.count_call()
        except Declined as reason:
            note_unchanged(options, site.nodes[-1], str(reason))
    for node in sorted(taken | OrderedSet(replaced), reverse=True):
        if not node.users:
            graph.erase_node(node)
    return bool(taken)


def _splice(
    site: Site, gm: GraphModule, now: dict[Node, Node], inputs: Sequence[Node]
) -> dict[Node, Any]:
    """Put a graph in the site's place, and return what stands for each result."""
    flat, updates = insert_graph(gm, inputs, max(site.results))
    results, remaining = {}, iter(flat)
    for output in site.outputs:
        results[output] = pytree.tree_map_only(
            torch.Tensor, lambda _: next(remaining), value_of(output)
        )
    for name, value in site.writes.items():
        results[value] = updates.get(written := now[site.arguments[name]], written)
    for old, new in results.items():
        results = results | replace_uses(old, new)
    if len(site.results) > 1:
        # The first may be read before the last one's arguments are made.
        stable_topological_sort(site.nodes[0].graph)
    return results

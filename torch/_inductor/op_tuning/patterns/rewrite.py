"""The graph pass: tunes each match, and puts the winners in. See Note [Pattern autotuning]."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.graphs import calls_in, outputs_of
from torch._higher_order_ops.regions.info import settings_in_force
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph_module import _get_attr
from torch.utils._ordered_set import OrderedSet

from ... import compat, config, decisions
from ...cudagraph_partition import splits
from ...graph import GraphLowering
from ...pattern_matcher import stable_topological_sort
from ...virtualized import V
from .. import launch_configs
from ..candidates import THE_OP
from ..lowering import obstacle as call_obstacle
from ..lowering import record_choice
from ..registry import SETTINGS
from ..sizes import dispatch_of, guard_on_range, Point
from . import padding, registry, sites
from .sites import Site
from .skeleton import same_size, Skeleton
from .tuning import copy_node, gain, SiteCall, SiteTuner


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..tuner import Choice


log = logging.getLogger(__name__)
aten = torch.ops.aten


@dataclass(frozen=True)
class _Tuned:
    site_call: SiteCall
    choice: Choice
    record: decisions.Record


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


class Rewriter:
    def __init__(self, is_inference: bool) -> None:
        self.host = host_graph(is_inference)
        self.choices: dict[object, tuple[Choice, decisions.Record] | None] = {}
        self.matches: dict[str, int] = {}

    def run(self, gm: GraphModule) -> list[decisions.Record]:
        with V.set_graph_handler(self.host), padding.padding_candidates():
            self._visit(gm, OrderedSet())
        for name, count in self.matches.items():
            if not count:
                log.info("The pattern %s matched nothing in this graph", name)
        return decisions.recorded(self.host)

    def _visit(self, gm: GraphModule, seen: OrderedSet[GraphModule]) -> None:
        seen.add(gm)
        with settings_in_force(gm):
            for _, body in calls_in(gm):
                if body not in seen:
                    self._visit(body, seen)
            with contextlib.ExitStack() as stack:
                if config.builtin_candidates:
                    from ...kernel.candidates import builtin_patterns

                    stack.enter_context(builtin_patterns())
                self._rewrite(gm)

    def _rewrite(self, gm: GraphModule) -> None:
        skeleton = Skeleton(gm.graph)
        tuned = [
            t
            for handle in registry.registered()
            for t in self._tune_all(handle, skeleton)
        ]
        tuned.sort(key=lambda t: -gain(t.choice.outcomes, t.choice.implementation.name))
        taken: OrderedSet[Node] = OrderedSet()
        replaced: dict[Node, Node] = {}
        for entry in tuned:
            site, winner = entry.site_call.site, entry.choice.implementation
            if site.work & taken:
                log.info(
                    "A match of %s gives way to one that gains more",
                    entry.record["name"],
                )
                continue
            if winner.name != THE_OP or any(
                padding.POSTPONED in node.meta for node in site.work
            ):
                inputs = [replaced.get(node, node) for node in entry.site_call.inputs]
                now = Site(
                    dict(zip(map(str, inputs), inputs, strict=True)), site.results
                )
                if now.reads_own_result() or misreads_storage(
                    winner.simplified, inputs
                ):
                    log.info(
                        "A match of %s cannot be replaced in its place",
                        entry.record["name"],
                    )
                    continue
                new = splice(
                    entry.site_call, winner.simplified, inputs, winner.config_patches
                )
                replaced |= dict(zip(site.results, new, strict=True))
                taken |= site.work
            entry.record["calls"] += 1
        if replaced:
            gm.graph.eliminate_dead_code()
            gm.recompile()

    def _tune_all(
        self, handle: registry.PatternHandle, skeleton: Skeleton
    ) -> Iterator[_Tuned]:
        name = handle.options.name
        found = sites.largest(handle.pattern.find(skeleton))
        self.matches[name] = self.matches.get(name, 0) + len(found)
        for site in found:
            if (cause := sites.obstacle(site)) is None:
                site_call = SiteCall(site, handle.pattern.name)
                cause = call_obstacle(site_call.inputs, site.nodes, site_call.as_found)
            if cause:
                log.info("Not tuning a match of %s, because %s", name, cause)
                continue
            call, replayed = site_call.call, splits.is_captured(site.nodes[0])
            sizes = [getattr(value, "shape", value) for value in call.inputs]
            code = site_call.matched_code.digest
            key = (
                name,
                handle.pattern,
                handle.options.configs,
                Point().describe(call),
                repr(sizes),
                code,
                replayed,
            )
            if key not in self.choices:
                self.choices[key] = self._tune(handle, site_call, replayed)
            if chosen := self.choices[key]:
                yield _Tuned(site_call, *chosen)

    def _tune(
        self, handle: registry.PatternHandle, site_call: SiteCall, replayed: bool
    ) -> tuple[Choice, decisions.Record] | None:
        options = dataclasses.replace(handle.options, op=site_call.call.op)
        if not (entrants := site_call.candidates(options)):
            return None
        # The code around a call would compute other inputs than those that the pattern arranges.
        node = None if handle.pattern.arrange else _as_one_call(site_call)
        first = options.configs[0].decomposition if options.configs else None
        arrange = handle.pattern.arrange
        tuner = SiteTuner(
            *(
                options,
                site_call.call,
                entrants,
                node,
                first,
                replayed,
                site_call.matched_code,
            ),
            arrange=arrange and (lambda inputs: arrange(site_call.named(inputs))),
            is_builtin=isinstance(handle.pattern, sites.ExpressionPattern),
        )
        dispatch = dispatch_of(options, picks_at_run_time=False)
        point = guard_on_range(site_call.call, dispatch, first) if dispatch else Point()
        choice = tuner.choose(point)
        return choice, record_choice(tuner, point, choice)


def _as_one_call(site_call: SiteCall) -> Node:
    """Return the site's call in a copy of its graph, to show the tuner what is around it."""
    site, graph, env = site_call.site, Graph(), {}  # type: ignore[var-annotated]
    graph.output(graph.graph_copy(site.results[0].graph, env))
    outline, start = site_call.call.as_graph().graph, env[site.nodes[-1]].next
    inputs = [env[node] for node in site_call.inputs]
    with graph.inserting_before(start):
        outputs = graph.graph_copy(
            outline,
            dict(zip(outline.find_nodes(op="placeholder"), inputs, strict=True)),
        )
    written = [env[site.arguments[name]] for name in site.writes]
    for old, new in zip(site.results, [*outputs, *written], strict=True):  # type: ignore[misc]
        env[old].replace_all_uses_with(new)
    _erase([env[node] for node in site.nodes])
    stable_topological_sort(graph)
    return graph.find_nodes(op="call_function", target=site_call.call.op)[0]


def copy_winner(
    winner: GraphModule, inputs: Sequence[Node], last: Node, settings: object
) -> tuple[list[Node], dict[Node, Node]]:
    """Copy a candidate's graph after ``last``. Return its results, and new values of its inputs."""
    graph, owner = last.graph, last.graph.owning_module
    placeholders = winner.graph.find_nodes(op="placeholder")
    env, updates = dict(zip(placeholders, inputs, strict=True)), {}
    with graph.inserting_before(last.next):
        for node in winner.graph.nodes:
            if node.target is aten.copy_.default and node.args[0] in placeholders:
                updates[env[node.args[0]]] = env[node] = env[node.args[1]]
            elif node.op == "get_attr":
                name = next(
                    s
                    for n in itertools.count()
                    if not hasattr(owner, s := f"tuned_{n}")
                )
                setattr(owner, name, _get_attr(winner, node.target))
                env[node] = graph.get_attr(name)
                env[node].meta.update(node.meta)
            elif node.op == "call_function":
                env[node] = copy = copy_node(node, graph, env.__getitem__)
                copy.meta |= {
                    k: last.meta[k] for k in ("stack_trace", "custom") if k in last.meta
                }
                launch_configs.mark([copy])
                if settings:
                    copy.meta[SETTINGS] = settings
    return [env[node] for node in outputs_of(winner)], updates


def splice(
    site_call: SiteCall, winner: GraphModule, inputs: Sequence[Node], settings: object
) -> list[Node]:
    """Put a candidate's graph in the site's place, and return the nodes of its results."""
    site = site_call.site
    results, updates = copy_winner(winner, inputs, max(site.results), settings)
    input_for = dict(zip(site_call.inputs, inputs, strict=True))
    written = [input_for[site.arguments[name]] for name in site.writes]
    results += [updates.get(node, node) for node in written]
    for old, new in zip(site.results, results, strict=True):
        old.replace_all_uses_with(new)
    if len(results) > 1:
        # The first may be read before the last one's arguments are made.
        stable_topological_sort(results[0].graph)
    return results


def _erase(nodes: Sequence[Node]) -> None:
    for node in reversed(nodes):
        if not node.users:
            node.graph.erase_node(node)


def misreads_storage(winner: GraphModule, inputs: Sequence[Node]) -> bool:
    """Return whether the winner would read the wrong part of an input's storage.

    A candidate is traced on tensors that start their storage, which a slice may not.
    """
    tensors = [
        node.meta["val"]
        for node in inputs
        if isinstance(node.meta["val"], torch.Tensor)
    ]
    return not all(same_size(tensor.storage_offset(), 0) for tensor in tensors) and any(
        "as_strided" in str(node.target)
        or any(k.endswith("_storage_offset") for k in node.kwargs)
        for node in winner.graph.nodes
    )

"""The pass over Dynamo's graph. See Note [Tuning with gradients]."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING

import torch
from torch._higher_order_ops.flat_apply import flat_apply
from torch._higher_order_ops.regions.ambient import AmbientState
from torch.compiler._cache_keys.fingerprint import is_library
from torch.fx._analysis.arguments import arguments_of
from torch.fx._analysis.values import graphs_in, tensors_in, value_of

from ... import config, decisions
from ...debug import DebugContext
from ...virtualized import V
from .. import registry
from ..driver import builtin_sites, Declined, host_graph, replace_winners
from ..skeleton import Skeleton
from .finders import op_sites, pattern_sites
from .joint import JointCall
from .returned_logits import detach_returned_logits
from .running import follow_states, States, without_autocast


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node

    from ...op_tuning.options import Registration
    from ..site import Site
    from .returned_logits import Finish


def tune_with_gradients(gm: GraphModule, may_finish: bool) -> list[Finish]:
    """Replace each site by its winner. Return what the graph's results must go through, if it may.

    Inductor's settings, Dynamo's fake mode and the state at the graph's start are in force.
    """
    nodes = [node for graph in graphs_in(gm) for node in graph.graph.nodes]
    trains = any(
        x.requires_grad and not x.is_leaf for x in tensors_in([*map(value_of, nodes)])
    )
    has_other_derivatives = any(map(_needs_other_derivatives, nodes))
    unseen = [*filter(_may_differentiate, gm.graph.nodes)]
    states: dict[GraphModule, States] = {}
    with AmbientState.current().restored():
        follow_states(gm, states)

    def as_call(graph: GraphModule, options: Registration, site: Site) -> JointCall:
        if has_other_derivatives or (
            unseen and (graph is not gm or site.nodes[-1] < unseen[-1])
        ):
            raise Declined("the graph may take second or forward-mode derivatives")
        return JointCall(options, site, states[graph])

    finishes = []
    if any(x.name == "chunked_loss" for x in registry.builtins_in_force()):
        may_attach = may_finish and not (has_other_derivatives or unseen)
        finishes = detach_returned_logits(gm.graph, states[gm], may_attach)
        gm.recompile()
    host = host_graph(is_inference=False)
    with V.set_graph_handler(host), DebugContext(), without_autocast():
        for graph, own in states.items():
            found: list[tuple[Registration, Site]] = []
            if config.builtin_candidates:
                found += builtin_sites(Skeleton(graph.graph), has_backward=True)
            if config.tune_with_gradients and trains:
                found += op_sites(graph)
                if not has_other_derivatives:
                    found += pattern_sites(graph, own)
            trained = [
                (options, site)
                for options, site in found
                if options.builtin
                or any(
                    x.requires_grad for x in tensors_in([*map(value_of, site.results)])
                )
            ]
            if replace_winners(graph.graph, trained, functools.partial(as_call, graph)):
                graph.recompile()
    decisions.publish_for(host)
    return finishes


def _needs_other_derivatives(node: Node) -> bool:
    """Return whether the node starts forward-mode derivatives, or allows second ones.

    A candidate is only checked for first derivatives in reverse mode.
    """
    if node.target in (torch.autograd.grad, torch.autograd.backward):
        return arguments_of(node)["create_graph"] is not False
    return node.target is torch._C._enter_dual_level


def _may_differentiate(node: Node) -> bool:
    """Return whether it runs code that Dynamo has not seen, on what may be a result and its input."""
    is_unseen = node.target is flat_apply or (
        inspect.isfunction(node.target) and not is_library(node.target.__module__)
    )
    values = tensors_in([*map(value_of, node.all_input_nodes)]) if is_unseen else ()
    return sum(x.requires_grad for x in values) > 1

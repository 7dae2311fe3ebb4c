"""The passes that bring the sites of an ATen graph to the driver."""

from __future__ import annotations

import logging
from collections import Counter
from typing import TYPE_CHECKING

from torch._higher_order_ops.regions.graphs import calls_in
from torch._higher_order_ops.regions.info import settings_in_force
from torch._ops import OpOverload
from torch.fx._analysis.arguments import arguments_of
from torch.fx._analysis.effects import written_arguments
from torch.fx._analysis.values import holds_tensors
from torch.utils._ordered_set import OrderedSet

from .. import config, decisions
from ..fx_passes.post_grad import remove_assert_ops
from ..op_tuning import sizes
from ..op_tuning.marks import registration_for
from ..virtualized import V
from . import padding, registry
from .driver import builtin_sites, host_graph, replace_winners
from .site import largest, Site
from .site_calls import OpCall, PatternCall
from .skeleton import merge_equal_slices, Skeleton


if TYPE_CHECKING:
    from torch.fx import Graph, GraphModule

    from ..op_tuning.options import Registration


log = logging.getLogger(__name__)


def tune_patterns(gm: GraphModule, is_inference: bool) -> list[decisions.Record]:
    """Replace matched code by faster candidates, and return the records of the choices."""
    host, seen = host_graph(is_inference), OrderedSet([gm])
    matches = Counter[registry.PatternHandle]()
    # A stored result names a pattern by its function.
    names = {id(x.options): x.pattern.name for x in registry.from_users}

    def as_call(options: Registration, site: Site) -> PatternCall:
        return PatternCall(options, site, names.get(id(options), options.name))

    def visit(module: GraphModule) -> None:
        with settings_in_force(module):
            for _, body in calls_in(module):
                if body not in seen:
                    seen.add(body)
                    visit(body)
            if config.builtin_candidates:
                remove_assert_ops(module.graph)  # export puts one before each cast
                merge_equal_slices(module.graph)
            skeleton, found = Skeleton(module.graph), []
            for handle in registry.from_users:
                matches[handle] += len(sites := largest(handle.pattern.find(skeleton)))
                found += [(handle.options, site) for site in sites]
            found += builtin_sites(skeleton, has_backward=False)
            if replace_winners(module.graph, found, as_call):
                module.graph.eliminate_dead_code()
                module.recompile()

    with V.set_graph_handler(host), padding.padding_candidates():
        visit(gm)
    for handle in registry.from_users:
        if not matches[handle]:
            log.info(
                "The pattern %s matched nothing in this graph", handle.options.name
            )
    return decisions.recorded(host)


def tune_custom_ops(graph: Graph, size: int | None = None) -> None:
    """Replace the calls of tuned ops in a post-grad graph by their winners' ATen ops.

    Later passes then see those. An op that writes to an argument, has ``split_points`` or may
    split CUDA graphs stays, and is tuned when it is lowered.

    Args:
        graph: as ``post_grad_custom_pre_pass`` or ``post_grad_custom_post_pass`` gets it.
        size: the value at which dynamic sizes are timed for the rest of this compile, such as the
            end of the range that it serves. By default that is the value they were traced with.
    """
    sizes.time_dynamic_sizes_at(size)
    found = [
        (options, Site(arguments_of(node), [node]))
        for node in filter(holds_tensors, graph.nodes)
        if isinstance(node.target, OpOverload) and not written_arguments(node.target)
        if (options := registration_for(node.target)) and not options.dispatch
    ]
    # The candidates' compiles must not enter the pass that is calling this.
    no_passes = config.patch(
        post_grad_custom_pre_pass=None, post_grad_custom_post_pass=None
    )
    with V.set_graph_handler(host := host_graph(is_inference=True)), no_passes:
        replace_winners(graph, found, OpCall)
    decisions.publish_for(host)

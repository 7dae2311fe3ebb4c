"""Finds what users have registered in one of Dynamo's graphs. See Note [Tuning with gradients]."""

from __future__ import annotations

import logging
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._analysis.arguments import bind
from torch.fx._analysis.effects import writes
from torch.fx._analysis.errors import report_if_internal
from torch.fx._analysis.functional import run_with_writes_last
from torch.fx._analysis.layouts import empty_like
from torch.fx._analysis.values import (
    inputs_of,
    nodes_in,
    outputs_of,
    unbacked_symbols,
    value_of,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from ... import config
from ...cudagraph_partition import splits
from ...decomposition import select_decomp_table
from ...op_tuning.marks import registration_for
from ...op_tuning.tracing import simplify
from ...virtualized import V
from .. import registry
from ..site import largest, Site
from ..skeleton import Skeleton
from ..spelling import CAST
from .running import as_function, States


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch.fx import GraphModule, Node

    from ...op_tuning.options import Registration


log = logging.getLogger(__name__)


def _can_check_gradients(options: Registration) -> bool:
    """Return whether the op can be tuned together with its backward.

    A user's checker knows only forward's results, and a choice by size is made in
    lowering.
    """
    return options.accuracy.check is True and options.dispatch is None


def op_sites(gm: GraphModule) -> Iterator[tuple[Registration, Site]]:
    for node in gm.graph.nodes:
        op = node.target
        if isinstance(op, OpOverloadPacket) and len(names := op.overloads()) == 1:
            op = getattr(op, names[0])
        if isinstance(op, OpOverload) and (options := registration_for(op)):
            if _can_check_gradients(options) and not splits.may_split(op):
                yield options, Site(bind(op, node.args, node.kwargs), [node])


def pattern_sites(
    gm: GraphModule, states: States
) -> Iterator[tuple[Registration, Site]]:
    """Yield the matches of registered patterns.

    Patterns match ATen ops. A match counts if it starts and ends where Dynamo's nodes
    do.
    """
    handles = [
        handle for handle in registry.from_users if _can_check_gradients(handle.options)
    ]
    if not handles or (traced := _in_aten_ops(gm, states)) is None:
        return
    skeleton, origins = traced
    for handle in handles:
        for found in largest(handle.pattern.find(skeleton)):
            casts: dict[Node, Any] = {
                n: n.args[0]
                for n in found.given
                if n.target is CAST and n not in origins
            }
            given = {node: origins.get(casts.get(node, node)) for node in found.given}
            results = [*map(origins.get, found.outputs)]
            if all([*given.values(), *results]) and not (
                found.writes or found.obstacle()
            ):
                yield (
                    handle.options,
                    Site(
                        {name: given.get(x, x) for name, x in found.arguments.items()},
                        cast("list[Node]", results),
                        casts={
                            cast("Node", given[node]): value_of(node).dtype
                            for node in casts
                        },
                    ),
                )


def _in_aten_ops(
    gm: GraphModule, states: States
) -> tuple[Skeleton, dict[Node, Node]] | None:
    """Trace the pure nodes. Also map each traced node to the first of them with its value."""
    pure = dict.fromkeys(filter(_is_pure, gm.graph.nodes))
    inputs = [
        n
        for n in dict.fromkeys(nodes_in([n.all_input_nodes for n in pure]))
        if n not in pure
    ]
    results = [node for node in pure if torch.is_tensor(value_of(node))]
    if not results:
        return None
    run = as_function([*pure], inputs, results, states)
    try:
        with (
            V.fake_mode,
            V.fake_mode.shape_env.suppress_guards(),
            enable_python_dispatcher(),
        ):
            with torch.no_grad(), config.patch(shape_padding=False):
                trace = make_fx(
                    lambda *values: run_with_writes_last(
                        lambda *own: run(own), *values
                    ),
                    select_decomp_table(),
                )(*empty_like([*map(value_of, inputs)]))
                trace = simplify(trace, value_of(results[-1]).device)
    except Exception as error:
        report_if_internal(error)
        log.info(
            "Patterns are not tuned with gradients in a graph, because of %r", error
        )
        return None
    first_casts: dict[Any, Node] = {}  # autocast casts a tensor anew for each op
    for node in trace.graph.find_nodes(op="call_function", target=CAST):
        if (first := first_casts.setdefault(node.args, node)) is not node:
            node.replace_all_uses_with(first)
    traced = dict(
        zip([*inputs, *results], [*inputs_of(trace), *outputs_of(trace)], strict=True)
    )
    needed = [node for node in results if not node.users.keys() <= pure.keys()]
    trace.graph.output_node().args = (tuple(traced[node] for node in needed),)
    return Skeleton(trace.graph), {new: node for node, new in reversed(traced.items())}


def _is_pure(node: Node) -> bool:
    """Return whether the node is seen to compute tensors or sizes, and to write to no argument."""
    leaves = tree_leaves([*map(value_of, [node, *node.all_input_nodes])])
    return (
        node.op in ("call_function", "call_method")
        and not isinstance(node.target, HigherOrderOperator)
        and all(type(x) in (FakeTensor, torch.SymInt, int) for x in leaves)
        and not (unbacked_symbols(leaves) or writes(node))
    )

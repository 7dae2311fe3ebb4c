"""Lifts the ops at which CUDA graphs may split out of their regions.

The pieces between them are still compiled once. The scheduler then partitions one flat graph, so
the end of a layer shares a CUDA graph with the start of the next, and static inputs, mutations and
partition indices need no second treatment.
"""

from __future__ import annotations

import operator
from typing import cast, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.cutting import outline
from torch._higher_order_ops.regions.graphs import operands_of
from torch._higher_order_ops.regions.surgery import splice
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx._analysis.values import attribute_of, value_of
from torch.fx.experimental.proxy_tensor import is_sym_node  # type: ignore[attr-defined]
from torch.fx.graph_module import _get_attr
from torch.utils._ordered_set import OrderedSet

from .. import config
from ..utils import is_cudagraph_unsafe_fx_node
from .splits import captures_graphs, may_split, opaque_reason, region_wants_graphs


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node


invoke_subgraph = torch.ops.higher_order.invoke_subgraph
_CONTROL_FLOW = frozenset(["cond", "switch", "while_loop", "while_loop_stack_output"])


def hoist_split_ops(gm: GraphModule) -> None:
    """Runs after the post-grad passes, when mutations are explicit and in program order."""
    if config.graph_partition and captures_graphs():
        _hoist(gm, {})


def _hoist(gm: GraphModule, outlines: dict[GraphModule, GraphModule | None]) -> None:
    for call in gm.graph.find_nodes(op="call_function", target=invoke_subgraph):
        body = _get_attr(gm, call.args[0].target)
        if body not in outlines:
            _hoist(body, outlines)
            outlines[body] = _outline(body) if _is_divisible(body) else None
        if (replacement := outlines[body]) is not None:
            splice(call, replacement)
            gm.recompile()


def _may_split(owner: GraphModule, node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        listed = may_split(node.target) or opaque_reason(node) is not None
        return listed or is_cudagraph_unsafe_fx_node(node)
    if not isinstance(node.target, HigherOrderOperator):
        return False
    if node.target is not invoke_subgraph:
        return node.target.name() in _CONTROL_FLOW
    body = _get_attr(owner, cast("str", node.all_input_nodes[0].target))
    return region_wants_graphs(body) is not None or bool(_splitting_nodes(body))


def _splitting_nodes(body: GraphModule) -> OrderedSet[Node]:
    """Work on the host counts too, as when a CPU scalar is copied to the device."""
    tensors = [node for node in body.graph.nodes if torch.is_tensor(value_of(node))]
    on_host = OrderedSet(node for node in tensors if value_of(node).is_cpu)
    copies = OrderedSet(
        n for n in tensors if n.target is torch.ops.prims.device_put.default
    )
    elsewhere = (on_host | copies) if len(on_host) < len(tensors) else OrderedSet()
    found = OrderedSet(
        node for node in elsewhere if isinstance(node.target, OpOverload)
    )
    found |= OrderedSet(node for node in body.graph.nodes if _may_split(body, node))
    return OrderedSet(node for node in found if not _is_free(node))


def _is_divisible(body: GraphModule) -> bool:
    nodes = body.graph.nodes
    return (
        region_wants_graphs(body) is not False
        and bool(_splitting_nodes(body))
        # In the caller, every call would define the same data-dependent size.
        and not any(node.meta.get("unbacked_bindings") for node in nodes)
    )


def _is_free(node: Node) -> bool:
    """Views, sizes and constants cost nothing, so whoever needs one makes it again."""
    if node.target is operator.getitem:
        return _is_free(node.all_input_nodes[0])
    if isinstance(node.target, OpOverload):
        if node.target.is_view or node.target is torch.ops.aten._unsafe_view.default:
            return not may_split(node.target)
    return node.op == "get_attr" or (node.op == "call_function" and is_sym_node(node))


def _outline(body: GraphModule) -> GraphModule:
    from ..compile_fx import record_original_output_strides

    def is_op(node: Node) -> bool:
        return isinstance(node.target, OpOverload)

    cuts = _splitting_nodes(body)
    replacement, calls = outline(body, cuts.__contains__, _is_free, "piece", is_op)
    for call in calls:
        # Every call must pass the strides that the piece is compiled for.
        call.meta["eager_input_vals"] = (
            (None, None, *map(value_of, operands_of(call))),
            {},
        )
        piece = attribute_of(call.all_input_nodes[0])
        piece.graph.output_node().meta["user_visible_output_idxs"] = [
            *range(len(value_of(call)))
        ]
        record_original_output_strides(piece)
    return replacement

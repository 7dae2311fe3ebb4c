"""Moves work from a region's body to its caller, where it is done once: ``hoist_from_regions``.

This runs after the post-grad passes of an inference graph, when writes are explicit.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.aliases import move_aliases_out
from torch._higher_order_ops.regions.graphs import (
    body_of,
    calls_by_body,
    storages,
    value_of,
)
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._ordered_set import OrderedSet

from ..cudagraph_partition.splits import may_split
from ..op_arguments import bind
from .host_counters import INT_ON_DEVICE, load_in_caller
from .operands import drop_unused_inputs, make_input


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.fx import GraphModule, Node


aten = torch.ops.aten

# A larger result costs more to store and load than to compute in the kernel that reads it.
_LARGEST_FUSIBLE_BYTES = 1 << 20


def hoist_from_regions(gm: GraphModule) -> None:
    for copy in gm.graph.find_nodes(op="call_function", target=aten.copy_.default):
        # Such a copy is left where a write was reinplaced.
        if copy.args[0] is copy.args[1] and not copy.users:
            gm.graph.erase_node(copy)
    written = _written_storages(gm)
    for body, calls in calls_by_body(gm).items():
        if all(call.graph is gm.graph for call in calls):
            _hoist_integers(body, calls)
            if len(calls) > 1:
                _hoist_invariants(body, calls, written)
                _batch_increments(body, calls)
            drop_unused_inputs(body, calls)
            body.recompile()
    gm.recompile()


def _written_storages(gm: GraphModule) -> OrderedSet[Any]:
    """Return all memory that the graph may write to after it has been made."""
    written: OrderedSet[Any] = OrderedSet()
    for node in gm.graph.nodes:
        targets: Any = []
        if isinstance(node.target, OpOverload):
            arguments = bind(node.target, node.args, node.kwargs)
            schema = node.target._schema.arguments
            targets = [arguments[a.name] for a in schema if a.alias_info and a.is_write]
        elif node.target is torch.ops.higher_order.invoke_subgraph and (
            body := body_of(gm, node)
        ):
            inside = _written_storages(body)
            pairs = zip(
                node.args[2:], body.graph.find_nodes(op="placeholder"), strict=True
            )
            targets = [
                operand for operand, own in pairs if storages(value_of(own)) & inside
            ]
        elif isinstance(node.target, torch._ops.HigherOrderOperator):
            targets = node.all_input_nodes
        written |= storages(torch.fx.node.map_arg(targets, value_of))
    return written


def _hoist_invariants(
    body: GraphModule, calls: Sequence[Node], written: OrderedSet[Any]
) -> None:
    """Compute what depends only on inputs that all calls share before the first of them."""
    placeholders = body.graph.find_nodes(op="placeholder")
    in_caller: dict[Node, Any] = {}
    for position, placeholder in enumerate(placeholders, 2):
        operand = calls[0].args[position]
        is_shared = all(call.args[position] is operand for call in calls)
        if is_shared and not storages(value_of(operand)) & written:
            in_caller[placeholder] = operand
    # What the body writes to or returns must be its own in each call.
    own = _written_storages(body) | storages(
        [*map(value_of, body.graph.output_node().all_input_nodes)]
    )
    invariant, from_inputs = OrderedSet(in_caller), OrderedSet(in_caller)
    for node in body.graph.nodes:
        if _is_pure(node) and invariant.issuperset(node.all_input_nodes):
            if not storages(value_of(node)) & own:
                invariant.add(node)
                if from_inputs.intersection(node.all_input_nodes):
                    from_inputs.add(node)

    def readers(node: Node) -> list[Node]:
        """Return the nodes that stay in the body and read this one, or a view of it."""
        views = [
            u
            for u in node.users
            if u in invariant and getattr(u.target, "is_view", False)
        ]
        return [u for u in node.users if u not in invariant] + [
            r for v in views for r in readers(v)
        ]

    def copy_out(node: Node) -> Any:
        if node not in in_caller:
            in_caller[node] = calls[0].graph.node_copy(node, copy_out)
        return in_caller[node]

    moved = [
        node
        for node in body.graph.nodes
        if node in from_inputs and node.op != "placeholder" and not node.target.is_view
        if readers(node) and not _is_better_fused(node, readers(node))
    ]
    for node in moved:
        with calls[0].graph.inserting_before(min(calls)):
            operand = copy_out(node)
        in_caller[make_input(node, calls, [operand] * len(calls))] = operand
    for node in reversed(body.graph.nodes):
        if node in invariant and node.op != "placeholder" and not node.users:
            body.graph.erase_node(node)


def _is_pure(node: Node) -> bool:
    """Return whether the node is an op of torch's that always makes one same tensor."""
    op = node.target
    # Inductor's own random ops have no tag.
    return (
        isinstance(op, OpOverload)
        and op.namespace in ("aten", "prims")
        and isinstance(value_of(node), torch.Tensor)
        and not (
            op._schema.is_mutable or may_split(op) or node.meta.get("unbacked_bindings")
        )
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not any(word in op.name() for word in ("rand", "seed"))
    )


def _is_better_fused(node: Node, readers: Sequence[Node]) -> bool:
    value = value_of(node)
    is_small = statically_known_true(
        value.numel() * value.itemsize <= _LARGEST_FUSIBLE_BYTES
    )
    return not is_small and all(
        torch.Tag.pointwise in getattr(other.target, "tags", ())
        for other in [node, *readers]
    )


def _batch_increments(body: GraphModule, calls: Sequence[Node]) -> None:
    """Add to the counters of all calls in one kernel, such as the lengths of their KV caches."""
    graph, placeholders = calls[0].graph, body.graph.find_nodes(op="placeholder")
    for copy in body.graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter, total = copy.args[:2]
        if not (
            counter in placeholders
            and total.target is aten.add.Tensor
            and total.args[0] is counter
            and type(total.args[1]) is int
            and not (total.kwargs or copy.users)
            and statically_known_true(value_of(counter).numel() == 1)
            and value_of(total).dtype == value_of(counter).dtype
            and all(
                user <= copy and _is_plain_read(user, counter)
                for user in counter.users
                if user is not copy
            )
        ):
            continue
        operands = [call.args[2 + placeholders.index(counter)] for call in calls]
        if Counter(operands).most_common(1)[0][1] > 1 or not all(
            map(_is_last_use, operands, calls)
        ):
            continue
        with graph.inserting_before(graph.output_node()):
            batch = graph.call_function(
                aten._foreach_add_.Scalar, (operands, total.args[1])
            )
        batch.meta["val"] = None
        body.graph.erase_node(copy)
        if not total.users:
            body.graph.erase_node(total)


def _is_plain_read(user: Node, counter: Node) -> bool:
    """Return whether the user neither writes to the counter nor makes a view of it."""
    if not isinstance(user.target, OpOverload) or storages(value_of(user)) & storages(
        value_of(counter)
    ):
        return False
    arguments = bind(user.target, user.args, user.kwargs)
    written = [
        arguments[a.name]
        for a in user.target._schema.arguments
        if a.alias_info and a.is_write
    ]
    return not storages(torch.fx.node.map_arg(written, value_of)) & storages(
        value_of(counter)
    )


def _is_last_use(operand: Node, call: Node) -> bool:
    """Return whether the operand is an input of the graph that nothing sees after the call."""
    memory = storages(value_of(operand))
    aliases = [node for node in call.graph.nodes if storages(value_of(node)) & memory]
    return (
        aliases == [operand]
        and operand.op == "placeholder"
        and max(operand.users) is call
        and call.args.count(operand) == 1
    )


def _hoist_integers(body: GraphModule, calls: Sequence[Node]) -> None:
    """Leave arithmetic on Python ints to the caller, which can do it outside a CUDA graph."""
    if any(
        isinstance(value_of(n), torch.SymInt)
        for n in body.graph.output_node().all_input_nodes
    ):
        move_aliases_out(body, calls, only_tensors=True)
    for load in body.graph.find_nodes(op="call_function", target=INT_ON_DEVICE):
        operands = [load_in_caller(load, call) for call in calls]
        if None not in operands:
            make_input(load, calls, cast("list[Node]", operands))
    for node in reversed(body.graph.nodes):
        is_integer = node.target is INT_ON_DEVICE or isinstance(
            value_of(node), torch.SymInt
        )
        if (
            is_integer
            and node.op == "call_function"
            and not (node.users or node.is_impure())
        ):
            body.graph.erase_node(node)

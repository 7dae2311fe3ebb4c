"""Moves work from a region's body to its caller, where it is done once: ``hoist_from_regions``.

This runs after the post-grad passes of an inference graph, when writes are explicit.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.aliases import move_aliases_out
from torch._higher_order_ops.regions.graphs import calls_by_body
from torch._ops import OpOverload
from torch.fx._analysis.effects import graph_writes, is_pure_op, writes
from torch.fx._analysis.values import storages, value_of
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._ordered_set import OrderedSet

from .host_counters import load_in_caller, NUMBER_ON_DEVICE, NUMBERS
from .operands import drop_unused_inputs, make_input


if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence

    from torch.fx import GraphModule, Node


aten = torch.ops.aten

# A larger result costs more to store and load than to compute in the kernel that reads it.
_LARGEST_FUSIBLE_BYTES = 1 << 20


def hoist_from_regions(gm: GraphModule, must_stay: Callable[[object], bool]) -> None:
    """Hoist all that the calls share, except the ops for which ``must_stay`` holds."""
    for copy in gm.graph.find_nodes(op="call_function", target=aten.copy_.default):
        # Such a copy is left where a write was reinplaced.
        if copy.args[0] is copy.args[1] and not copy.users:
            gm.graph.erase_node(copy)
    written = graph_writes(gm)
    for body, calls in calls_by_body(gm).items():
        if all(call.graph is gm.graph for call in calls):
            _hoist_numbers(body, calls)
            if len(calls) > 1:
                _hoist_invariants(body, calls, written, must_stay)
                _batch_increments(body, calls)
            drop_unused_inputs(body, calls)
            body.recompile()
    gm.recompile()


def hoist_counters(gm: GraphModule) -> None:
    """Keep the ints that are no sizes out of the regions of a training graph, too."""
    values = [*map(value_of, gm.graph.find_nodes(op="placeholder"))]
    sizes = free_symbols([x for x in values if isinstance(x, torch.Tensor)])
    for body, calls in calls_by_body(gm).items():
        numbers = [x for x in map(value_of, calls[0].args) if isinstance(x, NUMBERS)]
        if free_symbols(numbers) - sizes and all(c.graph is gm.graph for c in calls):
            _hoist_numbers(body, calls)
            drop_unused_inputs(body, calls)
            body.recompile()
    gm.recompile()


def _hoist_invariants(
    body: GraphModule,
    calls: Sequence[Node],
    written: Collection[Any],
    must_stay: Callable[[object], bool],
) -> None:
    """Compute what depends only on inputs that all calls share before the first of them."""
    placeholders = body.graph.find_nodes(op="placeholder")
    in_caller: dict[Node, Any] = {}
    for position, placeholder in enumerate(placeholders, 2):
        operand = calls[0].args[position]
        is_shared = all(call.args[position] is operand for call in calls)
        if is_shared and storages(value_of(operand)).isdisjoint(written):
            in_caller[placeholder] = operand
    # What the body writes to or returns must be its own in each call.
    own = graph_writes(body) | storages(
        [*map(value_of, body.graph.output_node().all_input_nodes)]
    )
    invariant, from_inputs = OrderedSet(in_caller), OrderedSet(in_caller)
    for node in body.graph.nodes:
        if _is_pure(node) and invariant.issuperset(node.all_input_nodes):
            if not (storages(value_of(node)) & own or must_stay(node.target)):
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
    return (
        is_pure_op(node.target)
        and node.target.namespace in ("aten", "prims")  # type: ignore[union-attr]
        and isinstance(value_of(node), torch.Tensor)
        and not node.meta.get("unbacked_bindings")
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
    touched = storages(value_of(user)) | writes(user)
    return isinstance(user.target, OpOverload) and not touched & storages(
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


def _hoist_numbers(body: GraphModule, calls: Sequence[Node]) -> None:
    """Leave arithmetic on Python ints to the caller, which can do it outside a CUDA graph."""
    if any(
        isinstance(value_of(n), torch.SymInt)
        for n in body.graph.output_node().all_input_nodes
    ):
        move_aliases_out(body, calls, only_tensors=True)
    for load in body.graph.find_nodes(op="call_function", target=NUMBER_ON_DEVICE):
        operands = [load_in_caller(load, call) for call in calls]
        if None not in operands:
            make_input(load, calls, cast("list[Node]", operands))
    for node in reversed(body.graph.nodes):
        is_number = node.target is NUMBER_ON_DEVICE or isinstance(
            value_of(node), NUMBERS
        )
        if (
            is_number
            and node.op == "call_function"
            and not (node.users or node.is_impure())
        ):
            body.graph.erase_node(node)

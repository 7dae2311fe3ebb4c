"""Shows the caller's partitioner what a partitioned region saves for backward."""

from __future__ import annotations

import itertools
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._higher_order_ops.regions.aliases import allocation_of, move_aliases_out
from torch._higher_order_ops.regions.autograd import WITHOUT
from torch._higher_order_ops.regions.graphs import (
    calls_by_body,
    direct_calls,
    identifier_of,
    operands_of,
)
from torch._higher_order_ops.regions.info import region_info
from torch._higher_order_ops.regions.surgery import retarget
from torch._higher_order_ops.regions.verify import verify_partitioned
from torch._ops import OpOverload
from torch.fx._analysis.effects import draws
from torch.fx._analysis.splicing import replace_node
from torch.fx._analysis.values import (
    index_of,
    inputs_of,
    outputs_of,
    unbacked_symbols,
    value_of,
)
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.fx.node import map_arg

from ..random_ops import never_recompute


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.fx import GraphModule, Node


_ASSERT = torch.ops.aten._assert_scalar.default
_BUILTIN = ("aten", "prims")


def pair_calls(forwards: Sequence[Node], backwards: Sequence[Node]) -> dict[Node, Node]:
    """Return the forward call of each backward call. One whose results get no gradient has none."""
    unpaired, pairs = list(reversed(forwards)), {}
    for backward in backwards:
        stem = identifier_of(backward).removeprefix("bw").rpartition("_")[0]
        name = "fw" + stem.partition(WITHOUT)[0]
        matches = [
            call
            for call in unpaired
            if call.args[1] == name
            and call.args[2:] == backward.args[2 : len(call.args)]
        ]
        # Calls with the same operands still differ if the region draws random numbers.
        pairs[backward] = min(
            matches,
            key=lambda call: call.meta.get("seq_nr") != backward.meta.get("seq_nr"),
        )
        unpaired.remove(pairs[backward])
    return pairs


def paired_calls(joint: GraphModule) -> dict[Node, Node]:
    """Return ``pair_calls`` of all the calls in a joint graph."""
    calls = direct_calls(joint)
    return pair_calls(
        *([c for c in calls if identifier_of(c).startswith(p)] for p in ("fw", "bw"))
    )


def relabel_calls(joint: GraphModule) -> None:
    """Give each pair of inner calls an id of its own. They were traced under the outer call's."""
    calls = direct_calls(joint)
    if any("call_id" in call.meta.get("custom", {}) for call in calls):
        pairs = paired_calls(joint)
        for call in calls:
            label = calls.index(pairs.get(call, call))
            call.meta["custom"] = {**call.meta.get("custom", {}), "call_id": label}


def take_sizes_from_forward(joint: GraphModule) -> None:
    """Read a size that the region computes from data where forward makes it, not off a tangent.

    The tangent has the caller's symbol, and autograd has asserted that the two are equal. The
    partitioner would try to save a size that forward cannot see.
    """
    from_tangents = {
        node for node in inputs_of(joint) if node.name.startswith("tangents")
    }
    for node in joint.graph.nodes:
        if from_tangents.intersection(node.all_input_nodes):
            from_tangents.add(node)
    for size in joint.graph.find_nodes(
        op="call_function", target=torch.ops.aten.sym_size.int
    ):
        if size in from_tangents and unbacked_symbols(value_of(size)):
            tests = [user for user in size.users if user.target is operator.eq]
            asserted = [t for t in tests if any(u.target is _ASSERT for u in t.users)]
            equals = [
                n for t in asserted for n in t.all_input_nodes if n not in from_tangents
            ]
            if equals and all(equals[0] < user for user in size.users):
                replace_node(size, equals[0])
    joint.recompile()


def recompute_scalars(forward: GraphModule, backward: GraphModule) -> None:
    """Save the sizes that symbolic floats and bools come from, since a call cannot take those."""
    graph, output = backward.graph, forward.graph.output_node()
    placeholders = graph.find_nodes(op="placeholder")
    scalars = list(itertools.takewhile(is_sym_node, placeholders))
    if not any(map(_is_float_or_bool, scalars)):
        return
    # Saved scalars are the last outputs of forward, and the first inputs of backward.
    outputs: Any = output.args[0]
    saved = list(zip(outputs[-len(scalars) :], scalars, strict=True))
    sizes = [node for node, _ in saved if not _is_float_or_bool(node)]
    known = {node: taken for node, taken in saved if node in sizes}
    start = placeholders[-1].next

    def in_backward(node: Node) -> Node:
        if node not in known and _is_float_or_bool(node):
            with graph.inserting_before(start):
                known[node] = graph.node_copy(node, in_backward)
        elif node not in known:
            with graph.inserting_before(placeholders[len(scalars)]):
                known[node] = graph.placeholder(f"saved_{node.name}")
            known[node].meta = dict(node.meta)
            sizes.append(node)
        return known[node]

    for node, taken in saved:
        if _is_float_or_bool(node):
            replace_node(taken, in_backward(node))
    output.args = ((*outputs[: -len(scalars)], *sizes),)
    forward.recompile()
    backward.recompile()


def _is_float_or_bool(node: Node) -> bool:
    return isinstance(value_of(node), (torch.SymFloat, torch.SymBool))


def saved_bytes(forward: GraphModule, num_fwd_outputs: int) -> int:
    """Return the size of the new buffers that it saves. Dynamic sizes count as in this compile."""
    counted, total = set(inputs_of(forward)), 0
    for node in outputs_of(forward)[num_fwd_outputs:]:
        if (
            isinstance(value := value_of(node), torch.Tensor)
            and allocation_of(node) not in counted
        ):
            counted.add(allocation_of(node))
            size = value.untyped_storage().nbytes()
            total += size if isinstance(size, int) else size.node.hint or 0
    return total


def expose_saved_values(joint: GraphModule) -> None:
    """Run the passes on each forward body that the graph calls. See Note [Life of a region]."""
    passes = (
        _move_saved_views_to_callers,
        _save_what_cannot_run_again,
        _save_equal_values_once,
    )
    _share_equal_forwards(joint)
    for body, calls in calls_by_body(joint).items():
        calls = [
            c for c in calls if c.graph is joint.graph and "bw_" not in identifier_of(c)
        ]
        for run_pass in passes if calls else ():
            run_pass(body, calls)
    verify_partitioned(joint)


def _share_equal_forwards(joint: GraphModule) -> None:
    """Keep one of a body's forward halves that are the same, though their backwards are not.

    A body is partitioned once for each kind of tangent, such as a DTensor's placement.
    """
    first: dict[tuple[str, str], tuple[GraphModule, str]] = {}
    for half, calls in calls_by_body(joint).items():
        identifier = identifier_of(calls[0])
        if calls[0].graph is not joint.graph or "partitioned_fw" not in identifier:
            continue
        if half.graph.find_nodes(op="get_attr"):
            continue  # the code does not show what is in a subgraph or a constant
        key = identifier.rpartition("_")[0], half.graph.python_code("self").src
        if first.setdefault(key, (half, identifier))[0] is not half:
            for call in calls:
                retarget(call, *first[key])


def _is_partitioned(call: Node) -> bool:
    """Return whether the call is one half of a region. One that needs no gradient is not split."""
    return identifier_of(call).startswith("partitioned_")


def _move_saved_views_to_callers(body: GraphModule, calls: Sequence[Node]) -> None:
    """Make a saved input or view known as such. Backward may overwrite a new buffer."""
    if _is_partitioned(calls[0]):
        _refresh_views(move_aliases_out(body, calls))


def _save_what_cannot_run_again(body: GraphModule, calls: Sequence[Node]) -> None:
    """Keep a checkpoint around a call from running it again, where the one inside has that job.

    The partitioner cannot save one result of a node that it recomputes. It would run every layer
    again before the backward of the last.
    """
    if draws(calls[0]) or not region_info(body).recomputed_by_caller:
        for call in calls:
            if "recompute" in call.meta:
                never_recompute(call)


def _save_equal_values_once(body: GraphModule, calls: Sequence[Node]) -> None:
    """Save one copy of what all calls compute alike, such as a mask. CSE would, without regions."""
    if not _is_partitioned(calls[0]):
        return
    inputs: dict[Node, frozenset[int]] = {}  # that each pure value is computed from
    for position, node in enumerate(inputs_of(body)):
        inputs[node] = frozenset([position])
    for node in body.graph.nodes:
        is_builtin = (
            isinstance(node.target, OpOverload) and node.target.namespace in _BUILTIN
        )
        if (
            is_builtin
            and not draws(node)
            and all(n in inputs for n in node.all_input_nodes)
        ):
            inputs[node] = frozenset().union(
                *map(inputs.__getitem__, node.all_input_nodes)
            )
    outputs = outputs_of(body)
    first: dict[object, Node] = {}
    for call in sorted(call for call in calls if "recompute" not in call.meta):
        for result in list(call.users):
            if (output := outputs[index_of(result)]) in inputs:
                key = (
                    output,
                    *(
                        operands_of(call)[position]
                        for position in sorted(inputs[output])
                    ),
                )
                result.replace_all_uses_with(
                    first.setdefault(key, result), _is_backward_call
                )


def _is_backward_call(node: Node) -> bool:
    is_call = node.target is torch.ops.higher_order.invoke_subgraph
    return is_call and identifier_of(node).startswith("partitioned_bw")


def _refresh_views(nodes: Sequence[Node]) -> None:
    """Make the fake values of these views, and of views of them, alias their new bases."""
    pending = set(nodes)
    while pending:
        node = min(pending)
        pending.remove(node)
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        if fake_mode := detect_fake_mode(args):
            with fake_mode, enable_python_dispatcher():
                node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        pending.update(
            user
            for user in node.users
            if user.target is operator.getitem or getattr(user.target, "is_view", False)
        )

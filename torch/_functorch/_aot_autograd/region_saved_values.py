"""Shows the caller's partitioner what a partitioned region saves for backward."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._higher_order_ops.region_graphs import (
    calls_by_body,
    move_aliases_out,
    replace_node,
    storages,
    value_of,
)
from torch._inductor.op_arguments import bind
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

_RANDOM = "region_draws_random_numbers"
_BUILTIN = ("aten", "prims")


def pair_calls(forwards: Sequence[Node], backwards: Sequence[Node]) -> dict[Node, Node]:
    """The forward call of each backward call. A forward whose result gets no gradient has none."""
    unpaired, pairs = list(reversed(forwards)), {}
    for backward in backwards:
        name = "fw" + backward.args[1].removeprefix("bw").rpartition("_")[0]
        matches = [
            call
            for call in unpaired
            if call.args[1] == name and call.args[2:] == backward.args[2 : len(call.args)]
        ]
        # Calls with the same operands still differ if the region draws random numbers.
        pairs[backward] = min(
            matches, key=lambda call: call.meta.get("seq_nr") != backward.meta.get("seq_nr")
        )
        unpaired.remove(pairs[backward])
    return pairs


def relabel_calls(joint: GraphModule) -> None:
    """Where calls are paired by an id, those inside a region were traced under the region's."""
    calls = joint.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )
    if any("call_id" in call.meta.get("custom", {}) for call in calls):
        forwards, backwards = ([c for c in calls if c.args[1].startswith(p)] for p in ("fw", "bw"))
        pairs = pair_calls(forwards, backwards)
        for call in calls:
            label = calls.index(pairs.get(call, call))
            call.meta["custom"] = {**call.meta.get("custom", {}), "call_id": label}


def with_random_results(saved: list[Node], joint: torch.fx.Graph) -> list[Node]:
    """Under a tight memory budget the partitioner saves a call's tuple, or nothing of it."""
    calls = [
        call
        for call in joint.find_nodes(
            op="call_function", target=torch.ops.higher_order.invoke_subgraph
        )
        if call.meta.get(_RANDOM)
    ]
    results = [result for call in calls for result in call.users if value_of(result) is not None]
    return list(dict.fromkeys([*(node for node in saved if node not in calls), *results]))


def recompute_scalars(forward: GraphModule, backward: GraphModule) -> None:
    """A call takes no symbolic float or bool, so backward gets the sizes that they come from."""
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
    """Of the buffers that it makes, each counted once. Dynamic sizes count as in this compile."""
    counted = storages([*map(value_of, forward.graph.find_nodes(op="placeholder"))])
    total = 0
    for value in map(value_of, list(forward.graph.output_node().args[0])[num_fwd_outputs:]):
        if isinstance(value, torch.Tensor) and storages(value) - counted:
            counted |= storages(value)
            size = value.untyped_storage().nbytes()
            total += size if isinstance(size, int) else size.node.hint or 0
    return total


def expose_saved_values(joint: GraphModule) -> None:
    """Otherwise a saved input or view passes for a new buffer, which backward may overwrite."""
    for body, calls in calls_by_body(joint).items():
        calls = [call for call in calls if call.graph is joint.graph]
        if calls and calls[0].args[1].startswith("partitioned_fw"):
            _refresh_views(move_aliases_out(body, calls))
            _save_equal_values_once(body, calls)
        if _draws_random_numbers(body):
            for call in (call for call in calls if "bw_" not in call.args[1]):  # type: ignore[operator]
                call.meta[_RANDOM] = True
                for node in (call, *call.users):
                    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _save_equal_values_once(body: GraphModule, calls: Sequence[Node]) -> None:
    """Each layer makes the same attention mask, say. Without regions, CSE would keep just one."""
    inputs: dict[Node, frozenset[int]] = {}  # that each pure value is computed from
    for position, node in enumerate(body.graph.find_nodes(op="placeholder")):
        inputs[node] = frozenset([position])
    for node in body.graph.nodes:
        is_builtin = isinstance(node.target, OpOverload) and node.target.namespace in _BUILTIN
        if is_builtin and not _is_random(node) and all(n in inputs for n in node.all_input_nodes):
            inputs[node] = frozenset().union(*map(inputs.__getitem__, node.all_input_nodes))
    outputs: Any = body.graph.output_node().args[0]
    first: dict[object, Node] = {}
    for call in sorted(call for call in calls if "recompute" not in call.meta):
        for result in list(call.users):
            if (output := outputs[result.args[1]]) in inputs:
                key = output, *(call.args[2 + position] for position in sorted(inputs[output]))
                result.replace_all_uses_with(first.setdefault(key, result), _is_backward_call)


def _is_backward_call(node: Node) -> bool:
    is_call = node.target is torch.ops.higher_order.invoke_subgraph
    return is_call and node.args[1].startswith("partitioned_bw")


def _refresh_views(nodes: Sequence[Node]) -> None:
    """Makes the fake values of these views, and of views of them, alias their new bases."""
    pending = set(nodes)
    while pending:
        node = min(pending)
        pending.remove(node)
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        if fake_mode := detect_fake_mode(args):
            with fake_mode, torch._dispatch.python.enable_python_dispatcher():
                node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        pending.update(
            user
            for user in node.users
            if user.target is operator.getitem or getattr(user.target, "is_view", False)
        )


def _draws_random_numbers(body: GraphModule) -> bool:
    return any(
        isinstance(node.target, OpOverload) and _is_random(node)
        for module in body.modules()
        if isinstance(module, GraphModule)
        for node in module.graph.nodes
    )


def _is_random(node: Node) -> bool:
    if node.target.name().startswith("prims::inductor_seed"):
        return True
    has_dropout = any(argument.name == "dropout_p" for argument in node.target._schema.arguments)
    # Attention is tagged as random whether or not it drops anything.
    is_seeded = torch.Tag.nondeterministic_seeded in node.target.tags
    return is_seeded and (
        not has_dropout or bool(bind(node.target, node.args, node.kwargs)["dropout_p"])
    )

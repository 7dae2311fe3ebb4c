"""Lifts named ops out of regions, so that a backend that splits Dynamo's graph sees them."""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.regions.cutting import outline
from torch._higher_order_ops.regions.graphs import calls_by_body, identifier_of
from torch._higher_order_ops.regions.info import region_info, update_info
from torch._higher_order_ops.regions.surgery import splice
from torch._higher_order_ops.regions.verify import verify_boundaries
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx._analysis.values import attribute_of, owner_of, unbacked_symbols, value_of

from .boundary import normalize_piece


if TYPE_CHECKING:
    from collections.abc import Collection

    from torch.fx import GraphModule, Node


def lift_ops_out_of_regions(gm: GraphModule, ops: Collection[str]) -> None:
    """Cut the regions in one of Dynamo's graphs at some ops, which move to the outermost graph.

    The code before and after each op stays a region with the same options, shared by the same
    calls. A body that switches autocast or the grad mode, or has a size from data, is inlined.

    Args:
        gm: the graph that a backend is given. It is changed in place.
        ops: names such as ``"mylib::attention"``, or ``"mylib::attention.out"`` for one overload.

    Example::

        def backend(gm, example_inputs):
            lift_ops_out_of_regions(gm, ["mylib::attention"])
            return split_at_attention_and_compile(gm)
    """
    if isinstance(ops, str) or not all(
        isinstance(op, str) and "::" in op for op in ops
    ):
        raise ValueError(
            f'Give a list of op names, such as ["mylib::attention"], not {ops!r}.'
        )

    def is_named(node: Node) -> bool:
        if isinstance(op := node.target, OpOverloadPacket):
            names = (
                op._qualified_op_name,
                *(f"{op._qualified_op_name}.{x}" for x in op.overloads()),
            )
        elif isinstance(op, OpOverload):
            names = op._schema.name, f"{op._schema.name}.{op._overloadname}"
        else:
            return False
        return any(name in ops for name in names)

    # A backend's context has a new fake mode, which the graph's values do not belong to.
    with torch._guards.tracing(None):
        for body in calls_by_body(gm):
            if any(map(is_named, body.graph.nodes)):
                calls = calls_by_body(gm)[body]
                replacement = _cut(body, is_named, f"{identifier_of(calls[0])}_piece")
                for call in calls:
                    _splice_with_own_values(call, replacement)
    verify_boundaries(gm)


def _is_free(node: Node) -> bool:
    """Sizes, constants and the like hold no tensor. A node without any value has an effect."""
    leaves = pytree.tree_leaves(value_of(node))
    is_plain = all(x is not None and not torch.is_tensor(x) for x in leaves)
    return node.op == "get_attr" or (
        node.op != "placeholder" and bool(leaves) and is_plain
    )


def _switches_state(node: Node) -> bool:
    is_call = node.op == "call_function" and not isinstance(
        node.target, torch._ops.OperatorBase
    )
    is_write = (
        isinstance(node.target, OpOverloadPacket) or node.target is operator.setitem
    )
    return is_call and not is_write and value_of(node) is None


def _cut(body: GraphModule, is_named: Any, stem: str) -> GraphModule:
    nodes, info = body.graph.nodes, region_info(body)
    fake_mode = torch._guards.detect_fake_mode([*map(value_of, nodes)])
    if not (info.state and fake_mode) or any(map(_switches_state, nodes)):
        return body
    if unbacked_symbols([*map(value_of, nodes)]):
        return body
    replacement, calls = outline(body, is_named, _is_free, stem)
    for call in calls:
        piece = attribute_of(call.all_input_nodes[0])
        update_info(piece, state=info.state, enclosing_options=info.enclosing_options)
        normalize_piece(piece, call, fake_mode)
    return replacement


def _splice_with_own_values(call: Node, replacement: GraphModule) -> None:
    """Backends take equal fake tensors for one tensor, so the calls must not share theirs."""
    owner, before = owner_of(call), set(call.graph.nodes)
    state = region_info(attribute_of(call.all_input_nodes[0])).state
    fake_mode = torch._guards.detect_fake_mode([*map(value_of, call.all_input_nodes)])
    splice(call, replacement)
    added = [n for n in owner.graph.nodes if n not in before and n.op != "get_attr"]
    if state and fake_mode and not any(map(_switches_state, added)):
        if not unbacked_symbols([*map(value_of, added)]):
            with fake_mode, enable_python_dispatcher(), state.restored():
                with torch.set_grad_enabled(state.grad_enabled):
                    for node in added:
                        _evaluate(node)
    owner.recompile()


def _evaluate(node: Node) -> None:
    def new(x: torch.Tensor) -> torch.Tensor:
        made = x.new_empty_strided(x.shape, x.stride())
        return made.requires_grad_().clone() if x.requires_grad else made

    if isinstance(node.target, torch._ops.HigherOrderOperator):
        node.meta["example_value"] = pytree.tree_map_only(
            torch.Tensor, new, value_of(node)
        )
    elif value_of(node) is not None:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value_of)
        is_method = node.op == "call_method"
        function: Any = getattr(args[0], str(node.target)) if is_method else node.target
        node.meta["example_value"] = function(*args[is_method:], **kwargs)

"""Adds and removes the inputs of an ATen body, together with its calls' operands."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.fx._analysis.values import value_of
from torch.fx.experimental.symbolic_shapes import free_symbols


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.fx import GraphModule, Node


def make_input(node: Node, calls: Sequence[Node], operands: Sequence[Node]) -> Node:
    """Replace the uses of a body's node by a new input, which each call gets an operand for."""
    with node.graph.inserting_after(node.graph.find_nodes(op="placeholder")[-1]):
        placeholder = node.graph.placeholder(f"shared_{node.name}")
    placeholder.meta["val"] = value_of(node)
    node.replace_all_uses_with(placeholder)
    for call, operand in zip(calls, operands, strict=True):
        _set_operands(call, [*range(len(call.args) - 2)], operand)
    return placeholder


def drop_unused_inputs(body: GraphModule, calls: Sequence[Node]) -> None:
    placeholders = body.graph.find_nodes(op="placeholder")
    sizes = free_symbols(
        [x for x in map(value_of, body.graph.nodes) if isinstance(x, torch.Tensor)]
    )
    unused = [
        node
        for node in placeholders
        if isinstance(value_of(node), (torch.SymInt, torch.Tensor))
        if not node.users and not free_symbols(value_of(node)) & sizes
    ]
    if not any(
        isinstance(value_of(n), torch.Tensor) for n in placeholders if n not in unused
    ):
        return  # a call finds its device among its operands
    for call in calls if unused else ():
        _set_operands(
            call, [i for i, node in enumerate(placeholders) if node not in unused]
        )
    for node in unused:
        body.graph.erase_node(node)


def _set_operands(call: Node, kept: Sequence[int], *added: Node) -> None:
    """Keep the operands at some positions, and add others. Their strides must stay as traced."""
    examples, _ = call.meta.get(
        "eager_input_vals", (torch.fx.node.map_arg(call.args, value_of), {})
    )
    call.args = (*call.args[:2], *(call.args[2 + i] for i in kept), *added)
    examples = (*examples[:2], *(examples[2 + i] for i in kept), *map(value_of, added))
    call.meta["eager_input_vals"] = examples, {}

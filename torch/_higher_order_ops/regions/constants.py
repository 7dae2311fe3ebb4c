"""Moves the tensors that a region builds from Python values to its callers, for export.

An exported program takes its constants as inputs, and has no place for those of a subgraph.
"""

from __future__ import annotations

from typing import cast, TYPE_CHECKING

import torch
from torch._guards import detect_fake_mode
from torch.fx._analysis.splicing import adopt
from torch.fx._analysis.values import attribute_of, inputs_of, owner_of, value_of

from .graphs import calls_by_body, identifier_of


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node


def lift_constants_out_of_regions(gm: GraphModule) -> None:
    for body, calls in calls_by_body(gm).items():
        attributes = body.graph.find_nodes(op="get_attr")
        constants = [
            node for node in attributes if isinstance(attribute_of(node), torch.Tensor)
        ]
        names = {cast("str", node.target) for node in constants}
        for node in constants:
            _make_input(node, calls)
        for name in names:
            delattr(body, name)
        if constants:
            for graph in {body, *map(owner_of, calls)}:
                graph.recompile()


def _make_input(node: Node, calls: list[Node]) -> None:
    body, constant = owner_of(node), attribute_of(node)
    fake_mode = detect_fake_mode([*map(value_of, calls)])
    if fake_mode is None:
        raise AssertionError("expected fake_mode to be set")
    fake = fake_mode.from_tensor(constant, static_shapes=True)
    first_step = next(step for step in body.graph.nodes if step not in inputs_of(body))
    with body.graph.inserting_before(first_step):
        placeholder = body.graph.placeholder(f"lifted_{node.name}")
    placeholder.meta["val"] = fake
    node.replace_all_uses_with(placeholder)
    body.graph.erase_node(node)
    for call in calls:
        name = adopt(owner_of(call), f"{identifier_of(call)}{node.target}", constant)
        with call.graph.inserting_before(call):
            operand = call.graph.get_attr(name)
        operand.meta = {**call.meta, "val": fake}
        call.args = *call.args, operand

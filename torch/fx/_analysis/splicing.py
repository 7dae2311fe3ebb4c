"""Puts other nodes and attributes in a graph."""

from __future__ import annotations

import itertools
import operator
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.node import map_arg

from .values import (
    attribute_of,
    holds_tensors,
    index_of,
    inputs_of,
    outputs_of,
    owner_of,
    tensors_in,
    value_key,
    value_of,
)


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch.fx import Graph, GraphModule, Node


def replace_node(node: Node, value: Any) -> None:
    """Replace and erase a node. Unlike with ``replace_all_uses_with``, a constant will do."""
    for old in reversed(replace_uses(node, value)):
        node.graph.erase_node(old)


def adopt(gm: GraphModule, stem: str, value: object) -> str:
    """Make the value an attribute of the module, under a name like ``stem``, and return that."""
    names = (
        f"{stem}{f'_{n}' if n else ''}".replace(".", "_") for n in itertools.count()
    )
    name = next(name for name in names if getattr(gm, name, value) is value)
    setattr(gm, name, value)
    return name


def drop_if_unused(attribute: Node) -> None:
    gm = owner_of(attribute)
    if not attribute.users:
        gm.graph.erase_node(attribute)
        if all(
            node.target != attribute.target
            for node in gm.graph.find_nodes(op="get_attr")
        ):
            gm.delete_submodule(cast("str", attribute.target))


def replace_uses(node: Node, value: Any) -> dict[Node, Any]:
    """Make the node's users read ``value``. For a node with several results, that is a sequence.

    Returns what stands for the node, and for each item that was taken from it.
    """
    replaced = {node: value}
    for user in list(node.users):
        if user.target is operator.getitem and isinstance(value, (list, tuple)):
            replaced |= replace_uses(user, value[index_of(user)])
        else:
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda x: value if x is node else x
            )
    return replaced


def copy_node(node: Node, graph: Graph, lookup: Callable[[Node], Any]) -> Node:
    """Copy a call. An ATen op gets a new fake value, which aliases what the copy's arguments do."""
    copy = graph.node_copy(node, lookup)
    if value_key(node) == "val" and holds_tensors(node):
        args, kwargs = map_arg((copy.args, copy.kwargs), value_of)
        mode: Any = tensors_in(value_of(node))[0].fake_mode  # type: ignore[attr-defined]
        with mode, torch.no_grad(), enable_python_dispatcher():
            copy.meta["val"] = copy.target(*args, **kwargs)  # type: ignore[operator]
    return copy


def insert_graph(
    gm: GraphModule, inputs: Sequence[Node], after: Node
) -> tuple[list[Node], dict[Node, Node]]:
    """Copy a graph that writes only by its last copies. Return its results, and its inputs' new values.

    The copies have the source lines and annotations of the node that they follow.
    """
    graph, owner, placeholders = after.graph, owner_of(after), inputs_of(gm)
    env, updates = dict(zip(placeholders, inputs, strict=True)), {}
    kept = "stack_trace", "nn_module_stack", "source_fn_stack", "custom"
    names = (x for n in itertools.count() if not hasattr(owner, x := f"tuned_{n}"))
    with graph.inserting_before(after.next):
        for node in gm.graph.nodes:
            if (
                node.target is torch.ops.aten.copy_.default
                and node.args[0] in placeholders
            ):
                updates[env[node.args[0]]] = env[node] = env[node.args[1]]
            elif node.op == "get_attr":
                setattr(owner, name := next(names), attribute_of(node))
                env[node] = graph.get_attr(name)
                env[node].meta.update(node.meta)
            elif node.op == "call_function":
                env[node] = copy_node(node, graph, env.__getitem__)
                env[node].meta |= {k: after.meta[k] for k in kept if k in after.meta}
    return [env[node] for node in outputs_of(gm)], updates

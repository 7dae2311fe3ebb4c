"""Moves the views that a region returns to its callers."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node
from torch.fx._analysis.splicing import replace_node
from torch.fx._analysis.values import (
    index_of,
    inputs_of,
    outputs_of,
    storages,
    value_of,
)
from torch.fx.node import map_arg

from .graphs import operands_of
from .refusals import CannotKeepRegion, Refusal
from .surgery import set_outputs, take_result


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


def _aliased_source(node: Node) -> Node | None:
    own = storages(value_of(node))
    return next((n for n in node.all_input_nodes if own & storages(value_of(n))), None)


def allocation_of(node: Node) -> Node:
    """Return the node that allocates ``node``'s memory, or the placeholder that brings it.

    Storages alone would not tell: the calls of one body share the fake values of what it saves.
    """
    while (source := _aliased_source(node)) is not None:
        if node.target is operator.getitem and isinstance(
            value_of(source), (list, tuple)
        ):
            if _aliased_source(source) is None:
                break  # one of several new tensors
        node = source
    return node


def _same_tensor(node: Node) -> Node | None:
    """Return the input that an op returned as it is, maybe in a list. In-place ops do that."""
    source = _aliased_source(node)
    is_item = node.target is operator.getitem and isinstance(
        value_of(source), (list, tuple)
    )
    inputs = (source if source and is_item else node).all_input_nodes
    return next((n for n in inputs if value_of(n) is value_of(node)), None)


def _is_size_arithmetic(node: Node) -> bool:
    is_size = isinstance(value_of(node), (torch.SymInt, torch.SymBool))
    reads = [value_of(source) for source in node.all_input_nodes]
    return (
        is_size
        and node.op != "placeholder"
        and all(isinstance(x, torch.SymInt) for x in reads)
    )


def move_aliases_out(
    body: GraphModule,
    calls: Sequence[Node],
    may_move: Callable[[Node], bool] = lambda node: True,
    only_tensors: bool = False,
) -> list[Node]:
    """Leave the body only outputs that share no memory, with each other or with an input.

    The callers make the views instead, where every later pass can see what they alias.
    With ``only_tensors`` they also make constants and sizes. Return the callers' new nodes.
    """
    old = outputs_of(body)
    tensors = [
        n for n in old if isinstance(n, Node) and isinstance(value_of(n), torch.Tensor)
    ]
    sharers = Counter(map(allocation_of, tensors))
    # Each maps to the node that it is the same tensor as, if any.
    moved: dict[Node, Node | None] = {}
    kept: dict[Any, None] = {}

    def require(node: Node) -> None:
        is_tensor = bool(storages(value_of(node)))
        owner = allocation_of(node) if is_tensor else node
        if node.op == "placeholder" or node in moved:
            return
        if node is not owner and (owner.op == "placeholder" or sharers[owner] > 1):
            moved[node] = same = _same_tensor(node)
            if isinstance(node.target, HigherOrderOperator) or not (
                same or may_move(node)
            ):
                maker = getattr(node.target, "__name__", node.target)
                raise CannotKeepRegion(Refusal.RETURNS_OPAQUE_ALIAS, maker)
            for needed in [same] if same else node.all_input_nodes:
                require(needed)
        elif _is_size_arithmetic(node) and (only_tensors or node not in old):
            moved[node] = None
            for needed in node.all_input_nodes:
                require(needed)
        else:
            kept[node] = None

    for output in old:
        if isinstance(output, Node):
            require(output)
    constants = [output for output in old if not isinstance(output, Node)]
    if [*kept] == [n for n in old if isinstance(n, Node)] and not (
        only_tensors and constants
    ):
        return []
    made = [node for call in calls for node in _rewire(call, body, old, [*kept], moved)]
    set_outputs(body, calls, [*kept])
    for node in reversed(body.graph.nodes):
        if node in moved and moved[node] is None and not node.users:
            body.graph.erase_node(node)
    body.recompile()
    return made


def _rewire(
    call: Node,
    body: GraphModule,
    old: list[Any],
    kept: list[Node],
    moved: dict[Node, Node | None],
) -> list[Node]:
    # The generators of a body that recomputes random ops get their operands only later.
    env: dict[Node, Any] = dict(zip(inputs_of(body), operands_of(call), strict=False))
    users = list(call.users)
    made: list[Node] = []

    def get(node: Node) -> Node:
        if node not in env:
            if same := moved[node]:
                return get(same)
            env[node] = call.graph.node_copy(node, get)
            made.append(env[node])
        return env[node]

    with call.graph.inserting_before(call.next):
        env.update(
            {node: take_result(call, index, node) for index, node in enumerate(kept)}
        )
        results = [map_arg(old[index_of(user)], get) for user in users]
    for user, result in zip(users, results, strict=True):
        if (
            isinstance(result, Node)
            and result in env.values()
            and old[index_of(user)] in kept
        ):
            # The caller's own value, which the views that it has made are views of.
            result.meta.update(user.meta)
        replace_node(user, result)
    for node in made:
        node.meta.update(
            {k: call.meta[k] for k in ("partitioner_tag",) if k in call.meta}
        )
    return made

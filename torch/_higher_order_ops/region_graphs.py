"""Graph surgery at a region's border, for Dynamo's graphs and for ATen graphs alike."""

from __future__ import annotations

import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node
from torch.fx.graph_module import _get_attr
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


class CannotKeepRegion(Exception):
    """The text completes "it was inlined, because ..."."""


def _value_key(node: Node) -> str:
    return "example_value" if "example_value" in node.meta else "val"


def value_of(node: object) -> Any:
    return node.meta.get(_value_key(node)) if isinstance(node, Node) else node


def source_line(node: Node) -> str | None:
    """The innermost line of the user's code."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{file}:{line}" for file, line in frames if not file.startswith(torch.__path__[0])]
    return own[-1] if own else None


def storages(value: object) -> set[StorageWeakRef]:
    found = set()
    for leaf in pytree.tree_leaves(value):
        if is_traceable_wrapper_subclass(leaf):
            found |= storages([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, torch.Tensor) and torch._C._has_storage(leaf):
            found.add(StorageWeakRef(leaf.untyped_storage()))
    return found


def unbacked_symbols(values: object) -> set[Any]:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    symbolic = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    leaves = [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, symbolic)]
    return set(free_unbacked_symbols(leaves))


def may_overlap(a: Any, b: Any) -> bool:
    if not storages(a) & storages(b):
        return False
    if any(is_traceable_wrapper_subclass(x) or x._has_symbolic_sizes_strides for x in (a, b)):
        return True
    return bool(torch._C._dynamo.guards.compute_overlapping_tensors([a, b], symbolic=False))


def calls_by_body(gm: GraphModule) -> dict[GraphModule, list[Node]]:
    """Every direct region call under ``gm``. A body comes after the bodies that it calls."""
    calls: dict[GraphModule, list[Node]] = {}
    seen = set()

    def visit(module: GraphModule) -> None:
        for node in module.graph.find_nodes(op="get_attr"):
            child = _get_attr(module, node.target)
            if isinstance(child, GraphModule):
                if child not in seen:
                    seen.add(child)
                    visit(child)
                for user in node.users:
                    if user.target is torch.ops.higher_order.invoke_subgraph:
                        calls.setdefault(child, []).append(user)

    visit(gm)
    return calls


def take_result(call: Node, index: int, like: Node) -> Node:
    """Result ``index`` of the call, at the graph's insertion point."""
    result = call.graph.call_function(operator.getitem, (call, index))
    kept = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id", "nn_module_stack")
    result.meta = {key: call.meta[key] for key in kept if key in call.meta}
    result.meta[_value_key(call)] = value_of(like)
    return result


def set_outputs(body: GraphModule, calls: Sequence[Node], outputs: Sequence[Any]) -> None:
    body.graph.output_node().args = (tuple(outputs),)
    body.recompile()
    for call in calls:
        call.meta[_value_key(call)] = tuple(map(value_of, outputs))


def replace_node(result: Node, value: Any) -> None:
    """Unlike ``replace_all_uses_with``, the value may be a constant."""
    for reader in list(result.users):
        reader.args, reader.kwargs = map_arg(
            (reader.args, reader.kwargs), lambda node: value if node is result else node
        )
    result.graph.erase_node(result)


def splice(call: Node, outline: GraphModule) -> None:
    """Replaces a call by the nodes of a graph with the body's signature, such as the body."""
    gm = call.graph.owning_module
    body_node, _, *operands = call.args
    env = dict(zip(outline.graph.find_nodes(op="placeholder"), operands, strict=True))
    with gm.graph.inserting_before(call):
        for node in outline.graph.find_nodes(op="get_attr"):
            name = _adopt(gm, f"{body_node.target}_{node.target}", _get_attr(outline, node.target))
            env[node] = gm.graph.get_attr(name)
            env[node].meta.update(node.meta)
        results = gm.graph.graph_copy(outline.graph, env)
    for user in list(call.users):
        replace_node(user, results[user.args[1]])
    gm.graph.erase_node(call)
    _drop_if_unused(body_node)


def retarget(call: Node, body: GraphModule, identifier: str) -> None:
    """Makes a call run another body with the same signature."""
    old, _, *operands = call.args
    with call.graph.inserting_before(call):
        new = call.graph.get_attr(_adopt(call.graph.owning_module, identifier, body))
    call.args = new, identifier, *operands
    _drop_if_unused(old)


def _drop_if_unused(attribute: Node) -> None:
    graph = attribute.graph
    if not attribute.users:
        graph.erase_node(attribute)
        if all(node.target != attribute.target for node in graph.find_nodes(op="get_attr")):
            graph.owning_module.delete_submodule(attribute.target)


def _adopt(gm: GraphModule, stem: str, value: object) -> str:
    names = (f"{stem}{f'_{n}' if n else ''}".replace(".", "_") for n in itertools.count())
    name = next(name for name in names if getattr(gm, name, value) is value)
    setattr(gm, name, value)
    return name


def _aliased_source(node: Node) -> Node | None:
    own = storages(value_of(node))
    return next((n for n in node.all_input_nodes if own & storages(value_of(n))), None)


def _owner(node: Node) -> Node:
    """The node that allocates ``node``'s memory, or the placeholder that brings it."""
    while (source := _aliased_source(node)) is not None:
        if node.target is operator.getitem and isinstance(value_of(source), (list, tuple)):
            if _aliased_source(source) is None:
                break  # one of several new tensors
        node = source
    return node


def _same_tensor(node: Node) -> Node | None:
    """The input that an op returned as it is, maybe in a list. In-place ops do."""
    source = _aliased_source(node)
    is_item = node.target is operator.getitem and isinstance(value_of(source), (list, tuple))
    inputs = (source if is_item else node).all_input_nodes  # type: ignore[union-attr]
    return next((n for n in inputs if value_of(n) is value_of(node)), None)


def _is_size_arithmetic(node: Node) -> bool:
    is_size = isinstance(value_of(node), (torch.SymInt, torch.SymBool))
    reads = [value_of(source) for source in node.all_input_nodes]
    return is_size and node.op != "placeholder" and all(isinstance(x, torch.SymInt) for x in reads)


def move_aliases_out(
    body: GraphModule,
    calls: Sequence[Node],
    may_move: Callable[[Node], bool] = lambda node: True,
    only_tensors: bool = False,
) -> list[Node]:
    """Leaves the body only outputs that share no memory, with each other or with an input.

    The callers make the views instead, where every later pass can see what they alias.
    With ``only_tensors`` they also make constants and sizes. Returns the callers' new nodes.
    """
    old = list(body.graph.output_node().args[0])
    tensors = [n for n in old if isinstance(n, Node) and isinstance(value_of(n), torch.Tensor)]
    sharers = Counter(map(_owner, tensors))
    moved: dict[Node, Node | None] = {}  # to the node that it is the same tensor as, if any
    kept: dict[Any, None] = {}

    def require(node: Node) -> None:
        is_tensor = bool(storages(value_of(node)))
        owner = _owner(node) if is_tensor else node
        if node.op == "placeholder" or node in moved:
            return
        if node is not owner and (owner.op == "placeholder" or sharers[owner] > 1):
            moved[node] = _same_tensor(node)
            if isinstance(node.target, HigherOrderOperator) or not (moved[node] or may_move(node)):
                maker = getattr(node.target, "__name__", node.target)
                raise CannotKeepRegion(f"it returns an alias made by {maker}")
            for needed in [moved[node]] if moved[node] else node.all_input_nodes:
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
    if [*kept] == [n for n in old if isinstance(n, Node)] and not (only_tensors and constants):
        return []
    made = [node for call in calls for node in _rewire(call, body, old, [*kept], moved)]
    set_outputs(body, calls, [*kept])
    for node in reversed(body.graph.nodes):
        if node in moved and moved[node] is None and not node.users:
            body.graph.erase_node(node)
    body.recompile()
    return made


def _rewire(
    call: Node, body: GraphModule, old: list[Any], kept: list[Node], moved: dict[Node, Node | None]
) -> list[Node]:
    placeholders = body.graph.find_nodes(op="placeholder")
    env: dict[Node, Any] = dict(zip(placeholders, call.args[2:], strict=True))
    users: list[Any] = list(call.users)
    made: list[Node] = []

    def get(node: Node) -> Node:
        if node not in env:
            if same := moved[node]:
                return get(same)
            env[node] = call.graph.node_copy(node, get)
            made.append(env[node])
        return env[node]

    with call.graph.inserting_before(call.next):
        env.update({node: take_result(call, index, node) for index, node in enumerate(kept)})
        results = [map_arg(old[user.args[1]], get) for user in users]
    for user, result in zip(users, results, strict=True):
        if isinstance(result, Node) and result in env.values() and old[user.args[1]] in kept:
            # The caller's own value, which the views that it has made are views of.
            result.meta.update(user.meta)
        replace_node(user, result)
    for node in made:
        node.meta.update({k: call.meta[k] for k in ("partitioner_tag",) if k in call.meta})
    return made

"""Read-only questions about region calls, for Dynamo's graphs and for ATen graphs alike."""

from __future__ import annotations

import re
from typing import Any, cast, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node
from torch.fx.graph_module import _get_attr
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


if TYPE_CHECKING:
    from collections.abc import Iterator

    import sympy


def value_key(node: Node) -> str:
    """Return the key of the node's fake value, which Dynamo and ``make_fx`` name differently."""
    return "example_value" if "example_value" in node.meta else "val"


def value_of(argument: object) -> Any:
    """Return a node's fake value. Any other argument is its own value."""
    return (
        argument.meta.get(value_key(argument))
        if isinstance(argument, Node)
        else argument
    )


def inputs_of(gm: GraphModule) -> list[Node]:
    return gm.graph.find_nodes(op="placeholder")


def outputs_of(gm: GraphModule) -> list[Any]:
    """Return the graph's outputs: nodes, and maybe constants."""
    return list(cast("tuple[Any, ...]", gm.graph.output_node().args[0]))


def operands_of(call: Node) -> list[Node]:
    return cast("list[Node]", list(call.args[2:]))


def identifier_of(call: Node) -> str:
    """Return the name under which the stages cache what they make of the call's body."""
    return cast("str", call.args[1])


def index_of(result: Node) -> int:
    """Return the position that a ``getitem`` takes."""
    return cast("int", result.args[1])


def owner_of(node: Node) -> GraphModule:
    return cast("GraphModule", node.graph.owning_module)


def attribute_of(node: Node) -> Any:
    """Return what a ``get_attr`` reads."""
    return _get_attr(owner_of(node), cast("str", node.target))


def graphs_in(gm: torch.nn.Module) -> Iterator[GraphModule]:
    """Yield the module and its subgraphs, at any depth."""
    return (module for module in gm.modules() if isinstance(module, GraphModule))


def direct_calls(gm: GraphModule) -> list[Node]:
    return gm.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )


def body_of(owner: GraphModule, node: Node) -> GraphModule | None:
    """Return the body that a node calls, also through ``auto_functionalized`` or an effect."""
    hop = torch.ops.higher_order.invoke_subgraph
    if node.op != "call_function" or not isinstance(node.target, HigherOrderOperator):
        return None
    if node.target is hop or any(argument is hop for argument in node.args[:2]):
        for source in node.all_input_nodes:
            if source.op == "get_attr":
                body = _get_attr(owner, cast("str", source.target))
                if isinstance(body, GraphModule):
                    return body
    return None


def calls_in(gm: GraphModule) -> Iterator[tuple[Node, GraphModule]]:
    """Yield the region calls of one graph, with their bodies."""
    for node in list(gm.graph.nodes):
        if (body := body_of(gm, node)) is not None:
            yield node, body


def calls_by_body(gm: GraphModule) -> dict[GraphModule, list[Node]]:
    """Return every direct region call under ``gm``. A body comes after the bodies that it calls."""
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


def source_line(node: Node) -> str | None:
    """Return the innermost line of the user's code that made the node."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [
        f"{file}:{line}"
        for file, line in frames
        if not file.startswith(torch.__path__[0])
    ]
    return own[-1] if own else None


def storages(value: object) -> set[StorageWeakRef]:
    """Return the memory of all tensors in a value, those inside subclasses included."""
    found = set()
    for leaf in pytree.tree_leaves(value):
        if is_traceable_wrapper_subclass(leaf):
            found |= storages(
                [getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]]
            )
        elif isinstance(leaf, torch.Tensor) and torch._C._has_storage(leaf):
            found.add(StorageWeakRef(leaf.untyped_storage()))
    return found


def unbacked_symbols(values: object) -> set[sympy.Symbol]:
    # Imported here because it loads sympy, and `import torch` loads this file.
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    symbolic = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    leaves = [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, symbolic)]
    return set(free_unbacked_symbols(leaves))


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not storages(a) & storages(b):
        return False
    if any(
        is_traceable_wrapper_subclass(x) or x._has_symbolic_sizes_strides
        for x in (a, b)
    ):
        return True
    return bool(
        torch._C._dynamo.guards.compute_overlapping_tensors([a, b], symbolic=False)
    )

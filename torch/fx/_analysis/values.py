"""A graph's nodes and their fake values, and the memory that those share."""

from __future__ import annotations

import re
from typing import Any, cast, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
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


def tensors_in(value: object) -> list[torch.Tensor]:
    return [
        leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)
    ]


def holds_tensors(node: object) -> bool:
    return isinstance(node, Node) and bool(tensors_in(value_of(node)))


def nodes_in(value: object) -> list[Node]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Node)]


def inputs_of(gm: GraphModule) -> list[Node]:
    return gm.graph.find_nodes(op="placeholder")


def outputs_of(gm: GraphModule) -> list[Any]:
    """Return the graph's outputs: nodes, and maybe constants."""
    return list(cast("tuple[Any, ...]", gm.graph.output_node().args[0]))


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

"""A copy of a graph's data flow, without the nodes that only reshape or cast a tensor."""

from __future__ import annotations

import operator
from typing import cast, TYPE_CHECKING

import torch
from torch.fx import Graph, Node
from torch.fx._analysis.layouts import same_numel, same_size, shape_of
from torch.fx._analysis.values import holds_tensors, value_of

from .spelling import CAST, spelling_of


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


aten = torch.ops.aten

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_RESHAPES = frozenset(
    [
        *(aten.view.default, aten.reshape.default, aten._unsafe_view.default),
        *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
        *(aten.unsqueeze.default, aten.alias.default, aten.clone.default),
    ]
)
_SLICES = _RESHAPES - {aten.clone.default, aten._unsafe_view.default} | {
    *(aten.slice.Tensor, aten.select.int, aten.unbind.int, operator.getitem),
    *(aten.split.Tensor, aten.split_with_sizes.default),
}


def _source(node: Node) -> Node:
    """Return what a reshape or a cast is applied to."""
    return cast("Node", node.args[0])


def keeps_order(node: Node) -> bool:
    """Return whether the node holds its input's elements, in the same row-major order."""
    target, arguments = spelling_of(node)
    if target is CAST:
        return all(value_of(x).dtype in _FLOATS for x in (node, _source(node)))
    if target is aten.permute.default:
        shape, dims = shape_of(_source(node)), arguments["dims"]
        moved = [dim % len(shape) for dim in dims if not same_size(shape[dim], 1)]
        return moved == sorted(moved)
    if target in (aten.expand.default, aten.slice.Tensor, aten.select.int):
        return same_numel(node, _source(node))
    return target in _RESHAPES


def rearranges(node: Node) -> bool:
    """Return whether the node is of a kind that keeps the order of elements at some sizes."""
    return node.target in (aten.permute.default, aten.expand.default) or keeps_order(
        node
    )


def merge_equal_slices(graph: Graph) -> None:
    """Make all readers of equal slices read the first, so that a pattern sees one operand."""
    first: dict[object, Node] = {}
    for node in graph.nodes:
        if node.target in _SLICES and all(user.op != "output" for user in node.users):
            key = node.target, str((node.args, node.kwargs, node.meta.get("custom")))
            if first.setdefault(key, node) is not node:
                node.replace_all_uses_with(first[key])
                graph.erase_node(node)


class Skeleton:
    """Each node stands for one of the graph's, and has its tensor operands as its arguments."""

    def __init__(
        self, graph: Graph, is_dropped: Callable[[Node], bool] = keeps_order
    ) -> None:
        self.graph = Graph()
        self.node_for: dict[Node, Node] = {}
        for node in filter(holds_tensors, graph.nodes):
            spelling = spelling_of(node)
            if not callable(
                spelling.target
            ):  # an input, or a method that no pattern knows
                own = self.graph.placeholder(node.name)
            elif is_dropped(node) and node.args[0] in self.node_for:
                self.node_for[node] = self.node_for[node.args[0]]
                continue
            else:
                operands = tuple(self.node_for[x] for x in spelling.operands)
                own = self.graph.call_function(spelling.target, operands)
            own.meta["original"] = node
            self.node_for[node] = own

    def is_dropped(self, node: Node) -> bool:
        return node in self.node_for and original(self.node_for[node]) is not node

    def upstream(self, node: Node) -> Iterator[Node]:
        """Yield the node, and what it is a reshape or cast of, as far back as that goes."""
        yield node
        if self.is_dropped(node):
            yield from self.upstream(_source(node))

    def downstream(self, node: Node) -> Iterator[Node]:
        """Yield the node, and all of its reshapes and casts."""
        yield node
        for user in filter(self.is_dropped, node.users):
            yield from self.downstream(user)

    def last_cast(self, node: Node) -> Node:
        """Return the node, or the cast to a narrower dtype that all of its uses go through."""
        result = node
        while len(node.users) == 1 and self.is_dropped(node := next(iter(node.users))):
            if value_of(node).itemsize < value_of(result).itemsize:
                result = node
        return result


def original(node: Node) -> Node:
    """Return the node of the real graph that this one stands for. A real one stands for itself."""
    return node.meta.get("original", node)

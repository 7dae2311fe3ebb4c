"""A copy of a graph's data flow, without the nodes that only reshape or cast a tensor."""

from __future__ import annotations

import math
from typing import Any, cast, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._ordered_set import OrderedSet

from ...op_arguments import bind


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence


aten = torch.ops.aten
Size = int | torch.SymInt

_CAST = torch.ops.prims.convert_element_type.default
_FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])
_RESHAPES = frozenset(
    [
        *(
            aten.view.default,
            aten.reshape.default,
            aten._unsafe_view.default,
            aten.alias.default,
        ),
        *(
            aten.squeeze.default,
            aten.squeeze.dim,
            aten.squeeze.dims,
            aten.unsqueeze.default,
        ),
        aten.clone.default,
    ]
)


def same_size(a: Size, b: Size) -> bool:
    """Return whether two sizes are equal for all inputs. This adds no guard."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def shape_of(node: Node) -> list[Size]:
    """Return the shape, with a plain int for each size that is known."""
    return [
        int(size.node.expr)
        if isinstance(size, torch.SymInt) and size.node.expr.is_number
        else size
        for size in node.meta["val"].shape
    ]


def numel(node: Node) -> Size:
    return math.prod(shape_of(node))


def holds_tensors(node: object) -> bool:
    leaves = pytree.tree_leaves(node.meta.get("val")) if isinstance(node, Node) else ()
    return any(isinstance(leaf, torch.Tensor) for leaf in leaves)


def arguments_of(node: Node) -> dict[Any, Any]:
    """Return all of a call's arguments, by name where its operator has a schema."""
    if isinstance(node.target, OpOverload):
        return bind(node.target, node.args, node.kwargs)
    return dict(enumerate(node.args)) | dict(node.kwargs)


def operands_of(node: Node) -> list[Node]:
    """Return the tensors that a call reads, in order and with repeats."""
    return list(
        filter(holds_tensors, pytree.tree_leaves(list(arguments_of(node).values())))
    )


def _source(node: Node) -> Node:
    """Return what a reshape or a cast is applied to."""
    return cast("Node", node.args[0])


def keeps_order(node: Node) -> bool:
    """Return whether the node holds its input's elements, in the same row-major order."""
    if node.target is _CAST:
        return (
            OrderedSet([node.meta["val"].dtype, _source(node).meta["val"].dtype])
            <= _FLOATS
        )
    if node.target is aten.permute.default:
        shape, dims = shape_of(_source(node)), arguments_of(node)["dims"]
        moved = [dim % len(shape) for dim in dims if not same_size(shape[dim], 1)]
        return moved == sorted(moved)
    if node.target in (aten.expand.default, aten.slice.Tensor):
        return same_size(numel(node), numel(_source(node)))
    return node.target in _RESHAPES


def rearranges(node: Node) -> bool:
    """Return whether the node is of a kind that keeps the order of elements at some sizes."""
    return node.target in (aten.permute.default, aten.expand.default) or keeps_order(
        node
    )


class Skeleton:
    """Each node stands for one of the graph's, and has its tensor operands as its arguments."""

    def __init__(
        self, graph: Graph, is_dropped: Callable[[Node], bool] = keeps_order
    ) -> None:
        self.graph = Graph()
        self.node_for: dict[Node, Node] = {}
        for node in filter(holds_tensors, graph.nodes):
            if node.op != "call_function":
                own = self.graph.placeholder(node.name)
            elif is_dropped(node) and node.args[0] in self.node_for:
                self.node_for[node] = self.node_for[node.args[0]]
                continue
            else:
                operands = tuple(
                    self.node_for[operand] for operand in operands_of(node)
                )
                own = self.graph.call_function(node.target, operands)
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


def original(node: Node) -> Node:
    """Return the node of the real graph that a skeleton's node stands for."""
    return node.meta["original"]

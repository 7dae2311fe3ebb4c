"""Runs a recipe on a few rows of its mask at a time, so that the square never exists whole."""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch
from torch.fx._analysis.layouts import same_numel, same_shape, shape_of
from torch.fx._analysis.values import value_of


if TYPE_CHECKING:
    from collections.abc import Collection

    from torch.fx import Graph, Node

_MOST_ELEMENTS = 2**22
_ELEMENTWISE = frozenset([
    "and", "or", "xor", "invert", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "neg",
    "logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_not",
    "where", "masked_fill", "to", "bool", "float", "contiguous", "clone",
])  # fmt: skip


def name_of(node: Node) -> str:
    """In-place ops cannot be part of a recipe, so no underscore matters."""
    return getattr(node.target, "__name__", str(node.target)).strip("_")


def by_rows(nodes: Collection[Node], tests: Collection[Node]) -> set[Node]:
    """Return the square values that can be made, and are only read, a block of rows at a time."""
    found: set[Node] = set()
    for node in sorted(nodes, reverse=True):
        shape = shape_of(node) if torch.is_tensor(value_of(node)) else []
        if len(shape) < 2 or not same_shape(shape[-2:], shape[-1:] * 2):
            continue
        users = [x for x in node.users if x in nodes]
        if all(x in found or x in tests for x in users) and keeps_rows(node):
            found.add(node)
    return found


def keeps_rows(node: Node) -> bool:
    if node.target is operator.getitem:
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        is_whole = all(
            x in (None, ...) or (isinstance(x, slice) and not (x.start or x.step))
            for x in index
        )
        source: Any = node.args[0]
        return (
            is_whole
            and same_numel(node, source)
            and same_shape(shape_of(source)[-2:], shape_of(node)[-2:])
        )
    if name_of(node) == "expand":
        return len(node.args) > 2 and not node.kwargs
    return node.op != "placeholder" and name_of(node) in _ELEMENTWISE


class InBlocks(torch.fx.Interpreter):
    """The graph returns tests, each an ``all`` of a square. A node's meta says if it goes by rows."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self.rows, self.height, self.width = slice(0, 0), 0, 1
        self.whole: dict[Node, Any] = {}

    def run_all(self, *inputs: Any) -> list[bool]:
        # With no rows, this makes all that is not square, and shows how large a row is.
        answers = self.run(*inputs)
        step = max(_MOST_ELEMENTS // self.width, 1)
        for start in range(0, self.height, step):
            self.rows = slice(start, start + step)
            answers = answers & self.run(*inputs, initial_env=dict(self.whole))
        return answers.tolist()

    def run_node(self, node: Node) -> Any:
        if not node.meta.get("by_rows"):
            result = super().run_node(node)
            if node.op != "output" and all(
                x in self.whole for x in node.all_input_nodes
            ):
                self.whole[node] = result
            return result

        def operand(source: Node) -> Any:
            x = self.env[source]
            if (
                source.meta.get("by_rows")
                or not torch.is_tensor(x)
                or x.ndim < 2
                or x.shape[-2] == 1
            ):
                return x
            self.height = max(self.height, x.shape[-2])
            return x[..., self.rows, :]

        args: Any
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), operand)
        if name_of(node) == "expand":
            args = *args[:-2], -1 if args[0].ndim > 1 else 1, args[-1]
        result = getattr(self, node.op)(node.target, args, kwargs)
        self.width = max(self.width, result.shape[:-2].numel() * result.shape[-1])
        return result

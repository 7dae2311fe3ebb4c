"""Cuts a body at some of its ops, for Dynamo's graphs and for ATen graphs alike.

A body ``before; op; after`` becomes two smaller regions, and an *outline* ``before(); op; after()``
with the body's signature, which can stand in for each call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._analysis.effects import returned_argument
from torch.fx._analysis.values import attribute_of, inputs_of, value_key, value_of

from .info import inherit_info


Test = Callable[[Node], bool]
_SIZES = torch.SymInt, torch.SymFloat, torch.SymBool


class _Copier:
    """Copies nodes into a graph, each with the free nodes that it needs."""

    def __init__(
        self, graph: Graph, is_free: Test, from_outside: Callable[[Node], Node]
    ) -> None:
        self.graph, self.is_free, self.from_outside = graph, is_free, from_outside
        self.env: dict[Node, Node] = {}

    def copy(self, node: Node) -> Node:
        self.env[node] = self.graph.node_copy(node, self.get)
        return self.env[node]

    def get(self, node: Node) -> Node:
        if node not in self.env:
            if self.is_free(node):
                self.copy(node)
            elif (written := returned_argument(node)) is not None:
                self.env[node] = self.get(written)
            else:
                self.env[node] = self.from_outside(node)
        return self.env[node]


class _Piece:
    """A run of a body's nodes."""

    def __init__(self, nodes: list[Node], sizes: list[Node], is_free: Test) -> None:
        self.operands: list[Node] = []
        self.results: list[Node] = []
        self.graph = Graph()
        self.copier = _Copier(self.graph, is_free, self._take)
        for size in sizes:  # tensors may be sized by symbols that no node mentions
            self.copier.get(size)
        for node in nodes:
            self.copier.copy(node)

    def _take(self, node: Node) -> Node:
        first = next(
            (n for n in self.graph.nodes if n.op != "placeholder"), self.graph._root
        )
        with self.graph.inserting_before(first):
            placeholder = self.graph.placeholder(f"arg{len(self.operands)}")
        placeholder.meta[value_key(node)] = value_of(node)
        self.operands.append(node)
        return placeholder

    def finish(self, body: GraphModule) -> GraphModule:
        self.graph.output(tuple(self.copier.env[node] for node in self.results))
        module = GraphModule(body, self.graph)
        inherit_info(module, body, same_signature=False)
        return module


def _runs(
    body: GraphModule, cuts: Test, is_free: Test
) -> list[tuple[list[Node], bool]]:
    """Return the body's work in order: each run of nodes, and whether it is a cut."""
    runs: list[tuple[list[Node], bool]] = []
    run_of: dict[Node, list[Node]] = {}
    for node in body.graph.nodes:
        if node.op in ("placeholder", "output") or is_free(node):
            continue
        if node.target is operator.getitem and isinstance(
            value_of(node.args[0]), (tuple, list)
        ):
            if (run := run_of.get(node.all_input_nodes[0])) is not None:
                run_of[node] = run
                run.append(node)
                continue
        if (is_cut := cuts(node)) or not runs or runs[-1][1]:
            runs.append(([], is_cut))
        run_of[node] = runs[-1][0]
        run_of[node].append(node)
    return runs


def outline(
    body: GraphModule,
    cuts: Test,
    is_free: Test,
    stem: str,
    is_lifted: Test = lambda node: True,
) -> tuple[GraphModule, list[Node]]:
    """Return the outline, and its calls of the pieces, whose names start with ``stem``.

    A free node costs nothing, so whoever needs it makes it again. A cut that is not lifted becomes
    a piece of its own.
    """
    graph, key = Graph(), value_key(inputs_of(body)[0])
    modules: dict[str, Any] = {
        node.target: attribute_of(node) for node in body.graph.find_nodes(op="get_attr")
    }
    made_by: dict[Node, tuple[_Piece, Node]] = {}
    pieces: dict[str, tuple[_Piece, Node]] = {}

    def result_of_piece(node: Node) -> Node:
        piece, call = made_by[node]
        piece.results.append(node)
        result = graph.call_function(operator.getitem, (call, len(piece.results) - 1))
        result.meta[key] = value_of(node)
        return result

    copier = _Copier(graph, is_free, result_of_piece)
    sizes = [node for node in inputs_of(body) if isinstance(value_of(node), _SIZES)]
    for node in inputs_of(body):
        copier.copy(node)
    for nodes, is_cut in _runs(body, cuts, is_free):
        piece = _Piece(nodes, sizes, is_free)
        takes_tensors = any(
            torch.is_tensor(value_of(operand)) for operand in piece.operands
        )
        if (is_cut and is_lifted(nodes[0])) or not takes_tensors:
            for node in nodes:
                copier.copy(node)
            continue
        name = f"{stem}{len(pieces)}"
        arguments: Any = graph.get_attr(name), name, *map(copier.get, piece.operands)
        call = graph.call_function(torch.ops.higher_order.invoke_subgraph, arguments)
        call.meta["stack_trace"] = nodes[0].meta.get("stack_trace")
        made_by.update(dict.fromkeys(nodes, (piece, call)))
        pieces[name] = piece, call
    copier.copy(body.graph.output_node())
    for name, (piece, call) in pieces.items():
        modules[name] = piece.finish(body)
        call.meta[key] = tuple(map(value_of, piece.results))
    return GraphModule(modules, graph), [call for _, call in pieces.values()]

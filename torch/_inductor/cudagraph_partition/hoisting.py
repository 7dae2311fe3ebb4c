"""Lifts the ops at which CUDA graphs may split out of their regions.

A body ``before; op; after`` becomes two smaller regions, and each call becomes
``before(); op; after()`` in the caller. The pieces are still compiled once. The scheduler then
partitions one flat graph, so the end of a layer shares a CUDA graph with the start of the next,
and static inputs, mutations and partition indices need no second treatment.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch._higher_order_ops.regions.info import inherit_info
from torch._higher_order_ops.regions.surgery import splice
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import is_sym_node  # type: ignore[attr-defined]
from torch.fx.graph_module import _get_attr

from .. import config
from ..utils import is_cudagraph_unsafe_fx_node
from .splits import captures_graphs, may_split, region_wants_graphs

invoke_subgraph = torch.ops.higher_order.invoke_subgraph
_CONTROL_FLOW = {"cond", "switch", "while_loop", "while_loop_stack_output"}


def hoist_split_ops(gm: GraphModule) -> None:
    """Runs after the post-grad passes, when mutations are explicit and in program order."""
    if config.graph_partition and captures_graphs():
        _hoist(gm, {})


def _hoist(gm: GraphModule, outlines: dict[GraphModule, GraphModule | None]) -> None:
    for call in gm.graph.find_nodes(op="call_function", target=invoke_subgraph):
        body = _get_attr(gm, call.args[0].target)
        if body not in outlines:
            _hoist(body, outlines)
            outlines[body] = _outline(body) if _is_divisible(body) else None
        if (outline := outlines[body]) is not None:
            splice(call, outline)
            gm.recompile()


def _may_split(owner: GraphModule, node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        listed = may_split(node.target)
        return listed or is_cudagraph_unsafe_fx_node(node)
    if not isinstance(node.target, HigherOrderOperator):
        return False
    if node.target is not invoke_subgraph:
        return node.target.name() in _CONTROL_FLOW
    body = _get_attr(owner, cast(str, node.all_input_nodes[0].target))
    return region_wants_graphs(body) is not None or any(
        _may_split(body, inner) for inner in body.graph.nodes
    )


def _is_divisible(body: GraphModule) -> bool:
    nodes = body.graph.nodes
    return (
        region_wants_graphs(body) is not False
        and any(_may_split(body, node) for node in nodes)
        # In the caller, every call would define the same data-dependent size.
        and not any(node.meta.get("unbacked_bindings") for node in nodes)
    )


def _is_free(node: Node) -> bool:
    """Views, sizes and constants cost nothing, so whoever needs one makes it again."""
    if node.target is operator.getitem:
        return _is_free(node.all_input_nodes[0])
    if isinstance(node.target, OpOverload):
        if node.target.is_view or node.target is torch.ops.aten._unsafe_view.default:
            return not may_split(node.target)
    return node.op == "get_attr" or (node.op == "call_function" and is_sym_node(node))


def _written_argument(node: Node) -> Node | None:
    """The argument that an in-place op returns."""
    if isinstance(node.target, OpOverload) and len(returns := node.target._schema.returns) == 1:
        if returns[0].alias_info is not None and returns[0].alias_info.is_write:
            return node.kwargs.get("out", node.args[0])  # type: ignore[return-value]
    return None


class _Copier:
    """Copies nodes into a graph. Only whole buffers come from outside, so none alias."""

    def __init__(self, graph: Graph, from_outside: Callable[[Node], Node]) -> None:
        self.graph, self.from_outside = graph, from_outside
        self.env: dict[Node, Node] = {}

    def copy(self, node: Node) -> Node:
        self.env[node] = self.graph.node_copy(node, self.get)
        return self.env[node]

    def get(self, node: Node) -> Node:
        if node not in self.env:
            if _is_free(node):
                self.copy(node)
            elif (written := _written_argument(node)) is not None:
                self.env[node] = self.get(written)
            else:
                self.env[node] = self.from_outside(node)
        return self.env[node]


class _Piece:
    """A run of a body's nodes, and the call that stands for it in the outline."""

    def __init__(self, nodes: list[Node], sizes: list[Node]) -> None:
        self.operands: list[Node] = []
        self.results: list[Node] = []
        self.graph = Graph()
        self.copier = _Copier(self.graph, self._take)
        for size in sizes:  # tensors may be sized by symbols that no node mentions
            self.copier.get(size)
        for node in nodes:
            self.copier.copy(node)

    def _take(self, node: Node) -> Node:
        first = next((n for n in self.graph.nodes if n.op != "placeholder"), self.graph._root)
        with self.graph.inserting_before(first):
            placeholder = self.graph.placeholder(f"arg{len(self.operands)}")
        placeholder.meta["val"] = node.meta.get("val")
        self.operands.append(node)
        return placeholder

    def finish(self, body: GraphModule) -> GraphModule:
        from ..compile_fx import record_original_output_strides

        output = self.graph.output(tuple(self.copier.env[node] for node in self.results))
        output.meta["user_visible_output_idxs"] = list(range(len(self.results)))
        module = GraphModule(body, self.graph)
        inherit_info(module, body, same_signature=False)
        record_original_output_strides(module)
        return module


def _runs(body: GraphModule) -> list[tuple[list[Node], bool]]:
    """The body's work in order: each run of nodes, and whether it is an op that may split."""
    runs: list[tuple[list[Node], bool]] = []
    run_of: dict[Node, list[Node]] = {}
    is_open = False
    for node in body.graph.nodes:
        if node.op in ("placeholder", "output") or _is_free(node):
            continue
        if node.target is operator.getitem and node.args[0] in run_of:
            run_of[node] = run_of[node.args[0]]
        else:
            splits = _may_split(body, node)
            if splits or not is_open:
                runs.append(([], splits and isinstance(node.target, OpOverload)))
            is_open = not splits
            run_of[node] = runs[-1][0]
        run_of[node].append(node)
    return runs


def _outline(body: GraphModule) -> GraphModule:
    """A graph with the body's signature, made of calls to its pieces and of the split ops."""
    graph = Graph()
    modules: dict[str, Any] = {
        node.target: _get_attr(body, node.target) for node in body.graph.find_nodes(op="get_attr")
    }
    made_by: dict[Node, tuple[_Piece, Node]] = {}
    pieces: dict[str, tuple[_Piece, Node]] = {}

    def result_of_piece(node: Node) -> Node:
        piece, call = made_by[node]
        piece.results.append(node)
        result = graph.call_function(operator.getitem, (call, len(piece.results) - 1))
        result.meta["val"] = node.meta["val"]
        return result

    copier = _Copier(graph, result_of_piece)
    placeholders = body.graph.find_nodes(op="placeholder")
    for node in placeholders:
        copier.copy(node)
    for nodes, is_split_op in _runs(body):
        piece = _Piece(nodes, [node for node in placeholders if is_sym_node(node)])
        examples = [operand.meta.get("val") for operand in piece.operands]
        if is_split_op or not any(isinstance(example, torch.Tensor) for example in examples):
            for node in nodes:
                copier.copy(node)
            continue
        name = f"piece{len(pieces)}"
        operands = [copier.get(operand) for operand in piece.operands]
        call = graph.call_function(invoke_subgraph, (graph.get_attr(name), name, *operands))
        # Every call must pass the strides that the piece is compiled for.
        call.meta["eager_input_vals"] = (None, None, *examples), {}
        call.meta["stack_trace"] = nodes[0].meta.get("stack_trace")
        made_by.update(dict.fromkeys(nodes, (piece, call)))
        pieces[name] = piece, call
    copier.copy(body.graph.output_node())
    for name, (piece, call) in pieces.items():
        modules[name] = piece.finish(body)
        call.meta["val"] = tuple(node.meta["val"] for node in piece.results)
    return GraphModule(modules, graph)

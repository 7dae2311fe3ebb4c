"""Adds a call of a traced body to the graph."""

from __future__ import annotations

import functools
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.regions.graphs import identifier_of, operands_of
from torch._higher_order_ops.regions.options import annotate_call, OPTIONS
from torch._higher_order_ops.regions.surgery import copy_body
from torch._library.fake_class_registry import FakeScriptObject
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node, Proxy
from torch.fx._analysis.values import (
    graphs_in,
    inputs_of,
    storages,
    unbacked_symbols,
    value_of,
)
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import config
from ...variables.builder import wrap_fx_proxy
from ..literals import literal_in, literals_of
from ..sharing import exposes_size_from_data
from .causes import Cause, MustTrace
from .heap import same_constant
from .observations import Number, Observations, Use


if TYPE_CHECKING:
    from collections.abc import Callable

    from ...output_graph import OutputGraph
    from .matching import Match


_ARITHMETIC = [
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *(torch.add, torch.sub, torch.mul, torch.div, "add", "sub", "mul", "div"),
]


def outermost(output: OutputGraph, node: Node) -> Proxy | Node:
    """Return the proxy that an input of the graph being traced was lifted from, if any."""
    found: Any = node
    tracer = output.current_tracer
    while tracer.parent is not None:
        for outer, inner in tracer.lifted_freevars.items():
            if inner.node is _node(found):
                found = outer
                break
        tracer = tracer.parent
    return found


def _node(x: Proxy | Node) -> Node:
    return x.node if isinstance(x, Proxy) else x


class TracedCall:
    def __init__(self, seen: Observations, call: Node, handed_out: set[int]) -> None:
        """Dynamo makes each intermediate a result. Code sees only those ``handed_out``."""
        output = seen.heap.output
        self.call, self.identifier = call, identifier_of(call)
        self.body = output.nn_modules[self.identifier]
        self._literals = self._find_literals(seen)
        origins = [outermost(output, node) for node in operands_of(call)]
        self.nodes = list(map(_node, origins))
        self._operands = [self._operand(seen, origin) for origin in origins]
        given, self._results = list(map(value_of, self.nodes)), list(value_of(call))
        self._written = [
            position
            for position, use in enumerate(self._operands)
            if isinstance(use, Use) and seen.was_written(use)
        ]
        if any(given[position].requires_grad for position in self._written):
            raise MustTrace(
                Cause.OPERATION, "it writes to a tensor that needs a gradient"
            )
        written = storages([given[position] for position in self._written])
        for use, node in zip(self._operands, inputs_of(self.body), strict=True):
            # Verifying compares the inputs' offsets too.
            if isinstance(use, Use) and not config.verify_region_reuse:
                use.ignores_offset = _is_only_read(node, value_of(use.node), written)
        self._handed_out = handed_out
        visible = [self._results[index] for index in handed_out]
        # Only running the body would bring the known value of a small tensor up to date.
        has_known_values = any(getattr(x, "constant", None) is not None for x in given)
        self._has_plain_results = (
            _are_plain(visible, storages(given)) and not has_known_values
        )
        nodes = [node for graph in graphs_in(self.body) for node in graph.graph.nodes]
        values = (
            self._results if self._has_plain_results else list(map(value_of, nodes))
        )
        # Only a size of one of its tensors is sure to be the same in a call that matches.
        tensors = list(filter(torch.is_tensor, given))
        unshared = unbacked_symbols([*values, *given]) - unbacked_symbols(tensors)
        if unshared or exposes_size_from_data(self.body):
            raise MustTrace(Cause.OPERATION, "it computes a size from data")

    def _find_literals(self, seen: Observations) -> list[tuple[int, Number]]:
        """Return each number with the position of its literal. The body may be an equal one."""
        found = []
        for literal, number in seen.literals:
            graph = literal.node.graph
            traced = [x.node for x in map(literal_in, graph.nodes) if x]
            if literal.node not in traced or len(traced) != len(literals_of(self.body)):
                raise MustTrace(
                    Cause.NUMBER, "it passes a number to an op that it does not use"
                )
            found.append((traced.index(literal.node), number))
        return found

    def body_for(self, match: Match) -> GraphModule:
        """Return the traced body, or a copy with the later call's floats."""
        values = [
            (position, match.value(number)) for position, number in self._literals
        ]
        literals = literals_of(self.body) if values else []
        if all(
            same_constant(literals[position].value, value) for position, value in values
        ):
            return self.body
        copy = copy_body(self.body)
        literals = literals_of(copy)
        for position, value in values:
            literals[position].assign(value)
        copy.recompile()
        return copy

    @staticmethod
    def _operand(seen: Observations, origin: Proxy | Node) -> Use | Proxy:
        node, output = _node(origin), seen.heap.output
        value = value_of(node)
        if isinstance(value, torch.SymInt) and node.graph is output.root_tracer.graph:
            return (
                origin if isinstance(origin, Proxy) else Proxy(node, output.root_tracer)
            )
        source = getattr(node.meta.get("grapharg"), "source", None)
        # A device mesh is such an object.
        if source is not None and isinstance(value, FakeScriptObject):
            return (
                origin if isinstance(origin, Proxy) else Proxy(node, output.root_tracer)
            )
        if source in output.input_source_to_var and isinstance(value, torch.Tensor):
            seen.use(output.input_source_to_var[source], node)
        if use := next((use for use in seen.uses.values() if use.node is node), None):
            return use
        raise MustTrace(
            Cause.SHARING, f"it reaches a {type(value).__name__} in an unknown way"
        )

    def operands(self, match: Match) -> list[Proxy]:
        for node in self.nodes:
            if isinstance(value_of(node), FakeScriptObject):
                source, read = node.meta["grapharg"].source, match.heap.value
                if read(match.roots.move(source)) is not read(source):
                    raise MustTrace(Cause.DIFFERS, f"{source.name} is another object")
        return [
            match.variable(x).proxy if isinstance(x, Use) else x for x in self._operands
        ]

    def emit(
        self, tx: Any, body: GraphModule, operands: list[Proxy]
    ) -> Callable[[int], Any]:
        """Add the call. Return a function that gives the variable of a result."""
        given = [value_of(operand.node) for operand in operands]
        with tx.fake_mode, enable_python_dispatcher(), torch._C.DisableTorchFunction():
            if self._has_plain_results:
                values = list(self._results)
                for index in self._handed_out:
                    values[index] = _fresh(values[index])
                # Make Dynamo forget what item() gave for these.
                for position in self._written:
                    torch.autograd.graph.increment_version(given[position])
            else:
                values = list(body(*given))
        name = (
            self.identifier
            if body is self.body
            else tx.output.install_subgraph("subgraph", body)
        )
        arguments = tx.output.create_proxy("get_attr", name, (), {}), name, *operands
        call = tx.output.create_proxy("call_function", self.call.target, arguments, {})
        call.node.meta["example_value"] = tuple(values)
        if (options := self.call.meta.get("custom", {}).get(OPTIONS)) is not None:
            annotate_call(call.node, options)

        @functools.cache
        def result_at(index: int) -> Any:
            proxy = tx.output.create_proxy(
                "call_function", operator.getitem, (call, index), {}
            )
            return wrap_fx_proxy(tx, proxy, example_value=values[index])

        return result_at


def _is_only_read(taken: Node, given: Any, written: set[Any]) -> bool:
    """Return whether a body only does arithmetic with an input. A view of it may hold its offset."""
    return (
        type(given) is FakeTensor
        and not storages(given) & written
        and all(user.target in _ARITHMETIC for user in taken.users)
    )


def _are_plain(results: list[Any], taken: set[Any]) -> bool:
    """Return whether each tensor has memory of its own, so that an empty one can stand for it."""
    for value in filter(torch.is_tensor, results):
        if (
            type(value) is not FakeTensor
            or value.layout != torch.strided
            or value.constant is not None
            or storages(value) & taken
            or not statically_known_true(value.storage_offset() == 0)
            or any(statically_known_true(stride == 0) for stride in value.stride())
            or value.is_conj()
            or value.is_neg()
        ):
            return False
        taken |= storages(value)
    return True


def _fresh(like: Any) -> Any:
    if not torch.is_tensor(like):
        return like
    fresh = torch.empty_strided(
        like.shape, like.stride(), dtype=like.dtype, device=like.device
    )
    # A leaf that needs a gradient could not be updated in place.
    with torch.enable_grad():
        return fresh.copy_(like) if like.requires_grad else fresh

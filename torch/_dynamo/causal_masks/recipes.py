"""Computes an attention mask apart from the model. See Note [Causal masks]."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.graphs import (
    attribute_of,
    graphs_in,
    operands_of,
    storages,
    value_of,
)
from torch._higher_order_ops.regions.info import region_info
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode

from ..guards import _get_closure_vars


if TYPE_CHECKING:
    from torch._guards import Source
    from torch._ops import OpOverload

# For each input of a subgraph, its caller's operand and the caller's own scope.
Scope = Mapping[Node, tuple[Any, "Scope"]]

_PURE_MODULES = (
    "torch",
    "torch._C._nn",
    "torch.nn.functional",
    "torch.functional",
    "_operator",
)
_MOST_OPS = 200


class Unknown(Exception):
    """The mask may depend on more than constants, sizes and integer inputs."""


class Recipes:
    """Adds nodes to the end of the outermost graph, and knows which ones."""

    def __init__(self, gm: GraphModule) -> None:
        self.gm, self.graph = gm, gm.graph
        self.added: dict[str, Node] = {}

    @functools.cached_property
    def _written(self) -> set[Any]:
        return storages([*map(value_of, _unseen_writes(self.gm))])

    @functools.cached_property
    def _sizes(self) -> dict[object, Node]:
        return {
            value_of(node).node.expr: node
            for node in reversed(self.graph.nodes)
            if isinstance(value_of(node), torch.SymInt)
        }

    def tests_of(self, mask: Node, scope: Scope) -> tuple[Node, Node]:
        """Return nodes for whether the mask is causal, and whether it hides all later positions."""
        self._seen: dict[tuple[Node, int], Any] = {}
        add, own = self._add, self._repeat(mask, scope)
        if (dtype := value_of(own).dtype) == torch.bool:
            shows, hides = own, add(operator.invert, own)
        else:
            shows, hides = (
                add(operator.eq, own, 0),
                add(operator.le, own, torch.finfo(dtype).min),
            )
        past = add(torch.tril, add(torch.ones_like, own, dtype=torch.bool))
        return (
            add(torch.all, add(torch.where, past, shows, hides)),
            add(torch.all, add(operator.or_, past, hides)),
        )

    def require(self, test: Node) -> None:
        message = (
            "This graph is for a causal attention mask, and its guards were dropped."
        )
        self._add(torch._assert_async, test, message)

    def remove_unused(self) -> None:
        for node in reversed(self.added.values()):
            if not node.users and node.target is not torch._assert_async:
                self.graph.erase_node(node)

    def _add(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        fakes, named = torch.fx.node.map_arg((args, kwargs), value_of)
        with fakes[0].fake_mode:
            return self._node(
                "call_function", target, args, kwargs, target(*fakes, **named)
            )

    def _node(
        self, op: str, target: Any, args: Any, kwargs: Any, example: object
    ) -> Node:
        if (key := repr((target, args, kwargs))) not in self.added:
            with self.graph.inserting_before(self.graph.output_node()):
                self.added[key] = self.graph.create_node(op, target, args, kwargs)
            self.added[key].meta["example_value"] = example
        return self.added[key]

    def _repeat(self, node: Any, scope: Scope) -> Any:
        if not isinstance(node, Node):
            return node
        if (key := (node, id(scope))) not in self._seen:
            self._seen[key] = None
            if len(self._seen) > _MOST_OPS:
                raise Unknown
            self._seen[key] = self._repeat_once(node, scope)
        return self._seen[key]

    def _repeat_once(self, node: Node, scope: Scope) -> Any:
        x = value_of(node)
        if isinstance(x, torch.SymInt) and x.node.expr.is_number:
            return int(x.node.expr)
        if (
            isinstance(x, torch.SymInt)
            and x.node.expr in self._sizes
            and x.node.hint is not None
        ):
            return self._sizes[x.node.expr]
        if isinstance(x, torch.Tensor):
            # Views share the version, so it tells of any write in the whole graph.
            if (
                type(x) is not FakeTensor
                or x.requires_grad
                or x.is_inference()
                or x._version
            ):
                raise Unknown
            if storages(x) & self._written:
                raise Unknown
        if node in scope:
            return self._repeat(*scope[node])
        if node.op == "placeholder":
            is_integer = isinstance(x, torch.Tensor) and not x.is_floating_point()
            if is_integer and node.graph is self.graph and _source_of(node):
                return node
            raise Unknown
        if (
            node.op != "call_method"
            and getattr(node.target, "__module__", "") not in _PURE_MODULES
        ):
            raise Unknown
        repeat = functools.partial(self._repeat, scope=scope)
        return self._node(
            node.op,
            node.target,
            *torch.fx.node.map_arg((node.args, node.kwargs), repeat),
            x,
        )


def _unseen_writes(gm: GraphModule) -> Iterator[Node]:
    """Yield what may be written to by nodes that were never run on their fake values."""
    for node in (node for graph in graphs_in(gm) for node in graph.graph.nodes):
        if node.target is torch.ops.higher_order.invoke_subgraph:
            operands = operands_of(node)
            written = region_info(attribute_of(node.all_input_nodes[0])).mutated_inputs
            yield from (
                operands if written is None else map(operands.__getitem__, written)
            )
        elif "triton" in (name := getattr(node.target, "__name__", str(node.target))):
            yield from node.all_input_nodes
        elif name.startswith("copy_"):  # a region's write, moved to its caller
            yield from node.all_input_nodes[:1]


def _source_of(placeholder: Node) -> Source | None:
    return getattr(placeholder.meta.get("grapharg"), "source", None)


class Evaluator:
    """Answers tests for the values in a frame. It holds no fake tensor, since a guard keeps it."""

    def __init__(self, tests: Sequence[Node], frame_globals: dict[str, Any]) -> None:
        self.scope = {**_get_closure_vars(), "G": frame_globals}
        self.sources: list[Source] = []
        graph = Graph()

        @functools.cache
        def read(source: Source) -> Node:
            self.sources.append(source)
            return graph.placeholder(f"input{len(self.sources)}")

        @functools.cache
        def copy(node: Node) -> Node:
            if isinstance(size := value_of(node), torch.SymInt):
                symbols = list(size.node.expr.free_symbols)
                values = (
                    read(size.node.shape_env.var_to_sources[s][0]) for s in symbols
                )
                return graph.call_function(
                    _substituting(size.node.expr, symbols), (*values,)
                )
            if node.op == "placeholder":
                return read(_source_of(node))
            arguments = torch.fx.node.map_arg((node.args, node.kwargs), copy)
            return graph.create_node(node.op, node.target, *arguments)

        graph.output(graph.call_function(torch.stack, ([*map(copy, tests)],)))
        self.graph = graph

    def __call__(self, frame_locals: dict[str, Any]) -> list[bool]:
        scope, cache = self.scope | {"L": frame_locals}, {}  # type: ignore[var-annotated]
        inputs = [source.get_value(scope, {}, cache) for source in self.sources]  # type: ignore[arg-type]
        return (
            torch.fx.Interpreter(torch.nn.Module(), graph=self.graph)
            .run(*inputs)
            .tolist()
        )

    def at_compile_time(self, frame_locals: dict[str, Any]) -> list[bool]:
        try:
            with unset_fake_temporarily(), _OnlyPureOps():
                return self(frame_locals)
        except Exception as error:
            # The program's own run reports it, if it is the program's.
            raise Unknown from error


def _substituting(expression: Any, symbols: Sequence[Any]) -> Callable[..., int]:
    def size(*values: int) -> int:
        return int(expression.subs(zip(symbols, values, strict=True)))

    return size


class _OnlyPureOps(TorchDispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name()
        if op.namespace != "aten" or is_random or op._schema.is_mutable:
            raise Unknown
        return op(*args, **(kwargs or {}))

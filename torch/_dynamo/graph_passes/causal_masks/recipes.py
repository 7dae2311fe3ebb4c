"""Computes an attention mask apart from the model. See Note [Causal masks]."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx._analysis.effects import is_pure_op
from torch.fx._analysis.errors import report_if_internal
from torch.fx._analysis.layouts import shape_of
from torch.fx._analysis.values import storages, unbacked_symbols, value_of
from torch.utils._python_dispatch import TorchDispatchMode

from ...guards import _get_closure_vars
from .blocks import by_rows, InBlocks
from .writes import Writes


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
    """The mask is left as it is. The message says why, after "because"."""


class Recipes:
    """Adds nodes to the end of the outermost graph, and knows which ones."""

    def __init__(self, gm: GraphModule) -> None:
        self.gm, self.graph = gm, gm.graph
        self.added: dict[str, Node] = {}

    @functools.cached_property
    def _writes(self) -> Writes:
        return Writes(self.gm)

    @functools.cached_property
    def _sizes(self) -> dict[object, Node]:
        return {
            value_of(node).node.expr: node
            for node in reversed(self.graph.nodes)
            if isinstance(value_of(node), torch.SymInt)
        }

    def repeat(self, mask: Node, scope: Scope) -> Node:
        """Return a node of the outermost graph with the mask's value."""
        self._seen: dict[tuple[Node, int], Any] = {}
        return self._repeat(mask, scope)

    def tests_of(self, own: Node) -> tuple[Node, Node]:
        """Return nodes for whether a repeated mask is causal, and whether it hides all later positions."""
        add = self.add
        if (dtype := value_of(own).dtype) == torch.bool:
            shows, hides = own, add(operator.invert, own)
        else:
            shows, hides = (
                add(operator.eq, own, 0),
                add(operator.le, own, torch.finfo(dtype).min),
            )
        columns = add(torch.arange, self.size(own, -1), device=value_of(own).device)
        past = add(operator.ge, add(operator.getitem, columns, (..., None)), columns)
        return (
            add(torch.all, add(torch.where, past, shows, hides)),
            add(torch.all, add(operator.or_, past, hides)),
        )

    def size(self, node: Node, dim: int) -> Node | int:
        if isinstance(size := shape_of(node)[dim], int):
            return size
        return self._sizes.get(size.node.expr) or self._node(
            "call_method", "size", (node, dim), {}, size
        )

    def move_before(self, user: Node, nodes: Iterable[Node]) -> None:
        for node in (x for x in nodes if x > user):
            if node not in self.added.values():
                raise Unknown(f"its size {node} is not known early enough")
            self.move_before(user, node.all_input_nodes)
            user.prepend(node)

    def require(self, test: Node) -> None:
        message = (
            "This graph is for a causal attention mask, and its guards were dropped."
        )
        self.add(torch._assert_async, test, message)

    def remove_unused(self) -> None:
        for node in reversed(self.added.values()):
            if not node.users and node.target is not torch._assert_async:
                self.graph.erase_node(node)

    def add(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        if known := self.added.get(_key(target, args, kwargs)):
            return known
        fakes, named = torch.fx.node.map_arg((args, kwargs), value_of)
        with TracingContext.get().fake_mode:  # type: ignore[union-attr]
            return self._node(
                "call_function", target, args, kwargs, target(*fakes, **named)
            )

    def _node(
        self, op: str, target: Any, args: Any, kwargs: Any, example: object
    ) -> Node:
        if (key := _key(target, args, kwargs)) not in self.added:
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
                raise Unknown(f"it takes more than {_MOST_OPS} ops")
            self._seen[key] = self._repeat_once(node, scope)
        return self._seen[key]

    def _repeat_once(self, node: Node, scope: Scope) -> Any:
        x = value_of(node)
        if isinstance(x, torch.SymInt) and x.node.expr.is_number:
            return int(x.node.expr)
        if unbacked_symbols(x):
            raise Unknown("it depends on a number that is read from a tensor")
        if isinstance(x, torch.SymInt) and x.node.expr in self._sizes:
            return self._sizes[x.node.expr]
        if isinstance(x, torch.Tensor):
            if type(x) is not FakeTensor or x.requires_grad or not storages(x):
                raise Unknown(f"{node} needs a gradient, or is no plain tensor")
            if writer := self._writes.writer_of(x):
                raise Unknown(f"{writer} may write to {node}")
        if node in scope:
            return self._repeat(*scope[node])
        if node.op == "placeholder":
            is_integer = isinstance(x, torch.Tensor) and not x.is_floating_point()
            if is_integer and node.graph is self.graph and _source_of(node):
                return node
            raise Unknown(f"it depends on {node}, which is no tensor of integers")
        if (
            node.op != "call_method"
            and getattr(node.target, "__module__", "") not in _PURE_MODULES
        ):
            raise Unknown(f"it comes from {node}, which may not be pure")
        repeat = functools.partial(self._repeat, scope=scope)
        return self._node(
            node.op,
            node.target,
            *torch.fx.node.map_arg((node.args, node.kwargs), repeat),
            x,
        )


def _key(target: Any, args: Any, kwargs: Any) -> str:
    return repr((target, args, kwargs))


def _source_of(placeholder: Node) -> Source | None:
    return getattr(placeholder.meta.get("grapharg"), "source", None)


class Evaluator:
    """Answers tests for the values in a frame. It holds no fake tensor, since a guard keeps it."""

    def __init__(self, tests: Sequence[Node], frame_globals: dict[str, Any]) -> None:
        self.scope = {**_get_closure_vars(), "G": frame_globals}
        self.sources: list[Source] = []
        self.tensors: set[Source] = set()
        graph = Graph()
        copies: dict[Node, Node] = {}

        @functools.cache
        def read(source: Source) -> Node:
            self.sources.append(source)
            return graph.placeholder(f"input{len(self.sources)}")

        @functools.cache
        def copy(node: Node) -> Node:
            if isinstance(size := value_of(node), torch.SymInt):
                symbols = list(size.node.expr.free_symbols)
                known = size.node.shape_env.var_to_sources
                if not all(map(known.get, symbols)):
                    raise Unknown(f"no input gives the size {node}")
                values = (read(known[symbol][0]) for symbol in symbols)
                return graph.call_function(
                    _substituting(size.node.expr, symbols), (*values,)
                )
            if node.op == "placeholder":
                self.tensors.add(source := cast("Source", _source_of(node)))
                return read(source)
            arguments = torch.fx.node.map_arg((node.args, node.kwargs), copy)
            copies[node] = graph.create_node(node.op, node.target, *arguments)
            return copies[node]

        graph.output(graph.call_function(torch.stack, ([*map(copy, tests)],)))
        for node in by_rows(copies, tests):
            copies[node].meta["by_rows"] = True
        self.graph = graph

    def inputs(self, frame_locals: dict[str, Any]) -> tuple[Any, ...]:
        scope, cache = self.scope | {"L": frame_locals}, {}  # type: ignore[var-annotated]
        return tuple(source.get_value(scope, {}, cache) for source in self.sources)  # type: ignore[arg-type]

    def __call__(self, *inputs: Any) -> list[bool]:
        return InBlocks(self.graph).run_all(*inputs)

    def at_compile_time(self, frame_locals: dict[str, Any]) -> list[bool]:
        try:
            with unset_fake_temporarily(), _OnlyPureOps():
                return self(*self.inputs(frame_locals))
        except Exception as error:
            report_if_internal(error)
            # The program's own run reports it, if it is the program's.
            raise Unknown("it is random, or cannot be computed apart") from error


def _substituting(expression: Any, symbols: Sequence[Any]) -> Callable[..., int]:
    def size(*values: int) -> int:
        return int(expression.subs(zip(symbols, values, strict=True)))

    return size


class _OnlyPureOps(TorchDispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op.namespace != "aten" or not is_pure_op(op):
            raise Unknown(op.name())
        return op(*args, **(kwargs or {}))

"""A part of Dynamo's graph that a candidate may replace. See Note [Tuning with gradients]."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.regions.ambient import AmbientState
from torch._higher_order_ops.regions.graphs import storages, unbacked_symbols, value_of
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import disable_autocast_cache
from torch.fx.node import map_arg
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import TorchDispatchMode

from ...virtualized import V
from ..call import tensors_in


if TYPE_CHECKING:
    from ..options import Registration


States = Mapping[Node, AmbientState]


@dataclass(eq=False)
class Site:
    options: Registration
    # Nodes and constants, by the names that candidates take them by.
    arguments: dict[str, Any]
    results: list[Node]
    is_builtin: bool = False
    arrange: Callable[[dict[str, Any]], None] | None = None  # as a pattern's
    untimed: str | None = None  # why the first candidate is taken without a contest
    # The casts of arguments that autocast made.
    casts: dict[Node, torch.dtype] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        """Return the code between the arguments and the results, in the graph's order."""
        found: OrderedSet[Node] = OrderedSet()
        queue, given = list(self.results), nodes_in(self.arguments)
        while queue:
            node = queue.pop()
            if node not in found and node not in given and tensors_in(value_of(node)):
                found.add(node)
                queue.extend(node.all_input_nodes)
        return sorted(found)

    @cached_property
    def inputs(self) -> list[Node]:
        """Return the distinct argument nodes, and then the other sizes that are read."""
        read = [
            n
            for node in self.nodes
            for n in node.all_input_nodes
            if n not in self.nodes
        ]
        return list(dict.fromkeys([*nodes_in(self.arguments), *read]))

    def obstacle(self) -> str | None:
        """Return why one call, where the last node is, could not stand for the nodes."""
        first, last = self.nodes[0], self.nodes[-1]
        values = pytree.tree_leaves([*map(value_of, [*self.inputs, *self.results])])
        if not all(type(x) in (FakeTensor, torch.SymInt) for x in values):
            return "it works on more than plain tensors and sizes"
        if unbacked_symbols(values) or not all(map(is_pure, self.nodes)):
            return "it writes to a tensor, or reads one that is no argument, or a size from data"
        if storages([*map(value_of, self.results)]) & storages(
            [*map(value_of, self.inputs)]
        ):
            return "it returns a view of an argument"
        users = (
            user
            for node in self.results
            for user in node.users
            if user not in self.nodes
        )
        if any(node < last for node in users) or any(
            node > last for node in self.inputs
        ):
            return "a result is used in the middle of it"
        read, node = OrderedSet[Any](), first
        while node is not last:
            touched = storages([*map(value_of, node.all_input_nodes)])
            if node in self.nodes:
                read |= touched | storages(value_of(node))
            elif touched & read and not is_pure(node):
                return "a tensor is written to in the middle of it"
            node = node.next
        return None


def nodes_in(value: object) -> list[Node]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Node)]


def like(value: Any) -> Any:
    """Return the value with new fake tensors, which have its layouts and need no gradient."""

    def empty(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    with V.fake_mode:
        return pytree.tree_map_only(torch.Tensor, empty, value)


@contextlib.contextmanager
def running_in(state: AmbientState) -> Iterator[None]:
    with state.restored(), disable_autocast_cache():
        with torch.set_grad_enabled(state.grad_enabled and torch.is_grad_enabled()):
            yield


def as_function(
    nodes: Sequence[Node],
    inputs: Sequence[Node],
    results: Sequence[Node],
    states: States,
) -> Callable[[Sequence[Any]], list[Any]]:
    """Return a function that runs the nodes as they are now, each under its own autocast state."""
    steps = [(node, node.op, node.target, node.args, node.kwargs) for node in nodes]

    def run(values: Sequence[Any]) -> list[Any]:
        env = dict(zip(inputs, values, strict=True))
        for node, kind, target, *arguments in steps:
            with running_in(states[node]):
                env[node] = _call(kind, target, *map_arg(arguments, env.__getitem__))  # type: ignore[type-var]
        return [env[node] for node in results]

    return run


def _call(kind: str, target: Any, args: Any, kwargs: Any) -> Any:
    if kind == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


class _RefusingWrites(TorchDispatchMode):
    """Higher-order operators are refused by the base class."""

    def __init__(self, inputs: object) -> None:
        super().__init__()
        self.memory = storages(inputs)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(op, OpOverload) or (
            op._schema.is_mutable and storages((args, kwargs)) & self.memory
        ):
            raise NotImplementedError(f"{op} may write to its arguments")
        return op(*args, **kwargs or {})


def is_pure(node: Node) -> bool:
    """Return whether the node is seen to compute tensors or sizes, and to write to no argument."""
    leaves = pytree.tree_leaves([*map(value_of, [node, *node.all_input_nodes])])
    if (
        node.op not in ("call_function", "call_method")
        or isinstance(node.target, HigherOrderOperator)
        or not all(type(x) in (FakeTensor, torch.SymInt, int) for x in leaves)
        or unbacked_symbols(leaves)
    ):
        return False
    args, kwargs = like(map_arg((node.args, node.kwargs), value_of))
    try:
        with (
            V.fake_mode,
            V.fake_mode.shape_env.suppress_guards(),
            enable_python_dispatcher(),
        ):
            with _RefusingWrites((args, kwargs)):
                _call(node.op, node.target, args, kwargs)
    except Exception:
        return False
    return True

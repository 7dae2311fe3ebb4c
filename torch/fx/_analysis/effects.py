"""What a node reads, writes and draws.

Note [Effects of a node]
~~~~~~~~~~~~~~~~~~~~~~~~
Every pass that moves, repeats or replaces a node asks here, and no answer goes by an op's name.
Memory is known by the storages of fake values, so a write through any alias counts.

An operator's schema and tags say what it does. Dynamo's graph also calls Python functions and
methods. One of torch's is run again on its fake values, while its operators are watched. A call that
cannot be seen into may write to all that it reads.
"""

from __future__ import annotations

import contextlib
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from .arguments import bind
from .errors import ignoring_foreign_errors
from .values import attribute_of, inputs_of, storages, tensors_in, value_of


if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from torch.multiprocessing.reductions import StorageWeakRef

    Memory = set[StorageWeakRef]

aten = torch.ops.aten
_UNINITIALIZED = {
    *(aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided),
    *(aten.new_empty, aten.new_empty_strided),
}
# These higher-order operators return new values in place of writing.
_FUNCTIONAL = (
    "auto_functionalized",
    "auto_functionalized_v2",
    "triton_kernel_wrapper_functional",
)
# These pass their arguments, from a position on, to a subgraph as they are.
_FIRST_OPERAND = {"invoke_subgraph": 2, "tag_activation_checkpoint": 1}
# Some schemas of normalization ops hide their writes to these.
_STATISTICS = "running_mean", "running_var"


def reads(node: Node) -> Memory:
    return storages([*map(value_of, node.all_input_nodes)])


def written_arguments(op: OpOverload) -> list[str]:
    """Return the names of the arguments that the op's schema says it writes to."""
    return [a.name for a in op._schema.arguments if a.alias_info and a.is_write]


def returned_argument(node: Node) -> Node | None:
    """Return the argument that an in-place op returns."""
    op = node.target
    if not isinstance(op, OpOverload) or len(op._schema.returns) != 1:
        return None
    if (alias := op._schema.returns[0].alias_info) is None or not alias.is_write:
        return None
    return bind(op, node.args, node.kwargs)[written_arguments(op)[0]]


def subgraph_inputs(call: Node) -> dict[Node, Any] | None:
    """Return the operand behind each input, for a call whose subgraph gets them as they are."""
    op = call.target
    if not isinstance(op, HigherOrderOperator) or op.name() not in _FIRST_OPERAND:
        return None
    inputs = inputs_of(attribute_of(call.all_input_nodes[0]))
    return dict(zip(inputs, call.args[_FIRST_OPERAND[op.name()] :], strict=True))


def writes(node: Node, trusts_schemas: bool = True) -> Memory:
    """Return the memory that the node may write to.

    Without ``trusts_schemas``, a custom op may write to any argument, as it can in eager.
    """
    op = node.target
    if node.op not in ("call_function", "call_method"):
        return set()
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    if isinstance(op, OpOverload):
        return _written_by(op, args, kwargs, trusts_schemas)
    if (operands := subgraph_inputs(node)) is not None:
        inside = graph_writes(attribute_of(node.all_input_nodes[0]), trusts_schemas)
        # A body that is shared has the fake values of its first call.
        written = (operands[x] for x in operands if storages(value_of(x)) & inside)
        return storages([*map(value_of, written)])
    if isinstance(op, HigherOrderOperator):
        return set() if op.name() in _FUNCTIONAL else reads(node)
    if op is operator.getitem or not (memory := reads(node)):
        return set()
    package = (getattr(op, "__module__", None) or "").partition(".")[0]
    if node.op == "call_function" and package not in ("torch", "_operator", "builtins"):
        return memory
    mode: Any = maybe_get_fake_mode(first := tensors_in((args, kwargs))[0])
    function: Any = op if callable(op) else getattr(type(args[0]), op, None)
    # A call that was traced under autocast may have operands of several dtypes.
    for state in (
        contextlib.nullcontext,
        lambda: torch.autocast(first.device.type, cache_enabled=False),
    ):
        with (
            ignoring_foreign_errors(),  # it needs other state that it was traced in
            mode,
            mode.shape_env.ignore_fresh_unbacked_symbols(),
            mode.shape_env.suppress_guards(),
            torch.no_grad(),
            enable_python_dispatcher(),
            state(),
            _Watcher(trusts_schemas) as watcher,
        ):
            function(*args, **kwargs)
            return watcher.written & memory
    return memory


def graph_writes(gm: GraphModule, trusts_schemas: bool = True) -> Memory:
    """Return all memory that the graph may write to after it has been made."""
    return set().union(*(writes(node, trusts_schemas) for node in gm.graph.nodes))


def _written_by(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], trusts_schemas: bool
) -> Memory:
    names = written_arguments(op)
    if not trusts_schemas:
        # set_ makes an alias.
        if op.namespace not in ("aten", "prim") or torch.Tag.inplace_view in op.tags:
            return storages((args, kwargs))
        names += _STATISTICS
    return storages([*map(bind(op, args, kwargs).get, names)]) if names else set()


class _Watcher(TorchDispatchMode):
    """Notes what ops would write to, and leaves the fake values as they are."""

    def __init__(self, trusts_schemas: bool) -> None:
        super().__init__()
        self.trusts_schemas = trusts_schemas
        self.written: Memory = set()

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.written |= _written_by(op, args, kwargs or {}, self.trusts_schemas)
        if not op._schema.is_mutable:
            return op(*args, **kwargs or {})
        return args[0] if op._schema.returns else None


def may_draw(op: object) -> bool:
    """Return whether some call of the op advances a random generator."""
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def draws(node: Node) -> bool:
    """Return whether running an ATen node again would give other results, or advance a generator."""
    op = node.target
    if isinstance(op, HigherOrderOperator):
        inner = (attribute_of(x) for x in node.all_input_nodes if x.op == "get_attr")
        graphs = (x.graph for x in inner if isinstance(x, GraphModule))
        return any(map(may_draw, node.args)) or any(
            draws(x) for graph in graphs for x in graph.nodes
        )
    # Attention is tagged as random whether or not it drops anything.
    return may_draw(op) and bool(bind(op, node.args, node.kwargs).get("dropout_p", 1))  # type: ignore[arg-type]


def is_pure_op(op: object) -> bool:
    """Return whether the op writes to nothing, and always gives equal results for equal arguments."""
    return isinstance(op, OpOverload) and not (
        op._schema.is_mutable or may_draw(op) or op.overloadpacket in _UNINITIALIZED
    )

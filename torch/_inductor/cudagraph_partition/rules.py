"""The registry of partition rules, and how one is asked."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TYPE_CHECKING
from typing_extensions import Self

import torch
import torch.utils._pytree as pytree
from torch._dynamo.utils import warn_once
from torch._higher_order_ops.regions.options import SAFEGUARDS
from torch._library.custom_ops import CustomOpDef
from torch._library.utils import lookup_op
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.compiler._cache_keys import premises
from torch.compiler._cache_keys.frozen_arguments import FrozenArguments
from torch.fx._analysis.arguments import bind
from torch.fx._analysis.size_guards import size_guards_are_checked
from torch.fx._analysis.values import graphs_in
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    GuardOnDataDependentSymNode,
)

from ..virtualized import V


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node


log = logging.getLogger(__name__)

Rule = Callable[..., "bool | torch.SymBool"]

# Integrators save and restore this with copy, clear and update, so it is never rebound.
_custom_should_partition_fns: dict[OpOverload, Rule] = {}


class PartitionRuleError(RuntimeError):
    """A partition rule raised, or gave no valid answer."""


class PartitionRuleHandle:
    """Undoes a registration, on ``remove()`` or at the end of a ``with`` block."""

    def __init__(self, ops: Sequence[OpOverload], rule: Rule) -> None:
        self._rule = rule
        self._replaced = {op: _custom_should_partition_fns.get(op) for op in ops}

    def remove(self) -> None:
        """Removes the rule, unless a later registration has replaced it."""
        self._undo(restore=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo(restore=True)

    def _undo(self, restore: bool) -> None:
        replaced, self._replaced = self._replaced, {}
        for op, previous in replaced.items():
            if _custom_should_partition_fns.get(op) is self._rule:
                del _custom_should_partition_fns[op]
                if restore and previous is not None:
                    _custom_should_partition_fns[op] = previous


def register_should_partition_rule(
    op: OpOverload | OpOverloadPacket | CustomOpDef, func: Rule
) -> PartitionRuleHandle:
    """Lets ``func`` decide which calls of ``op`` run outside CUDA graphs.

    Args:
        op: an operator overload. A packet or a ``custom_op`` stands for all its overloads.
        func: gets each call's arguments, with fake tensors for tensors. True keeps the call out
            of the graphs. False leaves it to Inductor's own checks.

    Returns:
        A handle with ``remove()``. As a context manager, it puts back the rule it replaced.

    Example::

        register_should_partition_rule(torch.ops.mylib.attention, lambda q, *rest: q.shape[0] > 1)
    """
    if isinstance(op, CustomOpDef):
        ops = [op._opoverload]
    elif isinstance(op, OpOverloadPacket):
        ops = [getattr(op, overload) for overload in op.overloads()]
    elif isinstance(op, OpOverload):
        ops = [op]
    else:
        raise TypeError(
            f"A partition rule needs an operator such as torch.ops.mylib.attention, got {op!r}. "
            "For a higher-order operator, register the rule on the operators inside it."
        )
    if not callable(func):
        raise TypeError(f"The partition rule for {op} must be callable, got {func!r}")
    handle = PartitionRuleHandle(ops, func)
    _custom_should_partition_fns.update(dict.fromkeys(ops, func))
    return handle


def has_rule(op: object) -> bool:
    return isinstance(op, OpOverload) and op in _custom_should_partition_fns


def ask_rule(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | None:
    """Why the op's rule splits at this call, or None if it does not."""
    arguments = bind(op, args, kwargs)
    # Forward has asked about backward's sizes, and guarded on its answers.
    is_backward = getattr(V.graph, "is_backward", False) is True
    reason = _ask(op, arguments, is_backward)
    premises.note_question(
        _splits, (op.name(), is_backward), arguments, reason is not None
    )
    return reason


def _splits(subject: tuple[str, bool], arguments: dict[str, Any]) -> bool:
    op_name, is_backward = subject
    if not any(op.name() == op_name for op in _custom_should_partition_fns):
        raise premises.NotRegistered
    return _ask(lookup_op(op_name), arguments, is_backward) is not None


def _ask(op: OpOverload, arguments: dict[str, Any], is_backward: bool) -> str | None:
    if (reason := _verdict(op, arguments)) or is_backward or size_guards_are_checked():
        return reason
    if not _depends_on_sizes(op, arguments):
        return None
    reason = f"rule {_name(op)} depends on a dynamic size, and guards are dropped"
    warn_once(f"{op} is kept out of CUDA graphs at all sizes, because its {reason}.")
    return reason


def _depends_on_sizes(op: OpOverload, arguments: dict[str, Any]) -> bool:
    """Ask with new symbols, since the graph's own may have been guarded on already."""
    try:
        frozen = FrozenArguments.of(arguments)
    except TypeError:
        leaves = pytree.tree_leaves(arguments)
        return bool(
            free_symbols(
                [x for x in leaves if isinstance(x, (torch.Tensor, torch.SymInt))]
            )
        )
    with torch._guards.tracing(None), unset_fake_temporarily():
        fake_mode, fresh = frozen.thaw()
        assert fake_mode.shape_env is not None
        before = len(fake_mode.shape_env.guards)
        with V.set_fake_mode(fake_mode):
            _verdict(op, fresh)
    return len(fake_mode.shape_env.guards) > before


def _name(op: OpOverload) -> str:
    rule = _custom_should_partition_fns[op]
    return getattr(rule, "__qualname__", None) or repr(rule)


def _verdict(op: OpOverload, arguments: Mapping[str, Any]) -> str | None:
    rule, name, values = _custom_should_partition_fns[op], _name(op), dict(arguments)
    kwargs = {a.name: values.pop(a.name) for a in op._schema.arguments if a.kwarg_only}
    try:
        with V.fake_mode:
            verdict = rule(*values.values(), **kwargs)
            if isinstance(verdict, torch.SymBool):
                verdict = bool(verdict)  # guards on the answer
    except GuardOnDataDependentSymNode as error:
        reason = f"rule {name} depends on data: {error.cond}"
        log.info("Keeping %s out of CUDA graphs, because its %s", op, reason)
        return reason
    except Exception as error:
        raise PartitionRuleError(
            f"The partition rule {name} for {op} raised {type(error).__name__}: {error}. "
            f"It is called with fake tensors, as in {op._schema}."
        ) from error
    if not isinstance(verdict, bool):
        raise PartitionRuleError(
            f"The partition rule {name} for {op} returned {verdict!r}. Return True or False."
        )
    return f"rule {name}" if verdict else None


def cache_key() -> list[str]:
    """Return the ops that have a rule. See Note [Premises of a cached graph] for the rules."""
    return sorted(map(str, _custom_should_partition_fns))


def is_from_uncaptured_region(node: Node) -> bool:
    return "triton.cudagraphs" in node.meta.get("custom", {}).get(SAFEGUARDS, {})


def uncaptured_nodes(gm: GraphModule | None) -> list[str]:
    """Return the nodes of inlined regions that stay out of CUDA graphs. Keys omit node meta."""
    nodes = (
        node for graph in (graphs_in(gm) if gm else ()) for node in graph.graph.nodes
    )
    return [
        f"{i}:{node.name}"
        for i, node in enumerate(nodes)
        if is_from_uncaptured_region(node)
    ]

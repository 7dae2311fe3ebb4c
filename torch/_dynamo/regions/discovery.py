"""Makes each repeated block a region, under ``auto_compile_regions`` and the regional modes.

A block is called as if its class's ``forward`` had been decorated, so its hooks and its
``__call__`` stay outside the region. Nothing of the user's is changed: Dynamo decides at the moment
when it is about to inline ``forward``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import config, region_tracing
from ..backend_settings import backend_setting
from ..source import AttrSource, ChainedSource, DictGetItemSource, GetItemSource

if TYPE_CHECKING:
    from torch._guards import Source

    from ..symbolic_convert import InstructionTranslatorBase
    from ..variables.base import VariableTracker

_CONTAINERS = nn.ModuleList, nn.Sequential, nn.ModuleDict


def finding_regions(inline: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method by which Dynamo inlines a call of a Python function."""

    @functools.wraps(inline)
    def call(
        tx: InstructionTranslatorBase,
        fn: VariableTracker,
        args: Sequence[VariableTracker],
        kwargs: dict[str, VariableTracker],
        *more: Any,
        **named: Any,
    ) -> VariableTracker:
        output = tx.output
        if (
            (config.auto_compile_regions or backend_setting(output, "auto_compile_regions"))
            and not (vars(output).get("in_repeated_block") or region_tracing.in_region())
            and _is_forward_of_repeated_block(tx, _unbound(fn), args)
        ):
            vars(output)["in_repeated_block"] = True
            try:
                return _call_as_region(tx, _unbound(fn), args, kwargs)
            finally:
                vars(output)["in_repeated_block"] = False
        return inline(tx, fn, args, kwargs, *more, **named)

    return call


def _unbound(fn: VariableTracker) -> VariableTracker:
    # In newer releases a method holds its function. In older ones it is a kind of function.
    return vars(fn).get("im_func", fn)


def _is_forward_of_repeated_block(tx: Any, fn: Any, args: Sequence[Any]) -> bool:
    from ..variables import UnspecializedNNModuleVariable, UserFunctionVariable

    # A variable that is still lazy stays so: realizing it would add guards.
    if not (args and args[0].is_realized() and isinstance(fn, UserFunctionVariable)):
        return False
    block = args[0].realize()
    return (
        isinstance(block, UnspecializedNNModuleVariable)
        and fn.get_function() is getattr(type(block.value), "forward", None)
        and not hasattr(fn.get_function(), "__marked_compile_region_fn__")
        and sum(type(other) is type(block.value) for other in _siblings(tx, block.source)) > 1
    )


def _siblings(tx: Any, source: Source | None) -> Sequence[object]:
    """Return the contents of the container that the compiled code took a module from."""
    while isinstance(source, ChainedSource) and source.name == source.base.name:
        source = source.base  # a mark that says what kind of module it is
    if not isinstance(source, (DictGetItemSource, GetItemSource, AttrSource)):
        return ()
    holder = source.base
    while isinstance(holder, ChainedSource) and holder.name == holder.base.name:
        holder = holder.base
    if getattr(holder, "member", None) == "_modules":
        holder = holder.base
    container = _resolve(tx, holder)
    if isinstance(container, _CONTAINERS):
        return list(container._modules.values())
    if isinstance(container, dict):
        return list(container.values())
    return container if isinstance(container, (list, tuple)) else ()


def _resolve(tx: Any, source: Source) -> object:
    from ..guards import _get_closure_vars

    scope = {"L": tx.output.local_scope, "G": tx.output.global_scope}
    try:
        return eval(source.name, scope, dict(_get_closure_vars()))
    except (NameError, LookupError, AttributeError):  # made by the compiled code
        return None


def _call_as_region(
    tx: Any, fn: Any, args: Sequence[VariableTracker], kwargs: dict[str, VariableTracker]
) -> VariableTracker:
    from ..variables import UserFunctionVariable
    from ..variables.higher_order_ops import TorchHigherOrderOperatorVariable

    forward = UserFunctionVariable(fn.get_function(), source=getattr(fn, "source_fn", fn.source))
    name = region_tracing.region_name(forward)
    region_tracing.unmarked_regions(tx).add(name)
    if tx.output.current_tracer is not tx.output.root_tracer:
        # A checkpoint would save all that a region inside it saves.
        cause = "it is called under a checkpoint or another higher-order operator"
        region_tracing.record_inlined(tx, name, cause)
        return forward.call_function(tx, list(args), kwargs)
    operator = TorchHigherOrderOperatorVariable.make(torch.ops.higher_order.invoke_subgraph)
    return operator.call_function(tx, [forward, *args], kwargs)

"""Makes each repeated block a region, under ``auto_compile_regions`` and the regional modes.

A block is called as if its class's ``forward`` had been decorated, so its hooks and its
``__call__`` stay outside the region. Nothing of the user's is changed: Dynamo decides at the moment
when it is about to inline ``forward``.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import torch
from torch import nn
from torch._higher_order_ops.regions.refusals import CannotKeepRegion, Refusal
from torch._higher_order_ops.wrap import tag_activation_checkpoint

from .. import config
from ..backend_settings import backend_setting
from ..source import AttrSource, ChainedSource, DictGetItemSource, GetItemSource
from .frame import frame_regions
from .inlining import record_inlined


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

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
        if config.auto_compile_regions or backend_setting(
            tx.output, "auto_compile_regions"
        ):
            frame = frame_regions(tx)
            is_outermost = not (frame.in_repeated_block or frame.enclosing)
            if is_outermost and _is_forward_of_repeated_block(tx, _unbound(fn), args):
                frame.in_repeated_block = True
                try:
                    return _call_as_region(tx, _unbound(fn), args, kwargs)
                finally:
                    frame.in_repeated_block = False
        return inline(tx, fn, args, kwargs, *more, **named)

    return call


def _unbound(fn: VariableTracker) -> VariableTracker:
    # In newer releases a method holds its function. In older ones it is a kind of function.
    return vars(fn).get("im_func", fn)


def _is_forward_of_repeated_block(
    tx: InstructionTranslatorBase, fn: VariableTracker, args: Sequence[VariableTracker]
) -> bool:
    from ..variables import UnspecializedNNModuleVariable, UserFunctionVariable

    # A variable that is still lazy stays so: realizing it would add guards.
    if not (args and args[0].is_realized() and isinstance(fn, UserFunctionVariable)):
        return False
    block = args[0].realize()
    return (
        isinstance(block, UnspecializedNNModuleVariable)
        and fn.get_function() is getattr(type(block.value), "forward", None)
        and not hasattr(fn.get_function(), "__marked_compile_region_fn__")
        and sum(
            type(other) is type(block.value) for other in _siblings(tx, block.source)
        )
        > 1
    )


def _siblings(tx: InstructionTranslatorBase, source: Source | None) -> Sequence[object]:
    """Return the contents of the container that the compiled code took a module from."""
    while isinstance(source, ChainedSource) and source.name == source.base.name:
        source = source.base  # a mark that says what kind of module it is
    if not isinstance(source, (DictGetItemSource, GetItemSource, AttrSource)):
        return ()
    holder = source.base
    while isinstance(holder, ChainedSource) and holder.name == holder.base.name:
        holder = holder.base
    if (
        isinstance(holder, ChainedSource)
        and getattr(holder, "member", None) == "_modules"
    ):
        holder = holder.base
    elif isinstance(holder, DictGetItemSource) and holder.index == "_modules":
        # Newer releases go through __dict__.
        holder = getattr(holder.base, "base", holder)
    container = _resolve(tx, holder)
    if isinstance(container, _CONTAINERS):
        return list(container._modules.values())
    if isinstance(container, dict):
        return list(container.values())
    return container if isinstance(container, (list, tuple)) else ()


def _resolve(tx: InstructionTranslatorBase, source: Source) -> object:
    from ..guards import _get_closure_vars

    scope = {"L": tx.output.local_scope, "G": tx.output.global_scope}
    try:
        return eval(source.name, scope, dict(_get_closure_vars()))
    except (NameError, LookupError, AttributeError):  # made by the compiled code
        return None


def _is_under_checkpoints_only(tx: InstructionTranslatorBase) -> bool:
    tracer = tx.output.current_tracer
    while (
        tracer.parent is not None and tracer.source_target is tag_activation_checkpoint
    ):
        tracer = tracer.parent
    return tracer.parent is None


def _call_as_region(
    tx: Any,
    fn: Any,
    args: Sequence[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> VariableTracker:
    from ..variables import UserFunctionVariable
    from ..variables.higher_order_ops import TorchHigherOrderOperatorVariable

    forward = UserFunctionVariable(
        fn.get_function(), source=getattr(fn, "source_fn", fn.source)
    )
    region = frame_regions(tx).region_for(forward)
    region.is_discovered = True
    if not _is_under_checkpoints_only(tx):
        record_inlined(tx, region, CannotKeepRegion(Refusal.UNDER_OPERATOR))
        return forward.call_function(tx, list(args), kwargs)
    operator = TorchHigherOrderOperatorVariable.make(
        torch.ops.higher_order.invoke_subgraph
    )
    return operator.call_function(tx, [forward, *args], kwargs)

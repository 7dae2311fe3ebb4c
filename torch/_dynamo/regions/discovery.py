"""Makes each repeated block a region, under ``auto_compile_regions`` and the regional modes.

A block is called as if its class's ``forward`` had been decorated, so its hooks and its
``__call__`` stay outside the region. Nothing of the user's is changed: Dynamo decides at the moment
when it is about to inline ``forward``.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, TYPE_CHECKING

import torch
from torch import nn
from torch._higher_order_ops.regions.refusals import CannotKeepRegion, Refusal
from torch._higher_order_ops.wrap import tag_activation_checkpoint

from .. import config
from ..source import AttrSource, ChainedSource, DictGetItemSource, GetItemSource
from . import compat
from .backend_settings import backend_setting, backend_settings_in_force, is_inductor
from .frame import frame_regions, Region
from .inlining import record_inlined, restart_inlined


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch._guards import Guard, Source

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
            if not frame.has_started_workers:
                frame.has_started_workers = True
                _start_compile_workers(tx)
            is_outermost = not (frame.in_repeated_block or frame.enclosing)
            if is_outermost and _is_forward_of_repeated_block(
                tx, compat.unbound(fn), args
            ):
                frame.in_repeated_block = True
                try:
                    return _call_as_region(tx, compat.unbound(fn), args, kwargs)
                finally:
                    frame.in_repeated_block = False
        return inline(tx, fn, args, kwargs, *more, **named)

    return call


def _start_compile_workers(tx: InstructionTranslatorBase) -> None:
    """They take seconds to start. Inductor does it too late for a graph of regions, and builds serially."""
    if torch.cuda.is_initialized() and is_inductor(tx.output):
        from torch._inductor.async_compile import AsyncCompile

        with backend_settings_in_force(tx.output):
            AsyncCompile.wakeup()


def _is_forward_of_repeated_block(
    tx: InstructionTranslatorBase, fn: VariableTracker, args: Sequence[VariableTracker]
) -> bool:
    from ..variables import UnspecializedNNModuleVariable, UserFunctionVariable

    if not (args and isinstance(fn, UserFunctionVariable)):
        return False
    # A variable that is still lazy stays so: realizing it would add guards.
    block: Any = args[0]
    if not block.is_realized():
        block = tx.output.side_effects.id_to_variable.get(id(block.peek_value()))
    block = None if block is None else block.realize()
    return (
        isinstance(block, UnspecializedNNModuleVariable)
        and fn.get_function() is getattr(type(block.value), "forward", None)
        and not hasattr(fn.get_function(), "__marked_compile_region_fn__")
        and _is_repeated(block.value, _siblings(tx, block.source))
    )


def _is_repeated(block: Any, siblings: Sequence[Any]) -> bool:
    """Single layers of different sizes, such as two embeddings, share no work."""
    alike = [other for other in siblings if type(other) is type(block)]
    if len(alike) < 2 or block._modules:
        return len(alike) > 1
    return len({tuple(x.shape for x in other.parameters()) for other in alike}) < len(
        alike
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
    container = _resolve(tx, compat.owner_of_modules(holder))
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

    forward = UserFunctionVariable(fn.get_function(), source=compat.function_source(fn))
    region = frame_regions(tx).region_for(forward)
    region.is_discovered = True
    if not _is_under_checkpoints_only(tx):
        record_inlined(tx, region, CannotKeepRegion(Refusal.UNDER_OPERATOR))
        return forward.call_function(tx, list(args), kwargs)
    operator = TorchHigherOrderOperatorVariable.make(
        torch.ops.higher_order.invoke_subgraph
    )
    earlier = len(tx.output.guards)
    result = operator.call_function(tx, [forward, *args], kwargs)
    if not (region.is_inlined or config.specialize_float):
        added = itertools.islice(tx.output.guards, earlier, None)
        _refuse_changing_floats(tx, region, list(added))
    return result


def _refuse_changing_floats(
    tx: InstructionTranslatorBase, region: Region, guards: Sequence[Guard]
) -> None:
    from .changing_numbers import has_changed, pins_a_number
    from .reuse.heap import Heap

    heap = Heap(tx)
    for guard in filter(pins_a_number, guards):
        value = heap.value(source := guard.originating_source)
        if type(value) is float and has_changed(tx, guard, value):
            cause = CannotKeepRegion(Refusal.CHANGING_FLOAT, source.name)
            restart_inlined(tx, region, cause)

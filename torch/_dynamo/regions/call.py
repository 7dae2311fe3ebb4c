"""Traces, reuses or inlines one call of a region. See Note [Life of a region]."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.ambient import AmbientState
from torch._higher_order_ops.regions.info import update_info
from torch._higher_order_ops.regions.refusals import (
    CannotKeepRegion,
    internal_error,
    Refusal,
)
from torch.fx._analysis.errors import first_line

from .. import config, exc
from .compat import share_closures
from .frame import frame_regions
from .inlining import keeping_safeguards, restart_inlined
from .traced_values import snapshot_values


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch.fx import GraphModule, Proxy

    from ..symbolic_convert import InstructionTranslator
    from ..variables.base import VariableTracker

    # Takes the operator's variable, the translator, the function with its arguments, and keywords.
    TraceCall = Callable[..., VariableTracker]

# Dynamo reports faults in the user's code with exceptions of its own.
_INTERNAL_ERRORS = (
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    NotImplementedError,
    TypeError,
)


def inline_if_untraceable(trace_call: TraceCall) -> TraceCall:
    """Decorate the method by which Dynamo traces a region's call."""

    @functools.wraps(trace_call)
    def call(
        operator: VariableTracker,
        tx: InstructionTranslator,
        args: Sequence[VariableTracker],
        kwargs: dict[str, VariableTracker],
    ) -> VariableTracker:
        frame = frame_regions(tx)
        region = frame.region_for(args[0])
        if region.is_inlined:
            with keeping_safeguards(region):
                return args[0].realize().call_function(tx, list(args[1:]), kwargs)
        frame.enclosing.append(region)
        try:
            _refuse_transforms()
            at_entry = AmbientState.current()
            # A symbolic float cannot cross the boundary, so those first met inside are constants.
            with config.patch(specialize_float=True):
                result = trace_call(operator, tx, args, kwargs)
            if AmbientState.current() != at_entry:
                raise CannotKeepRegion(Refusal.CHANGES_STATE)
            return result
        except CannotKeepRegion as refused:
            cause = refused
        except exc.ObservedException as error:
            kinds = {seen: kind for kind, seen in exc.observed_exception_map.items()}
            kind = kinds.get(type(error), Exception)
            cause = CannotKeepRegion(Refusal.RAISES, kind.__name__)
        except exc.Unsupported as error:
            cause = CannotKeepRegion(Refusal.UNTRACEABLE, first_line(error))
        except _INTERNAL_ERRORS as error:
            cause = internal_error(error)
        finally:
            frame.enclosing.pop()
        restart_inlined(tx, region, cause)

    return call


def inside_region(tx: InstructionTranslator, proxy: Proxy) -> Proxy:
    """Return a proxy whose attributes, such as ``T``, are computed in the region being traced."""
    tracer = tx.output.current_tracer
    if frame_regions(tx).enclosing and tracer.parent is not None:
        return tracer.maybe_lift_tracked_freevar_to_input(proxy)
    return proxy


def mark_body(body: GraphModule, tx: InstructionTranslator) -> None:
    """Give a body that was just traced its ``RegionInfo``, before it is compared with others."""
    *around, region = frame_regions(tx).enclosing
    share_closures(body, frame_regions(tx).closures)
    update_info(
        body,
        identity=region.identity,
        name=region.name,
        options=region.options,
        enclosing_options=tuple(outer.options for outer in around if outer.options),
        state=AmbientState.current(),
        traced_values=snapshot_values(body),
    )


def refuse_hook(tx: InstructionTranslator) -> None:
    """Refuse a hook on a computed tensor, which needs the gradient from both sides of a call."""
    if frame_regions(tx).enclosing:
        raise CannotKeepRegion(Refusal.ADDS_HOOK)


def _refuse_transforms() -> None:
    has_duals = torch.autograd.forward_ad._current_level >= 0
    if has_duals or torch._C._functorch.peek_interpreter_stack() is not None:
        raise CannotKeepRegion(Refusal.UNDER_TRANSFORM)

"""Lets a checkpoint inside a region set an attribute of an outside object, and set it back.

Libraries pass a setting down a call in that way. Dynamo refuses the first store, since backward
would not repeat it. But once it is undone there is nothing to repeat.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, TYPE_CHECKING

from .. import exc
from .frame import frame_regions, state_of


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..output_graph import OutputGraph, SubgraphTracer
    from ..side_effects import SideEffects
    from ..symbolic_convert import InstructionTranslator
    from ..variables.base import VariableTracker


class _Checkpoint:
    def __init__(self, around: SubgraphTracer) -> None:
        self.around = around
        # For each object and attribute: its value before the checkpoint, and its latest.
        self.values: dict[
            tuple[VariableTracker, str], tuple[VariableTracker, VariableTracker]
        ] = {}


class _Checkpoints(list[_Checkpoint]):
    """Those that are being traced, from the outermost on."""


def checking_stores(trace_checkpoint: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method by which Dynamo traces a checkpoint."""

    @functools.wraps(trace_checkpoint)
    def call(
        operator: Any, tx: InstructionTranslator, *args: Any, **kwargs: Any
    ) -> Any:
        if not frame_regions(tx).enclosing or operator.allow_side_effects:
            return trace_checkpoint(operator, tx, *args, **kwargs)
        checkpoint = _Checkpoint(tx.output.current_tracer)
        state_of(tx.output, _Checkpoints).append(checkpoint)
        try:
            result = trace_checkpoint(operator, tx, *args, **kwargs)
        finally:
            state_of(tx.output, _Checkpoints).pop()
        for (_, name), (before, after) in checkpoint.values.items():
            if not _is_same(before.realize(), after.realize()):
                exc.unimplemented(
                    gb_type="A checkpoint changes an outside object",
                    context=name,
                    explanation=f"It sets the attribute {name}, and does not set it back.",
                    hints=["Set it outside the checkpoint."],
                )
        return result

    return call


def deferring_checks(store_attr: Callable[..., None]) -> Callable[..., None]:
    """Decorate the method that records a store to an attribute."""

    @functools.wraps(store_attr)
    def store(
        effects: SideEffects, item: Any, name: str, value: Any, *more: Any, **named: Any
    ) -> None:
        output = effects.output_graph_weakref()
        checkpoint = (
            state_of(output, _Checkpoints)[-1]
            if output and state_of(output, _Checkpoints)
            else None
        )
        if not (
            output and checkpoint and output.current_tracer.parent is checkpoint.around
        ):
            return store_attr(effects, item, name, value, *more, **named)
        if (item, name) in checkpoint.values:
            before: VariableTracker | None = checkpoint.values[item, name][0]
        else:
            before = _own_attribute(output, item, name)
        if before is None:
            return store_attr(effects, item, name, value, *more, **named)
        checkpoint.values[item, name] = before, value
        with _allowing_side_effects(output.current_tracer):
            return store_attr(effects, item, name, value, *more, **named)

    return store


def _own_attribute(output: OutputGraph, item: Any, name: str) -> VariableTracker | None:
    """Read an attribute that an object from outside the frame holds in its ``__dict__``."""
    from ..variables import ConstantVariable, UserDefinedObjectVariable
    from ..variables.base import AttributeMutationExisting, VariableTracker

    if not (
        isinstance(item, UserDefinedObjectVariable)
        and isinstance(item.mutation_type, AttributeMutationExisting)
        and name in getattr(item.value, "__dict__", ())
        and not hasattr(type(getattr(type(item.value), name, None)), "__set__")
    ):
        return None
    tx: Any = output.current_tx
    read = VariableTracker.build(tx, getattr)
    return read.call_function(tx, [item, ConstantVariable.create(name)], {})


@contextlib.contextmanager
def _allowing_side_effects(tracer: SubgraphTracer) -> Iterator[None]:
    before, tracer.allow_side_effects_in_hop = tracer.allow_side_effects_in_hop, True
    try:
        yield
    finally:
        tracer.allow_side_effects_in_hop = before


def _is_same(before: Any, after: Any) -> bool:
    from ..variables import ConstantVariable

    if isinstance(before, ConstantVariable) and isinstance(after, ConstantVariable):
        return repr(before.value) == repr(after.value)
    return before is after

"""The state of the interpreter that a trace depends on, apart from the objects that it uses."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.ambient import AmbientState
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule

from .causes import Cause, MustTrace
from .heap import is_constant


if TYPE_CHECKING:
    from ...symbolic_convert import InstructionTranslatorBase


def surroundings(tx: InstructionTranslatorBase) -> dict[str, object]:
    """Return each part under the name that a report gives it."""
    output, torch_function = tx.output, tx.symbolic_torch_function_state
    if output.side_effects.ignore_mutation_on_these_variables:
        raise MustTrace(Cause.PLACE, "functional_call has swapped a module's weights")
    if len(tx.exn_vt_stack):
        raise MustTrace(Cause.PLACE, "it is called while an exception is being handled")
    contexts: list[object] = []
    frame: InstructionTranslatorBase | None = tx
    while frame is not None:
        contexts += [
            block.with_context for block in frame.block_stack if block.with_context
        ]
        frame = frame.parent
    return {
        **{f"the setting {k}": v for k, v in AmbientState.current()._asdict().items()},
        "the enclosing with statement": list(map(_Itself, contexts)),
        "the enclosing checkpoint or region": _operators(tx),
        "the torch function mode": (
            list(map(_Itself, torch_function.mode_stack)),
            torch_function.torch_function_subclass_enabled,
            torch_function.torch_function_mode_enabled,
        ),
        "the annotation": dict(
            torch.fx.traceback.get_current_meta().get("custom") or {}
        ),
    }


def _operators(tx: InstructionTranslatorBase) -> list[object]:
    tracer = tx.output.current_tracer
    found: list[object] = []
    while tracer.parent is not None:
        target = tracer.source_target
        if target not in (
            tag_activation_checkpoint,
            torch.ops.higher_order.invoke_subgraph,
        ):
            raise MustTrace(Cause.PLACE, "it is called under a higher-order operator")
        found.append(target)
        tracer = tracer.parent
    return found


def tallies(tx: InstructionTranslatorBase) -> object:
    """Count the objects that a trace can add to without leaving a mark in its graph."""
    output = tx.output
    return (
        len(output.random_calls),
        len(output.side_effects.tensor_hooks),
        len(output.backward_state),
        len(output.root_tx.debug_locals),
        sum(
            not (isinstance(x, GraphModule) or is_constant(x))
            for x in output.nn_modules.values()
        ),
    )


class _Itself:
    """Compares by identity, and keeps the object alive so that its id is not used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

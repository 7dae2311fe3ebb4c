"""Keeps a region from making a constant of a number that Dynamo would make a symbol of.

Dynamo does that once it has seen two values. A region skips that step for floats, and a reused
trace for all numbers, so the frame would be compiled again for each value.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from .. import config
from ..pgo import auto_dynamic, FrameStateSizeEntry, process_automatic_dynamic
from ..utils import is_int_specialization_case


if TYPE_CHECKING:
    from torch._guards import Guard


def pins_a_number(guard: Guard) -> bool:
    return guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH")


def has_changed(tx: Any, guard: Guard, value: object) -> bool:
    """Note the value that a guard pins, and return whether an earlier compile saw another."""
    source = guard.originating_source
    if type(value) is int:
        if config.specialize_int or is_int_specialization_case(value, source):
            return False
    elif type(value) is not float or value != value:
        return False
    entry = process_automatic_dynamic(
        tx.output.root_tx,
        source.name,
        FrameStateSizeEntry.make_scalar(value),  # type: ignore[arg-type]
        is_unspecialized_nn_module=source.guard_source.is_unspecialized_nn_module(),
    )
    return entry.scalar is auto_dynamic

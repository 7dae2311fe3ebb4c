"""Keeps a trace from reading a constant's old value after a write through one of its views."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch._ops import OpOverload


def forget_written_constants(op: OpOverload, args: Sequence[Any], tracer: Any) -> None:
    """``args`` has the tracer's entry for each tensor of a call whose result is no constant."""
    if (
        not (op._schema.is_mutable and args)
        or getattr(args[0], "constant", None) is None
    ):
        return
    written = args[0].constant.untyped_storage()._cdata
    for entry in tracer.tensor_tracker.values():
        if entry.constant is not None:
            if entry.constant.untyped_storage()._cdata == written:
                entry.constant = None

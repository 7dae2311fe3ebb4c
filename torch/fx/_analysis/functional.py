"""Traces a function that writes to its arguments as a pure one, followed by copies."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._subclasses.functional_tensor import (
    dispatch_functionalize,
    FunctionalTensorMode,
)


if TYPE_CHECKING:
    from collections.abc import Callable


def is_written(value: object) -> bool:
    """Return whether a function that is being functionalized has written to this argument."""
    if not isinstance(value, torch.Tensor):
        return False
    torch._sync(value)
    return torch._functionalize_has_data_mutation(value.elem)  # type: ignore[attr-defined]


def run_with_writes_last(fn: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """Run ``fn`` as a pure function, and then copy into the arguments that it wrote."""

    def pure(*inputs: Any) -> Any:
        outputs = tuple(fn(*inputs))
        return outputs, {
            i: value for i, value in enumerate(inputs) if is_written(value)
        }

    # Unlike torch.func.functionalize, this handles custom ops and Triton kernels that mutate.
    outputs, updates = dispatch_functionalize(pure, FunctionalTensorMode())(*args)
    for position, value in updates.items():
        args[position].copy_(value)
    return outputs

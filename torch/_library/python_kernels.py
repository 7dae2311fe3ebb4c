"""Remembers the Python functions that ``Library.impl`` registers, which the dispatcher hides."""

from __future__ import annotations

import sys
import weakref
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..library import Library

_libraries: weakref.WeakSet[Library] = weakref.WeakSet()


def remember(
    library: Library, name: str, dispatch_key: str, kernel: Callable[..., Any]
) -> None:
    qualified = name if "::" in name else f"{library.ns}::{name}"
    vars(library).setdefault("_python_kernels", {})[qualified, dispatch_key] = kernel
    _libraries.add(library)


def python_kernel(op_name: str, dispatch_key: str) -> Callable[..., Any] | None:
    """Return the op's kernel for a backend, such as ``"CUDA"``, if it is a Python function."""
    has_own = torch._C._dispatch_has_kernel_for_dispatch_key(op_name, dispatch_key)  # type: ignore[arg-type]
    key = op_name, dispatch_key if has_own else "CompositeExplicitAutograd"
    tables = (
        vars(library)["_python_kernels"]
        for library in _libraries
        if library.m is not None
    )
    return next((table[key] for table in tables if key in table), None)


def is_tuned(op: object) -> bool:
    """Return whether the op has candidates, and so must reach Inductor in one piece."""
    registry = sys.modules.get("torch._inductor.fusion.ops.registry")
    return registry is not None and registry.is_tuned(op)

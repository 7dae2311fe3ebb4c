"""Makes plain ``kernel[grid](...)`` launches in a candidate traceable.

A tracer sees a launch only through ``torch.library.wrap_triton``. So the candidate is traced
as a copy whose globals and closure hold wrapped kernels; the user's function is not touched.
"""

from __future__ import annotations

import functools
import sys
import types
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

import torch
from torch.compiler._cache_keys.fingerprint import is_library, nested_code
from torch.utils._ordered_set import OrderedSet


if TYPE_CHECKING:
    from collections.abc import Callable


def with_traceable_launches(fn: Any) -> Any:
    return _rewrite(fn, (), frozenset()) if "triton" in sys.modules else fn


@dataclass(frozen=True)
class _WithHeuristics:
    """Computes a ``triton.heuristics`` kernel's derived arguments, and launches what it wraps."""

    heuristics: Any
    kernel: Any

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            given = dict(zip(self.heuristics.arg_names, args, strict=False))
            for name, derive in self.heuristics.values.items():
                kwargs[name] = derive(given | kwargs)
            self.kernel[grid](*args, **kwargs)

        return launch


def _rewrite(value: Any, attributes: tuple[str, ...], path: frozenset[int]) -> Any:
    """Return the value with its kernels made traceable, or itself if it has none."""
    from triton.runtime.autotuner import Autotuner, Heuristics
    from triton.runtime.jit import JITFunction

    if isinstance(value, (JITFunction, Autotuner)):
        return torch.library.wrap_triton(value)
    if isinstance(value, Heuristics):
        return _WithHeuristics(value, _rewrite(value.fn, (), path))
    if id(value) in path or len(path) > 6:
        return value
    path |= frozenset([id(value)])
    if isinstance(value, functools.partial):
        func = _rewrite(value.func, (), path)
        same = func is value.func
        return value if same else functools.partial(func, *value.args, **value.keywords)
    if isinstance(value, types.ModuleType) and not is_library(value.__name__):
        changed = _changed(vars(value), attributes, path)
        return types.SimpleNamespace(**(vars(value) | changed)) if changed else value
    if isinstance(value, types.FunctionType) and not is_library(
        value.__globals__.get("__name__")
    ):
        return _rewrite_function(value, path)
    return value


def _changed(
    scope: dict[str, Any], names: tuple[str, ...], path: frozenset[int]
) -> dict[str, Any]:
    rewritten = {
        name: _rewrite(scope[name], names, path) for name in names if name in scope
    }
    return {
        name: value for name, value in rewritten.items() if value is not scope[name]
    }


def _rewrite_function(
    fn: types.FunctionType, path: frozenset[int]
) -> types.FunctionType:
    code = fn.__code__
    names = tuple(
        OrderedSet(name for part in nested_code(code) for name in part.co_names)
    )
    if OrderedSet(["wrap_triton", "capture_triton"]) & OrderedSet(names):
        return fn
    cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
    closed = {
        name: cell.cell_contents
        for name, cell in cells.items()
        if cell != types.CellType()
    }
    new_globals = _changed(fn.__globals__, names, path)
    new_closed = _changed(closed, (*closed, *names), path)
    if not new_globals and not new_closed:
        return fn
    cells |= {name: types.CellType(value) for name, value in new_closed.items()}
    copy = types.FunctionType(
        code,
        fn.__globals__ | new_globals,
        fn.__name__,
        fn.__defaults__,
        tuple(cells.values()),
    )
    copy.__kwdefaults__ = fn.__kwdefaults__
    if hasattr(fn, "__wrapped__"):
        functools.update_wrapper(copy, fn.__wrapped__)
    return copy

"""Puts a value in a cache key only if it is all of kinds that a fingerprint covers whole."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import logging
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OperatorBase, OpOverloadPacket
from torch.utils._ordered_set import OrderedSet

from .fingerprint import (
    closure_of,
    fingerprint,
    LITERALS,
    nested_code,
    NotFingerprintable,
)


log = logging.getLogger(__name__)

_PURE = frozenset(
    [
        "torch",
        "triton",
        "builtins",
        "math",
        "operator",
        "_operator",
        "functools",
        "itertools",
        "copy",
    ]
)
_IMPURE_BUILTINS = [
    "eval",
    "exec",
    "globals",
    "hash",
    "id",
    "input",
    "locals",
    "open",
    "vars",
    "__import__",
]
# The ways from torch to the state of the process.
_DOORS = frozenset(
    [
        "os",
        "sys",
        "environ",
        "distributed",
        "__globals__",
        "__builtins__",
        "__subclasses__",
    ]
)


def cache_key_part(what: str, value: object, affects_results: bool = True) -> str:
    """The fingerprint, or an exception on which the graph caches step aside."""
    try:
        if affects_results:
            require_self_contained(value)
        return fingerprint(value)
    except NotFingerprintable as error:
        from torch._inductor.codecache import BypassFxGraphCache

        reason = f"{what} cannot be fingerprinted: {error}"
        _log_bypass(reason)
        raise BypassFxGraphCache(reason) from None


@functools.cache
def _log_bypass(reason: str) -> None:
    log.warning("Compiled graphs will not be cached, because %s", reason)


def require_self_contained(value: object) -> None:
    seen: dict[int, object] = {}
    pending = [value]
    while pending:
        if id(part := pending.pop()) not in seen:
            seen[id(part)] = part
            pending += _parts(part)


def _is_pure(module_name: str | None) -> bool:
    names = (module_name or "").split(".")
    return names[0] in _PURE and _DOORS.isdisjoint(names)


def _parts(value: Any) -> Iterator[object]:
    kind = type(value)
    if kind in (tuple, list, set, frozenset, torch.Size):  # noqa: set_linter
        yield from value
    elif isinstance(value, Mapping) and _is_pure(kind.__module__):
        yield from value.items()
    elif kind is types.SimpleNamespace or (kind is torch.Tensor and not vars(value)):
        yield vars(value)
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif kind is types.FunctionType:
        yield from _read_by(value)
    elif kind.__module__.startswith("triton."):
        # A kernel, perhaps in an autotuner or with heuristics, or else a constant.
        members = getattr(value, "__dict__", {})
        yield from (members.get("fn"), members.get("values"))
    elif not _is_whole(value):
        name = getattr(value, "__name__", f"a {kind.__qualname__}")
        raise NotFingerprintable(f"it refers to {name}, which may read anything")


def _is_whole(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return _is_pure(value.__name__)
    if isinstance(value, (type, types.BuiltinFunctionType)):
        is_listed = any(value is getattr(builtins, name) for name in _IMPURE_BUILTINS)
        return _is_pure(value.__module__) and not is_listed
    if isinstance(value, enum.Enum):
        return _is_pure(type(value).__module__)
    if callable(getattr(type(value), "uuid", None)):  # its author vouches for it
        return value.uuid() is not None
    return type(value) in LITERALS or isinstance(
        value, (OperatorBase, OpOverloadPacket, CustomOpDef)
    )


def _read_by(fn: types.FunctionType) -> Iterator[object]:
    yield from closure_of(fn)
    if _is_pure(fn.__globals__.get("__name__")):
        return
    if vars(fn).keys() - OrderedSet(["__wrapped__"]):
        raise NotFingerprintable(f"the function {fn.__name__} has attributes")
    yield from (fn.__defaults__, fn.__kwdefaults__)
    for code in nested_code(fn.__code__):
        for step in dis.get_instructions(code):
            name = step.argval
            is_foreign = step.opname == "IMPORT_NAME" and not _is_pure(name)
            if is_foreign or (step.opcode in dis.hasname and name in _DOORS):
                raise NotFingerprintable(f"the function {fn.__name__} uses {name}")
            if step.opname == "LOAD_GLOBAL":
                yield fn.__globals__.get(name, getattr(builtins, name, None))

"""Content hashes of user functions and values, for the compile caches.

Pickle names a function and ignores what it does. A fingerprint covers its code, defaults,
closure and the globals that it names, and is the same in every process. That need not be all that
it depends on: see ``self_contained``, and Note [Premises of a cached graph].
"""

from __future__ import annotations

import ctypes
import dis
import enum
import functools
import hashlib
import importlib
import logging
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OperatorBase, OpOverloadPacket
from torch.fx._analysis.errors import report_if_internal
from torch.utils._ordered_set import OrderedSet


# Their versions are in the cache keys already, so a name identifies their code.
_LIBRARIES = sys.stdlib_module_names | frozenset(
    [
        "torch",
        "triton",
        "sympy",
        "numpy",
        "typing_extensions",
    ]
)
LITERALS = (
    *(
        type(None),
        type(...),
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        range,
        slice,
        enum.Enum,
    ),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_CLASS_BOOKKEEPING = frozenset(
    [
        "__dict__",
        "__weakref__",
        "__doc__",
        "__annotations__",
        "_abc_impl",
    ]
)
_CLASS_BOOKKEEPING |= frozenset(["__annotate_func__"])
_MAX_TOKENS = 200_000
_MAX_TENSOR_BYTES = 16 << 20


class NotFingerprintable(Exception):
    pass


def describe(value: object, *, state: bool = True) -> list[str]:
    """The tokens that make up a fingerprint. Without ``state``, mutable data is left out."""
    walker = _Walker(state)
    try:
        walker.visit(value)
    except (NotFingerprintable, RecursionError) as error:
        if state:
            raise NotFingerprintable(str(error)) from None
    return walker.tokens


def fingerprint(value: object, *, state: bool = True) -> str:
    return hashlib.sha256(repr(describe(value, state=state)).encode()).hexdigest()


def tensor_digest(tensor: torch.Tensor) -> str:
    with torch.utils._python_dispatch._disable_current_modes():
        data = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    digest = hashlib.sha256(ctypes.string_at(data.data_ptr(), data.nbytes)).hexdigest()
    return f"{tensor.dtype}{tensor.shape}{tensor.stride()}{tensor.device.type}{digest}"


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


class _Walker:
    def __init__(self, state: bool) -> None:
        self.state = state
        self.tokens: list[str] = []
        # This holds the objects, so ids stay unique.
        self.seen: dict[int, tuple[int, object]] = {}

    def visit(self, value: Any, attributes: tuple[str, ...] = ()) -> None:
        """``attributes`` are the names that the code holding ``value`` may read from it."""
        if len(self.tokens) > _MAX_TOKENS:
            raise NotFingerprintable("it refers to too much other code and data")
        self.tokens.append(type(value).__name__)
        if isinstance(value, LITERALS):
            self.tokens.append(repr(value))
        elif isinstance(
            value, (OperatorBase, OpOverloadPacket, CustomOpDef, logging.Logger)
        ):
            self.tokens.append(
                value.name if isinstance(value, logging.Logger) else str(value)
            )
        elif isinstance(value, tuple):
            self.each(value)
        elif isinstance(value, types.CodeType):
            self.code(value)
        elif isinstance(value, types.ModuleType):
            self.module(value, attributes)
        elif id(value) in self.seen:
            self.tokens.append(f"#{self.seen[id(value)][0]}")
        else:
            self.seen[id(value)] = len(self.seen), value
            if not self.behaviour(value) and self.state:
                self.data(value)

    def each(self, values: Any, attributes: tuple[str, ...] = ()) -> None:
        for value in values:
            self.visit(value, attributes)
        self.tokens.append("end")

    def behaviour(self, value: Any) -> bool:
        if isinstance(value, types.FunctionType):
            self.function(value)
        elif isinstance(value, type):
            self.cls(value)
        elif isinstance(value, functools.partial):
            self.each((value.func, value.args, *sorted(value.keywords.items())))
        elif isinstance(value, types.MethodType):
            self.each((value.__func__, value.__self__))
        elif isinstance(value, property):
            self.visit(value.fget)
        elif isinstance(value, types.BuiltinFunctionType):
            self.each((value.__module__, value.__qualname__, value.__self__))
        elif type(value).__module__.startswith("triton.") and hasattr(value, "fn"):
            configs = map(str, getattr(value, "configs", ()))
            heuristics = getattr(value, "values", {}).items()
            self.each((value.fn, *configs, *heuristics))
        elif is_library(type(value).__module__) and hasattr(value, "__wrapped__"):
            self.visit(value.__wrapped__)  # staticmethod, classmethod, functools.cache
        else:
            return False
        return True

    def function(self, fn: types.FunctionType) -> None:
        if is_library(fn.__globals__.get("__name__")):
            self.tokens.append(f"{fn.__module__}.{fn.__qualname__}")
            if "<" in fn.__code__.co_name or fn.__closure__:  # may wrap the user's own
                self.each((fn.__code__, *closure_of(fn)))
            return
        codes = list(nested_code(fn.__code__))
        names = tuple(dict.fromkeys(name for code in codes for name in code.co_names))
        self.each(
            (fn.__code__, fn.__defaults__, *sorted((fn.__kwdefaults__ or {}).items()))
        )
        self.each(closure_of(fn), names)
        self.each(_globals_read(fn, codes), names)
        if self.state and OrderedSet(["environ", "getenv"]) & OrderedSet(names):
            texts = [
                text
                for code in codes
                for text in code.co_consts
                if isinstance(text, str)
            ]
            self.each(os.environ.get(text) for text in texts)

    def code(self, code: types.CodeType) -> None:
        # Not its file or line: moving a function changes nothing.
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        handlers = getattr(code, "co_exceptiontable", b"")
        self.tokens.append(repr((code.co_code, code.co_varnames, counts, handlers)))
        self.tokens.extend(code.co_names)
        self.each(
            tuple(sorted(constant, key=repr))
            if isinstance(constant, frozenset)
            else constant
            for constant in code.co_consts
        )

    def module(self, module: types.ModuleType, attributes: tuple[str, ...]) -> None:
        self.tokens.append(module.__name__)
        if not is_library(module.__name__):
            members = vars(module)
            for name in attributes:
                if name in members:
                    self.visit(members[name], tuple(a for a in attributes if a != name))

    def cls(self, cls: type) -> None:
        self.tokens.append(cls.__qualname__)
        if not is_library(cls.__module__):
            self.each(cls.__bases__)
            self.each(
                (name, member)
                for name, member in vars(cls).items()
                if name not in _CLASS_BOOKKEEPING
                and not isinstance(member, types.MemberDescriptorType)
                and (callable(member) or not name.startswith("__"))
            )

    def data(self, value: Any) -> None:
        if isinstance(value, list):
            self.each(value)
        elif isinstance(value, Mapping):
            self.each(value.items())
        elif isinstance(value, (set, frozenset)):  # noqa: set_linter
            self.tokens.extend(sorted(map(fingerprint, value)))
        elif isinstance(value, torch.Tensor):
            plain = (
                type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta
            )
            if (
                not plain
                or value.layout != torch.strided
                or value.nbytes > _MAX_TENSOR_BYTES
            ):
                raise NotFingerprintable(
                    f"it refers to a tensor of shape {tuple(value.shape)}"
                )
            self.tokens.append(tensor_digest(value))
        elif (
            callable(getattr(type(value), "uuid", None))
            and (uuid := value.uuid()) is not None
        ):
            self.visit(uuid)  # how Inductor's custom passes identify themselves
        else:
            self.visit(type(value))
            self.reduced(value)

    def reduced(self, value: object) -> None:
        try:
            parts = value.__reduce_ex__(4)
        except Exception as error:
            report_if_internal(error)
            raise NotFingerprintable(
                f"it refers to a {type(value).__qualname__}"
            ) from None
        if isinstance(parts, str):
            self.tokens.append(parts)
        else:
            self.each(
                tuple(part) if isinstance(part, Iterator) else part
                for part in parts[1:]
            )


def closure_of(fn: types.FunctionType) -> Iterator[object]:
    for cell in fn.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not bound yet
            yield None


def _globals_read(
    fn: types.FunctionType, codes: list[types.CodeType]
) -> Iterator[object]:
    for code in codes:
        instructions = list(dis.get_instructions(code))
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL" and name in fn.__globals__:
                yield fn.__globals__[name]
            elif instruction.opname == "IMPORT_NAME" and not is_library(name):
                level = instructions[index - 2].argval
                try:
                    yield importlib.import_module(
                        "." * level + name, fn.__globals__["__package__"]
                    )
                except (
                    ImportError,
                    KeyError,
                    TypeError,
                ):  # absent, or not in a package
                    yield None

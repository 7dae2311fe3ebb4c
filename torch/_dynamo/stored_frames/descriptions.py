"""What a guard checks, in words that mean the same in any process. See Note [Stored frames]."""

from __future__ import annotations

import functools
import hashlib
import logging
import types
from typing import Any, TYPE_CHECKING

import torch
from torch._ops import OperatorBase, OpOverloadPacket
from torch.compiler._cache_keys.fingerprint import (
    fingerprint,
    LITERALS,
    NotFingerprintable,
)
from torch.fx._analysis.errors import ignoring_foreign_errors

from ..guards import _get_closure_vars


if TYPE_CHECKING:
    from torch._guards import Source


class NotStored(Exception):
    """The message says why, after "because"."""


def _kinds(text: str) -> list[str]:
    return text.split()


# These carry what they expect, or take it from the stored state. So running them is the test.
SELF_TESTING = frozenset(_kinds("""
    AUTOGRAD_SAVED_TENSORS_HOOKS DEFAULT_DEVICE DETERMINISTIC_ALGORITHMS DICT_CONTAINS DICT_NOT_CONTAINS
    DUAL_LEVEL DUPLICATE_INPUT FSDP_TRAINING_STATE FUNCTORCH_STACK_MATCH FX_ANNOTATION GLOBAL_STATE GRAD_MODE
    NOT_PRESENT_IN_GENERIC_DICT SET_CONTAINS SET_NOT_CONTAINS SHAPE_ENV TORCH_FUNCTION_STATE
"""))  # fmt: skip
# The others take it from the object that they are built on. Each has a method here.
_METHODS = {
    **dict.fromkeys(_kinds("TYPE_MATCH FAKE_SCRIPT_TYPE_MATCH"), "type"),
    **dict.fromkeys(
        _kinds("ID_MATCH CLASS_MATCH MODULE_MATCH BUILTIN_MATCH"), "identity"
    ),
    **dict.fromkeys(_kinds("CLOSURE_MATCH FUNCTION_MATCH NN_MODULE"), "identity"),
    **dict.fromkeys(
        _kinds("CONSTANT_MATCH EQUALS_MATCH BOOL_MATCH NONE_MATCH"), "value"
    ),
    **dict.fromkeys(_kinds("SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT"), "length"),
    **dict.fromkeys(_kinds("DICT_KEYS_MATCH MAPPING_KEYS_CHECK"), "keys"),
    "DICT_VERSION": "items",
    "HASATTR": "presence",
    "NOT_NONE_MATCH": "is_none",
    "TENSOR_MATCH": "tensor",
    "TENSOR_SUBCLASS_METADATA_MATCH": "subclass",
}
_NAMED = (
    *(OperatorBase, OpOverloadPacket, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.GetSetDescriptorType),
)
_MARKS = "__marked_compile_region", "_dynamo_marked", "_torchdynamo_disable"
_MISSING = object()


class Describer:
    """Describes the objects of one frame. Descriptions also show which of them are one object."""

    def __init__(
        self, frame_locals: dict[str, Any], frame_globals: dict[str, Any]
    ) -> None:
        self._scope = {**_get_closure_vars(), "G": frame_globals, "L": frame_locals}
        self._values: Any = {}
        self._known: dict[int, tuple[object, str]] = {}
        self._storages: dict[torch.UntypedStorage, int] = {}
        self._code = functools.cache(fingerprint)

    def __call__(self, source: Source, kind: str, keywords: dict[str, Any]) -> object:
        if kind in SELF_TESTING:
            return None
        if kind not in _METHODS:
            raise NotStored(
                f"its guard {kind} on {source.name or 'the call'} cannot be stored"
            )
        value = _MISSING
        with ignoring_foreign_errors():
            value = source.get_value(self._scope, {}, self._values)
        if value is _MISSING:
            return "missing"
        if kind == "HASATTR":
            return "attr" not in keywords or hasattr(value, keywords["attr"])
        try:
            return getattr(self, f"_{_METHODS[kind]}")(value)
        except NotFingerprintable as cause:
            raise NotStored(f"{source.name} is guarded, and {cause}") from None

    def is_address(self, value: object) -> bool:
        return type(value) is int and value in self._known

    def _type(self, value: object) -> str:
        return self._identity(type(value))

    def _is_none(self, value: object) -> bool:
        return value is None

    def _length(self, value: Any) -> object:
        return self._type(value), len(value)

    def _keys(self, value: Any) -> object:
        return self._type(value), [*map(self._value, value.keys())]

    def _items(self, value: Any) -> object:
        return self._keys(value), [*map(self._value, value.values())]

    def _value(self, value: Any) -> object:
        if isinstance(value, (tuple, list)):
            return self._type(value), [*map(self._value, value)]
        if isinstance(value, (*LITERALS, set, frozenset)):
            return (
                self._type(value),
                fingerprint(value),
                repr(getattr(value, "_value_", None)),
            )
        return self._identity(value)

    def _tensor(self, x: Any) -> object:
        """Sizes and strides are in the stored state."""
        if not isinstance(x, torch.Tensor):
            return self._type(x)
        marks = {
            k: v
            for k, v in vars(x).items()
            if k.startswith("_dynamo_") and "static_input" not in k
        }
        memory = None
        if x.layout == torch.strided:
            first = self._storages.setdefault(x.untyped_storage(), len(self._storages))
            memory = first, x.storage_offset() * x.itemsize % 16 == 0
        parts = (
            x.dtype,
            x.device,
            x.requires_grad,
            torch._C._dispatch_keys(x).raw_repr(),
            memory,
        )
        return self._type(x), str(parts), marks and fingerprint(marks)

    def _subclass(self, x: Any) -> str:
        return fingerprint(x.__tensor_flatten__()[1])

    def _identity(self, value: Any) -> str:
        if isinstance(value, (*LITERALS, types.CodeType)):
            return fingerprint(value)
        if id(value) not in self._known:
            parts = repr((self._parts(value), len(self._known)))
            self._known[id(value)] = (
                value,
                hashlib.sha256(parts.encode()).hexdigest()[:24],
            )
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> object:
        if isinstance(value, type):
            # Dynamo puts no guard on a class's constants, or on a function's defaults.
            members = [
                (k, self._code_of(x) or (not k.startswith("__") and _constant(x)))
                for k, x in vars(value).items()
            ]
            bases = [*map(self._identity, value.__bases__)]
            return (
                value.__module__,
                value.__qualname__,
                sorted(x for x in members if x[1]),
                bases,
            )
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, logging.Logger):
            return value.name
        if isinstance(value, _NAMED):
            return str(value)
        if isinstance(value, (types.BuiltinFunctionType, types.MethodType)):
            owner, function = value.__self__, getattr(value, "__func__", None)
            if type(owner).__name__.startswith(("pybind11", "PyCapsule")):
                return value.__module__, value.__name__
            return value.__qualname__, self._value(owner), self._code_of(function)
        if isinstance(
            value, torch.nn.Module
        ):  # its attributes have guards of their own
            return self._type(value)
        if code := self._code_of(value):
            return code
        raise NotFingerprintable(
            f"no other process could recognize that {type(value).__name__}"
        )

    def _code_of(self, member: Any) -> object:
        if isinstance(member, property):
            member = member.fget
        if type(member) in (staticmethod, classmethod, functools._lru_cache_wrapper):
            member = member.__wrapped__
        if not isinstance(member, types.FunctionType):
            return None
        marks = [x for x in vars(member).items() if x[0].startswith(_MARKS)]
        defaults = *(member.__defaults__ or ()), *(member.__kwdefaults__ or {}).values()
        place = member.__globals__.get("__name__")
        return (
            place,
            self._code(member.__code__),
            [*map(_constant, defaults)],
            marks and fingerprint(marks),
        )


def is_plain(value: object) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return all(map(is_plain, value))
    return isinstance(value, LITERALS)


def _constant(value: object) -> str:
    return fingerprint(value) if is_plain(value) else ""

"""Opaque arguments, such as a layer's name, which a candidate may pass on but not look into."""

from __future__ import annotations

import copy
from typing import Any

from torch._library.fake_class_registry import FakeScriptObject
from torch.fx._analysis.errors import report_if_internal


class _Sealed(FakeScriptObject):
    """Has no members and equals nothing else: one graph serves every value of the object."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if self is not other:
            raise TypeError("an opaque argument cannot be compared while it is traced")
        return True


def sealed(value: Any) -> Any:
    if not isinstance(value, FakeScriptObject):
        return value
    own = object.__new__(_Sealed)
    for name in ("wrapped_obj", "script_class_name", "real_obj"):
        object.__setattr__(own, name, getattr(value, name))
    return own


def real_copy(value: FakeScriptObject) -> object:
    """Return an object for the op to run on, since it may change it."""
    return copy.deepcopy(value.real_obj)


def can_be_copied(value: FakeScriptObject) -> bool:
    try:
        real_copy(value)
    except Exception as error:
        report_if_internal(error)
        return False
    return True


def stable_repr(value: object) -> str:
    """Return ``repr(value)``, without the address that an opaque object's may hold."""
    if isinstance(value, FakeScriptObject):
        return type(value.real_obj).__qualname__
    if fx_repr := getattr(type(value), "__fx_repr__", None):
        return fx_repr(value)[0]
    return (
        type(value).__qualname__
        if type(value).__repr__ is object.__repr__
        else repr(value)
    )

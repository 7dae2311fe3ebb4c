"""Finds the guards that a model's dicts, types and weights decide. See Note [Settled guards]."""

from __future__ import annotations

import dataclasses
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .. import source as sources


if TYPE_CHECKING:
    from torch._guards import Guard, Source

    from ..guards import GuardBuilder

_CONSTANTS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
_OF_IDENTITY = ("TYPE_MATCH", "ID_MATCH", "NOT_NONE_MATCH", "HASATTR")
_OF_CONSTANTS = ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH")
_OF_DICTS = ("SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "DICT_CONTAINS", "DICT_NOT_CONTAINS")


@dataclasses.dataclass(frozen=True)
class Lookup:
    """An item of an earlier value, or of its ``__dict__``. Without an owner, the key is a source."""

    owner: int | None
    key: Any
    kind: type


class ReadPlan:
    def __init__(self, builder: GuardBuilder) -> None:
        self._builder = builder
        self.steps: list[Lookup] = []
        self._values: list[Any] = []
        self._indices: dict[str, int | None] = {}
        self._on_classes: set[object] = set()
        # A guard compares these with the call's other tensors.
        self._related = set(builder.no_tensor_aliasing_names)

    def settles(self, guard: Guard) -> bool:
        kind, source = guard.create_fn_name(), guard.originating_source
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT":  # by default it checks nothing
            return False
        if isinstance(source, sources.SubclassAttrListSource):
            kind, source = "TENSOR_SUBCLASS_METADATA_MATCH", source.base
        if (index := self._index(source)) is None:
            return self._repeats_a_guard_on_a_class(guard)
        value = self._values[index]
        if kind == "TENSOR_MATCH":
            return guard.name not in self._related
        if kind == "DUPLICATE_INPUT":
            other = getattr(guard.create_fn, "keywords", {}).get("source_b")
            return other is not None and self._index(other) is not None
        return (
            kind in _OF_IDENTITY
            or (kind in _OF_CONSTANTS and type(value) in _CONSTANTS)
            or (kind in _OF_DICTS and type(value) is dict)
            or (kind == "NOT_PRESENT_IN_GENERIC_DICT" and is_module(type(value)))
            or (kind == "TENSOR_SUBCLASS_METADATA_MATCH" and _is_wrapper(value))
        )

    def _index(self, source: Source) -> int | None:
        """Return the step that finds the source's value, if dicts under a module decide it."""
        while isinstance(source, sources.NNModuleSource):
            source = source.base
        if not isinstance(source, (sources.ChainedSource, *_STARTS)):
            return None
        if source.name not in self._indices:
            self._indices[source.name] = None
            if found := self._item(source) or self._root(source):
                self._indices[source.name] = len(self.steps)
                self.steps.append(Lookup(found[0], found[1], type(found[2])))
                self._values.append(found[2])
        return self._indices[source.name]

    def _item(self, source: Any) -> tuple[int, Any, Any] | None:
        if type(source) not in _STEPS or (index := self._index(source.base)) is None:
            return None
        owner = self._values[index]
        if isinstance(source, sources.DictGetItemSource):
            key, items = source.index, owner
            if isinstance(key, sources.ConstDictKeySource):
                key = self._builder.get(key)  # reordering the dict changes its version
        elif is_module(type(owner)) or _is_wrapper(owner):
            key, items = source.member, vars(owner)
            if hasattr(type(getattr(type(owner), key, None)), "__set__"):
                return None
        else:
            return None
        if type(items) is not dict or type(key) not in _CONSTANTS or key not in items:
            return None
        is_same = items[key] is self._builder.get(source)
        return (index, key, items[key]) if is_same else None

    def _root(self, source: Any) -> tuple[None, str, Any] | None:
        """Take the outermost module on a plain path from the frame's locals or globals."""
        path = source
        while not isinstance(path, _STARTS):
            if not isinstance(path, _PLAIN_PATH) or self._index(path.base) is not None:
                return None
            path = path.base
        try:
            value = self._builder.get(source)
        except (AttributeError, LookupError):  # a guard says that it is absent
            return None
        return (None, source.name, value) if is_module(type(value)) else None

    def _repeats_a_guard_on_a_class(self, guard: Guard) -> bool:
        """Each layer has the guards on its class's functions. One layer's are enough."""
        source = guard.originating_source
        while isinstance(source, sources.ChainedSource):
            if isinstance(source, sources.TypeSource):
                index = self._index(source.base)
                if index is not None and not hasattr(guard.create_fn, "keywords"):
                    path = guard.name.replace(source.name, "")
                    key = self.steps[index].kind, path, guard.create_fn
                    is_repeat = key in self._on_classes
                    self._on_classes.add(key)
                    return is_repeat and guard.create_fn_name() != "TENSOR_MATCH"
            source = source.base
        return False


_STARTS = (sources.LocalSource, sources.GlobalSource)
_STEPS = (sources.AttrSource, sources.UnspecializedParamBufferSource)
_STEPS += (sources.DictGetItemSource,)  # type: ignore[assignment]
_PLAIN_PATH = (*_STEPS, sources.GetItemSource, sources.NNModuleSource)


def is_module(kind: type) -> bool:
    return issubclass(kind, torch.nn.Module)


def _is_wrapper(value: object) -> bool:
    """Return whether it is a tensor subclass whose ``__dict__`` holds all of its parts."""
    return is_traceable_wrapper_subclass(value) and not any(
        vars(kind).get("__slots__") for kind in type(value).__mro__
    )

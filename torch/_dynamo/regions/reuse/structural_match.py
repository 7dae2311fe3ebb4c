"""Whether the objects that a region's call gets, such as a layer, are like those of a traced call.

Two traced calls that gave one graph show where such objects may differ: in their weights, say, or
in a ``layer_idx``. A third may differ only there, and only in what no guard reads. It then gets
the traced call's guards, moved onto its own objects.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch._guards import Guard, Source

from ...guards import install_guard
from ...variables.builder import VariableBuilder
from .signature import MustTrace, contents, is_lazy, tensor_metadata

if TYPE_CHECKING:
    from ...symbolic_convert import InstructionTranslator
    from ...variables.base import VariableTracker
    from ...variables.lazy import LazyVariableTracker

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
# Guards on an object's type, keys or attribute names, in which like objects agree.
_STRUCTURAL_GUARDS = {
    *("TYPE_MATCH", "HASATTR", "NOT_PRESENT_IN_GENERIC_DICT", "NOT_NONE_MATCH"),
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS", "DICT_KEYS_MATCH", "SEQUENCE_LENGTH"),
    *("SET_CONTAINS", "SET_NOT_CONTAINS", "EMPTY_NN_MODULE_HOOKS_DICT"),
}


class Roots:
    """The sources of a call's outside objects, and the sources that are reached through them."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self._positions = {source.name: i for i, source in enumerate(sources)}

    def locate(self, source: Source | None) -> tuple[int, str] | None:
        """Return the nearest root that the source is reached through, and the way from there."""
        base = source
        while base is not None and base.name not in self._positions:
            base = getattr(base, "base", None)
        if source is None or base is None:
            return None
        return self._positions[base.name], source.name.replace(base.name, "{}")

    def move(self, source: Source, to: Roots, moved: dict[Source, Source]) -> Source:
        if source not in moved:
            if source.name in self._positions:
                moved[source] = to.sources[self._positions[source.name]]
            else:
                values = {f.name: getattr(source, f.name) for f in dataclasses.fields(source)}
                parts = {k: v for k, v in values.items() if isinstance(v, Source)}
                parts = {k: self.move(v, to, moved) for k, v in parts.items()}
                moved[source] = dataclasses.replace(source, **parts)
        return moved[source]


def objects_behind(variables: Iterable[VariableTracker]) -> dict[int, object]:
    """Return the real objects that these variables stand for or contain, by id."""
    found, seen, pending = {}, set(), list(variables)
    while pending:
        variable = pending.pop()
        if variable is None or id(variable) in seen:
            continue
        seen.add(id(variable))
        if is_lazy(variable):
            value = cast("LazyVariableTracker", variable).peek_value() if variable.source else None
        else:
            variable = variable.realize()
            if vars(variable).get("is_constant"):
                raise MustTrace("it calls a function under assume_constant_result")
            pending += contents(variable) or ()
            value = vars(variable).get("value")
            if variable.is_tensor() and (argument := variable.as_proxy().node.meta.get("grapharg")):
                value = argument.example
        found[id(value)] = value
    return found


@dataclasses.dataclass(frozen=True)
class Reads:
    """What a traced call read of its outside objects."""

    roots: Roots
    guards: list[Guard]
    ordered: list[Source]  # dicts whose order of keys is guarded
    tensors: Mapping[Source, object]
    touched: dict[int, object]  # all that it could have compared them with by identity

    @staticmethod
    def of_trace(
        tx: InstructionTranslator, roots: Roots, touched: Iterable[VariableTracker]
    ) -> Reads:
        output = tx.output
        for tracked in output.tracked_fakes:
            if not isinstance(tracked.fake, torch.Tensor) and roots.locate(tracked.source):
                raise MustTrace(f"{tracked.source.name} is dynamic")
        guards, tensors = [], {}
        for guard in [g for g in output.guards if roots.locate(g.originating_source)]:
            source = guard.originating_source
            if guard.create_fn_name() != "TENSOR_MATCH":
                guards.append(guard)
            elif variable := output.input_source_to_var.get(source):
                tensors[source] = tensor_metadata(variable.as_proxy().node.meta["example_value"])
            else:
                raise MustTrace(f"{source.name} is not an input of the graph")
        ordered = [source for source in output.guard_on_key_order if roots.locate(source)]
        return Reads(roots, guards, ordered, tensors, objects_behind(touched))


class StructuralMatch:
    """Compares a new call's outside objects with those of two traced calls, which may be one."""

    def __init__(
        self, tx: InstructionTranslator, first: Reads, second: Reads, roots: Roots
    ) -> None:
        self.tx, self.first, self.second, self.roots = tx, first, second, roots
        self._values: Any = {}  # the cache of Source.get_value, whose type differs by release
        self._moved: dict[Source, Source] = {}
        self._pairs: dict[tuple[str, int], int] = {}

    def adopt(self) -> None:
        """Raise ``MustTrace``, or guard the new objects as tracing the call would have."""
        sides = self.first.roots, self.second.roots, self.roots
        for sources in zip(*(side.sources for side in sides), strict=True):
            self._compare(*map(self._value, sources))
        guards = [self._moved_guard(guard) for guard in self.second.guards]
        for source, kind in self.second.tensors.items():
            if tensor_metadata(self.tensor(source).node.meta["example_value"]) != kind:
                raise MustTrace(f"{self._move(source).name} has another layout")
        install_guard(*guards)
        self.tx.output.guard_on_key_order.update(map(self._move, self.second.ordered))

    def tensor(self, source: Source) -> torch.fx.Proxy:
        """Return the new call's tensor in the place where the traced call had ``source``."""
        source = self._move(source)
        return VariableBuilder(self.tx, source)(self._value(source)).as_proxy()

    def _move(self, source: Source) -> Source:
        return self.second.roots.move(source, self.roots, self._moved)

    def _value(self, source: Source) -> Any:
        frame = self.tx.output.root_tx
        try:
            return source.get_value({"G": frame.f_globals, "L": frame.f_locals}, {}, self._values)
        except Exception as error:
            raise MustTrace(f"{source.name} cannot be read") from error

    def _moved_guard(self, guard: Guard) -> Guard:
        source = self._move(guard.originating_source)
        old, new = self._value(guard.originating_source), self._value(source)
        is_structural = guard.create_fn_name() in _STRUCTURAL_GUARDS and not _is_constant(old)
        if not (_same(old, new) or (is_structural and type(old) is type(new))):
            raise MustTrace(f"it reads {source.name}, which differs")
        return Guard(source, guard.create_fn)

    def _compare(self, a: Any, b: Any, new: Any) -> None:
        if _same(a, b):
            if not _same(b, new):
                raise MustTrace(f"it has another {type(new).__name__} than the traced calls")
            return
        if not type(a) is type(b) is type(new):
            raise MustTrace(f"it has a {type(new).__name__} in place of a {type(b).__name__}")
        if _is_constant(new) or not self._pair(b, new):
            return
        self._check_untouched(a, b, new)
        parts = [_parts(value) for value in (a, b, new)]
        if not list(parts[0]) == list(parts[1]) == list(parts[2]):
            raise MustTrace(f"its {type(new).__name__} has other contents")
        for values in zip(*(part.values() for part in parts), strict=True):
            self._compare(*values)

    def _pair(self, old: object, new: object) -> bool:
        """Return whether the two are new to the match. Both sides must share objects alike."""
        partners = {("old", id(old)): id(new), ("new", id(new)): id(old)}
        known = [key in self._pairs for key in partners]
        if any(
            self._pairs.setdefault(key, partner) != partner for key, partner in partners.items()
        ):
            raise MustTrace(f"a {type(new).__name__} is shared in another way")
        return not any(known)

    def _check_untouched(self, a: object, b: object, new: object) -> None:
        effects = self.tx.output.side_effects
        tracked = [effects.id_to_variable.get(id(value)) for value in (a, b, new)]
        if any(variable is not None and effects.is_modified(variable) for variable in tracked):
            raise MustTrace(f"the compiled function changes its {type(new).__name__}")
        first, second = self.first.touched, self.second.touched
        if (
            id(a) in second
            or id(b) in first
            or (new is not a and new is not b and (id(new) in first or id(new) in second))
            or (tracked[1] is not None and not self.second.roots.locate(tracked[1].source))
        ):
            raise MustTrace(f"it also reaches a {type(new).__name__} in another way")


def _is_constant(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))  # type: ignore[call-overload]
    return type(value) in _CONSTANTS or isinstance(value, enum.Enum)


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and _is_constant(a) and repr(a) == repr(b))


def _parts(value: Any) -> dict[Any, Any]:
    kind = type(value)
    if kind in (dict, collections.OrderedDict, set):
        if not all(map(_is_constant, value)):
            raise MustTrace(f"a {kind.__name__} has objects as keys")
        keys = sorted(value, key=repr) if kind is set else value
        return {repr(key): None if kind is set else value[key] for key in keys}
    if kind in (list, tuple):
        return dict(enumerate(value))
    if kind in (torch.Tensor, torch.nn.Parameter):
        return {"attributes": vars(value), "has_grad": value.is_leaf and value.grad is not None}
    # Every base but object is written in Python, so all of its state is in its dict.
    if all("__slots__" not in vars(base) and base.__flags__ & _HEAP for base in kind.__mro__[:-1]):
        if kind.__new__ is object.__new__ and hasattr(value, "__dict__"):
            return {"attributes": vars(value)}
    raise MustTrace(f"it has a {kind.__name__} of its own")


_HEAP = 1 << 9  # Py_TPFLAGS_HEAPTYPE

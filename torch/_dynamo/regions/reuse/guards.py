"""Gives a reused call the guards that tracing it would have added."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._guards import Guard, Source
from torch.fx._analysis.values import graphs_in, value_of
from torch.fx.experimental.symbolic_shapes import free_symbols

from ...guards import GuardBuilder, install_guard
from ...source import CallMethodItemSource, TensorPropertySource, TypeSource
from .causes import Cause, MustTrace
from .heap import are_twins, Heap, is_constant, MISSING, same_constant


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch.fx import GraphModule

    from ...output_graph import OutputGraph

# Guards that hold for any object of one type, since they are built from the object as it is.
_REBUILT = {
    *(
        "TYPE_MATCH",
        "NOT_NONE_MATCH",
        "ID_MATCH",
        "CLOSURE_MATCH",
        "FUNCTION_MATCH",
        "NN_MODULE",
    ),
    *(
        "DICT_KEYS_MATCH",
        "SEQUENCE_LENGTH",
        "EMPTY_NN_MODULE_HOOKS_DICT",
        "EQUALS_MATCH",
    ),
    *("CONSTANT_MATCH", "TENSOR_SUBCLASS_METADATA_MATCH"),
}


class Roots:
    """The sources through which two calls reach different objects."""

    def __init__(self) -> None:
        self.targets: dict[str, Source] = {}
        self._moved: dict[Source, Source] = {}

    def add(self, old: Source | None, new: Source | None) -> None:
        if old and new and old.name != new.name:
            self.targets.setdefault(old.name, new)
            self._moved.clear()

    def except_for(self, sources: Iterable[Source]) -> Roots:
        """Return the same roots, but for these sources and all that is reached through them."""
        roots = Roots()
        roots.targets, roots._moved = (
            self.targets,
            {source: source for source in sources},
        )
        return roots

    def covers(self, source: Source | None) -> bool:
        while source is not None and source.name not in self.targets:
            source = getattr(source, "base", None)
        return source is not None

    def move(self, source: Source) -> Source:
        if source not in self._moved:
            moved = self.targets.get(source.name, source)
            if moved is source and self.covers(source):
                values = {
                    f.name: getattr(source, f.name) for f in dataclasses.fields(source)
                }
                parts = {
                    k: self.move(v) for k, v in values.items() if isinstance(v, Source)
                }
                moved = dataclasses.replace(source, **parts)
            self._moved[source] = moved
        return self._moved[source]


class TracedGuards:
    """The frame's guards at the end of a trace."""

    def __init__(
        self, output: OutputGraph, earlier: set[Guard], body: GraphModule
    ) -> None:
        self._all, self._earlier = list(output.guards), earlier
        self._ordered = list(output.guard_on_key_order)
        self.dynamic = [
            x
            for x in _dynamic_numbers(output, body)
            if not isinstance(x.source, TensorPropertySource)
        ]
        self._under: dict[frozenset[str], tuple[list[Guard], list[TypeSource]]] = {}

    def moved(self, heap: Heap, roots: Roots, free: Iterable[Source]) -> list[Guard]:
        """Return the guards for another call. ``free`` are the numbers that differ in it."""
        key = frozenset(roots.targets)
        if key not in self._under:
            under = [g for g in self._all if roots.covers(g.originating_source)]
            self._under[key] = under, list(filter(roots.covers, _classes_behind(under)))
        under, classes = self._under[key]
        guards = [
            roots.move(source).make_guard(GuardBuilder.EQUALS_MATCH) for source in free
        ]
        names = {source.name for source in free}
        # What both calls reach through one class is guarded already, and guards slow each step.
        shared = [source for source in classes if _is_same_class(source, heap, roots)]
        roots = roots.except_for(shared)
        for instance in (source.base for source in shared):
            both = instance, roots.move(instance)
            guards += (source.make_guard(GuardBuilder.TYPE_MATCH) for source in both)
        for guard in under:
            source = guard.originating_source
            if guard.create_fn_name() == "TENSOR_MATCH" or source.name in names:
                continue  # a tensor gets its guard with its variable
            if moved := _moved(guard, heap, roots):
                guards.append(moved)
            elif guard not in self._earlier:
                # The body added this guard. An earlier one would be the caller's.
                raise MustTrace(Cause.DIFFERS, f"{roots.move(source).name} differs")
        return guards

    def install(self, output: OutputGraph, roots: Roots, guards: list[Guard]) -> None:
        install_guard(*guards)
        output.guard_on_key_order.update(
            map(roots.move, filter(roots.covers, self._ordered))
        )


def _classes_behind(guards: Iterable[Guard]) -> list[TypeSource]:
    """Return the ``type(...)`` steps on the ways to what the guards check."""
    found: dict[TypeSource, None] = {}
    for guard in guards:
        source: Source | None = guard.originating_source
        while source := getattr(source, "base", None):
            if isinstance(source, TypeSource):
                found[source] = None
    return list(found)


def _is_same_class(source: TypeSource, heap: Heap, roots: Roots) -> bool:
    old, new = heap.value(source.base), heap.value(roots.move(source.base))
    return old is not MISSING and type(old) is type(new)


def _dynamic_numbers(output: OutputGraph, body: GraphModule) -> list[Any]:
    """Return the symbols, each with its source, that the trace may have depended on."""
    symbolic = torch.SymInt, torch.SymFloat
    numbers = [x for x in output.tracked_fakes if isinstance(x.fake, symbolic)]
    if not any(isinstance(x.source, CallMethodItemSource) for x in numbers):
        return numbers
    # A scalar tensor on the host gets a symbol for its value, whether or not anything reads that.
    values = [value_of(node) for graph in graphs_in(body) for node in graph.graph.nodes]
    leaves = [
        x
        for x in pytree.tree_leaves(values)
        if isinstance(x, (*symbolic, torch.Tensor))
    ]
    used = set(free_symbols(leaves)).union(
        *(g.expr.free_symbols for g in output.shape_env.guards)
    )
    return [
        x
        for x in numbers
        if not isinstance(x.source, CallMethodItemSource)
        or not x.fake.node.expr.is_Symbol  # type: ignore[union-attr]
        or x.fake.node.expr in used  # type: ignore[union-attr]
    ]


def _moved(guard: Guard, heap: Heap, roots: Roots) -> Guard | None:
    """Return the same guard on the other call's object, unless it would fail there."""
    source, kind = guard.originating_source, guard.create_fn_name()
    create: Any = guard.create_fn
    moved = roots.move(source)
    old, new = heap.value(source), heap.value(moved)
    keywords = getattr(create, "keywords", {})
    if kind == "DUPLICATE_INPUT":
        other = roots.move(keywords["source_b"])
        if (moved, other) == (source, keywords["source_b"]):
            return guard
        holds, create = (
            heap.value(other) is new,
            functools.partial(create, source_b=other),
        )
    elif kind == "HASATTR":
        holds = (old is MISSING) == (new is MISSING)
    elif old is MISSING:
        holds = False
    elif is_constant(old):
        holds = same_constant(old, new) or _is_hook_number(source, new)
    elif old is new or not (type(old) is type(new) or are_twins(type(old), type(new))):
        holds = old is new
    elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
        holds = keywords["attr"] not in vars(new)
    elif kind.endswith("_CONTAINS"):
        holds = (keywords["key"] in old) == (keywords["key"] in new)
    else:
        holds = kind in _REBUILT
    return (
        Guard(moved, create, stack=guard.stack, user_stack=guard.user_stack)
        if holds
        else None
    )


def _is_hook_number(source: Any, value: object) -> bool:
    table = getattr(source, "base", source).name
    return (
        type(value) is int
        and table.endswith("_hooks")
        and source.name.startswith("list(")
    )

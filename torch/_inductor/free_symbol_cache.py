"""The cache behind ``IRNode.get_free_symbol_uses``.

A node's answer includes those of its inputs. So a miss is filled from the deepest input
upwards, without recursion, and changing a node drops every answer that was built on it.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import sympy

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._ordered_set import OrderedSet


Symbols = OrderedSet[sympy.Symbol]
_Method = TypeVar("_Method", bound=Callable[..., Any])

_CACHE = "_free_symbol_cache"
_FIELDS_WITH_SYMBOLS = frozenset(
    frozenset(["inputs", "data", "layout", "view", "_size", "_stride", "_offset"])
    | frozenset(["constant_args", "kwargs", "grid", "subgraph_inps", "subgraph_outs"])
)


class _Cache:
    """Every node keeps one, so it holds few objects: each brings a full collection nearer."""

    __slots__ = ("answers", "contents", "owner_id", "readers")

    def __init__(self, owner: object) -> None:
        # copy.copy shares this object with a node that may diverge.
        self.owner_id = id(owner)
        self.answers: dict[object, Symbols] = {}
        self.readers: dict[_Cache, None] = {}
        self.contents = _contents(owner)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def drop(self) -> None:
        stale = [self]
        while stale:
            cache = stale.pop()
            stale.extend(cache.readers)
            cache.answers, cache.readers = {}, {}


class _Computing(threading.local):
    cache: _Cache | None = None


_computing = _Computing()


class CachesFreeSymbols:
    """Base of the IR classes: assigning a field that holds symbols drops the cached answers."""

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name in _FIELDS_WITH_SYMBOLS and (cache := self.__dict__.get(_CACHE)):
            cache.drop()


def cache_free_symbol_uses(through: str | None = None) -> Callable[[_Method], _Method]:
    """``through`` names the field whose nodes the method asks in turn, if chains can be long."""

    def decorate(method: Any) -> Any:
        keys = object(), object()  # an override and the method it extends differ

        @functools.wraps(method)
        def cached(self: Any, unbacked_only: bool = False) -> Symbols:
            reader = _computing.cache
            if reader is not None and reader.owner_id == id(self):
                # An override is asking the method that it extends.
                return method(self, unbacked_only)
            cache = _cache_of(self)
            if (answer := cache.answers.get(keys[unbacked_only])) is None:
                try:
                    if through:
                        _computing.cache = None
                        _fill_from_below(
                            _flatten(self.__dict__.get(through)), unbacked_only
                        )
                    _computing.cache = cache
                    answer = _shared(*method(self, unbacked_only))
                finally:
                    _computing.cache = reader
                cache.answers[keys[unbacked_only]] = answer
            if reader is not None:
                cache.readers[reader] = None
            return answer.copy()

        cached.through, cached.keys = through, keys  # type: ignore[attr-defined]
        return cached

    return decorate


def symbols_in(*sizes: Any) -> Iterable[sympy.Symbol]:
    """Most of a graph's layouts are equal, and sympy is slow to walk."""
    if torch.SymInt in map(type, sizes):  # a stride may be one, and it has no hash
        return free_symbols(sizes)
    return _known_symbols_in(sizes)


_known_symbols_in = functools.lru_cache(256)(free_symbols)


@functools.lru_cache(256)
def _shared(*symbols: sympy.Symbol) -> Symbols:
    return OrderedSet(symbols)


def _cache_of(node: Any) -> _Cache:
    cache = node.__dict__.get(_CACHE)
    if cache is None or cache.owner_id != id(node):
        cache = node.__dict__[_CACHE] = _Cache(node)
    else:
        known, contents = cache.contents, _contents(node)
        if len(known) != len(contents) or not all(map(operator.is_, known, contents)):
            cache.contents = contents
            cache.drop()
    return cache


def _contents(node: object) -> list[object]:
    """What an edit in place, such as ``inputs[0] = x``, changes without an assignment."""
    fields = node.__dict__
    if "inputs" in fields:
        kwargs, constants = (
            fields.get("kwargs") or {},
            fields.get("constant_args") or (),
        )
        return [*_flatten(fields["inputs"]), *kwargs.values(), *constants]
    return [*fields["_size"], *fields["_stride"]] if "_stride" in fields else []


def _flatten(value: object) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        return [] if value is None else [value]
    for item in value:
        if isinstance(item, (list, tuple)):
            return [leaf for item in value for leaf in _flatten(item)]
    return value


def _fill_from_below(nodes: Sequence[Any], unbacked_only: bool) -> None:
    stack: list[tuple[Any, Iterator[Any]]] = [(None, iter(nodes))]
    while stack:
        node, sources = stack[-1]
        for source in sources:
            method: Any = getattr(type(source), "get_free_symbol_uses", None)
            through = getattr(method, "through", None)
            cache = through and source.__dict__.get(_CACHE)
            if through and not (cache and method.keys[unbacked_only] in cache.answers):
                stack.append((source, iter(_flatten(source.__dict__.get(through)))))
                break
        else:
            stack.pop()
            if node is not None:
                node.get_free_symbol_uses(unbacked_only)

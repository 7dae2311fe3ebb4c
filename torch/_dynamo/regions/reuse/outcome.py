"""What a traced call returned and stored, in a form that can be repeated for another call."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, TYPE_CHECKING

from torch.fx._analysis.values import index_of

from ... import variables
from ...variables.base import ValueMutationNew
from ..compat import store_options
from .causes import Cause, MustTrace
from .heap import is_constant, is_variable, items_of, type_of
from .observations import Number, Observations, Use


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch.fx import Node

    from .matching import Match


# One of: ("constant", value), ("kept", use), ("result", index), ("made", class, values)
Value = tuple[Any, ...]


@dataclasses.dataclass
class _Store:
    target: Use
    kind: str  # "attribute", "item" or "append"
    key: Any
    value: Value
    options: tuple[Any, ...] = ()


class Outcome:
    def __init__(
        self, seen: Observations, arguments: Sequence[Any], result: Any, call: Node
    ):
        self._seen, self._heap, self._call = seen, seen.heap, call
        self._made: set[int] = set()
        self.handed_out: set[int] = set()  # the positions among the call's results
        self._earlier = self._reachable(arguments)
        self.result, self.stores = self._value(result), self._find_stores()

    def _reachable(self, arguments: Sequence[Any]) -> set[int]:
        """Return the ids of the frame's own objects that existed before the call."""
        found: set[int] = set()
        pending = [
            *arguments,
            *(x for state in self._seen.before.values() for x in state.parts()),
        ]
        while pending:
            obj = self._heap.resolve(pending.pop())
            if is_variable(obj) and id(obj) not in found:
                found.add(id(obj))
                use = self._seen.uses.get(id(obj))
                pending += (use.state if use else self._heap.state(obj)).parts()
        return found

    def _existed(self, obj: Any) -> bool:
        return not is_variable(obj) or id(obj) in self._earlier

    def _value(self, variable: Any) -> Value:
        variable = variable.realize()
        obj = self._heap.resolve(variable)
        if is_constant(obj):
            self._seen.pin(self._seen.number(variable))
            return "constant", obj
        if self._existed(obj) and type(variable) is not variables.SymNodeVariable:
            return "kept", self._seen.use(variable)
        if (
            type(variable) in (variables.TensorVariable, variables.SymNodeVariable)
            and not self._heap.state(obj).attributes
        ):
            node = variable.proxy.node
            if node.target is operator.getitem and node.args[0] is self._call:
                self.handed_out.add(index_of(node))
                return "result", index_of(node)
        elif type_of(obj) in (tuple, list) and id(obj) not in self._made:
            self._made |= {id(obj)} if type_of(obj) is list else set()
            return "made", type(variable), list(map(self._value, variable.items))
        raise MustTrace(Cause.RESULT, f"it returns or stores a {type_of(obj).__name__}")

    def _find_stores(self) -> list[_Store]:
        seen, heap = self._seen, self._heap
        scopes = set(map(id, heap.changed_scopes()))
        stores = []
        for obj in map(heap.resolve, heap.changed()):
            before = seen.before.get(id(obj))
            if id(obj) not in seen.uses or (
                id(obj) in scopes and type_of(obj) is not dict
            ):
                if before is None or not before.is_same(heap.state(obj)):
                    raise MustTrace(
                        Cause.RESULT, "it sets a global, or a variable of a closure"
                    )
        for use in [use for use in seen.uses.values() if self._existed(use.obj)]:
            state = heap.state(use.obj)
            if state.is_opaque and not use.state.is_opaque:
                text = f"it changes a {type_of(use.obj).__name__}"
                raise MustTrace(Cause.RESULT, text, use.line)
            for name, value in state.attributes.items():
                if (
                    name in use.stored_names
                    or use.state.attributes.get(name) is not value
                ):
                    options = store_options(heap.output, heap.tracked(use.obj), name)
                    stores.append(
                        _Store(use, "attribute", name, self._value(value), options)
                    )
            if state.items is not None and type_of(use.obj) in (list, dict):
                stores += self._stored_items(use, state.items)
            elif state.items is not None and not use.state.is_same(state):
                raise MustTrace(
                    Cause.RESULT, f"it changes a {type_of(use.obj).__name__}"
                )
        return stores

    def _stored_items(self, use: Use, after: Any) -> list[_Store]:
        before: Any = use.state.items
        if before is None:
            raise MustTrace(
                Cause.RESULT, "it changes a container in an unknown way", use.line
            )
        expected, stores = before.copy(), []
        for key in use.stored_keys:
            position: Any = key.value if isinstance(key, Number) else key
            is_there = (
                position in after if type(after) is dict else -len(before) <= position
            )
            if is_there and (
                type(after) is dict or position < len(before) == len(after)
            ):
                expected[position] = after[position]
                stores.append(_Store(use, "item", key, self._value(after[position])))
        if use.is_appended_to:
            expected += after[len(before) :]
            stores += [
                _Store(use, "append", None, self._value(x))
                for x in after[len(before) :]
            ]
        is_explained = type(use.state)(expected).is_same(type(use.state)(after))
        # What was read whole may have been changed, and changed back, by one of its methods.
        if not is_explained or (use.is_read_whole and use.stored_keys and not stores):
            text = f"it rearranges a {type_of(use.obj).__name__}"
            raise MustTrace(Cause.RESULT, text, use.line)
        return stores

    def prepare(self, match: Match) -> None:
        """Find the later call's objects, while it can still be traced instead."""
        for store in self.stores:
            target = match.variable(store.target)
            if store.kind != "attribute" and items_of(target) is None:
                raise MustTrace(Cause.RESULT, "it changes another kind of container")
        self.describe(match)

    def describe(self, match: Match | None = None) -> object:
        """Return a key for the outcome of the match's call, or else of the traced one."""

        def identity(use: Use) -> int:
            return id(self._heap.resolve(match.variable(use)) if match else use.obj)

        def plain(value: Value) -> object:
            if value[0] == "made":
                return value[1], list(map(plain, value[2]))
            return value[0], identity(value[1]) if value[0] == "kept" else repr(
                value[1]
            )

        def key(x: Any) -> object:
            return match.value(x) if match else x.value if isinstance(x, Number) else x

        stores = [
            (identity(s.target), s.kind, key(s.key), plain(s.value))
            for s in self.stores
        ]
        return plain(self.result), sorted(stores, key=lambda store: store[0])

    def repeat(self, match: Match, result_at: Callable[[int], Any]) -> Any:
        """Make the stores for the later call, and return its result."""
        tx, constant = match.tx, variables.ConstantVariable.create

        def build(value: Value) -> Any:
            if value[0] == "made":
                return value[1](
                    list(map(build, value[2])), mutation_type=ValueMutationNew()
                )
            make: Any = {
                "constant": constant,
                "kept": match.variable,
                "result": result_at,
            }
            return make[value[0]](value[1])

        for store in self.stores:
            target, value = match.variable(store.target), build(store.value)
            if store.kind == "attribute":
                tx.output.side_effects.store_attr(
                    target, store.key, value, *store.options
                )
            elif store.kind == "item":
                target.call_method(
                    tx, "__setitem__", [constant(match.value(store.key)), value], {}
                )
            else:
                target.call_method(tx, "append", [value], {})
        return build(self.result)

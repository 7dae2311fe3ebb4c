"""What a traced call returned and stored, in a form that can be repeated for another call."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, TYPE_CHECKING

from torch._higher_order_ops.regions.graphs import index_of

from ... import variables
from ...variables.base import ValueMutationNew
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
    # How newer releases repeat it after the graph has run.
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
            thing = self._heap.thing(pending.pop())
            if is_variable(thing) and id(thing) not in found:
                found.add(id(thing))
                use = self._seen.uses.get(id(thing))
                pending += (use.state if use else self._heap.state(thing)).parts()
        return found

    def _existed(self, thing: Any) -> bool:
        return not is_variable(thing) or id(thing) in self._earlier

    def _value(self, variable: Any) -> Value:
        variable = variable.realize()
        thing = self._heap.thing(variable)
        if is_constant(thing):
            self._seen.pin(self._seen.number(variable))
            return "constant", thing
        if self._existed(thing) and type(variable) is not variables.SymNodeVariable:
            return "kept", self._seen.use(variable)
        if (
            type(variable) is variables.TensorVariable
            and not self._heap.state(thing).attributes
        ):
            node = variable.proxy.node
            if node.target is operator.getitem and node.args[0] is self._call:
                self.handed_out.add(index_of(node))
                return "result", index_of(node)
        elif type_of(thing) in (tuple, list) and id(thing) not in self._made:
            self._made |= {id(thing)} if type_of(thing) is list else set()
            return "made", type(variable), list(map(self._value, variable.items))
        raise MustTrace(
            Cause.RESULT, f"it returns or stores a {type_of(thing).__name__}"
        )

    def _find_stores(self) -> list[_Store]:
        seen, heap = self._seen, self._heap
        scopes = set(map(id, heap.changed_scopes()))
        stores = []
        for thing in map(heap.thing, heap.changed()):
            before = seen.before.get(id(thing))
            if id(thing) not in seen.uses or (
                id(thing) in scopes and type_of(thing) is not dict
            ):
                if before is None or not before.is_same(heap.state(thing)):
                    raise MustTrace(
                        Cause.RESULT, "it sets a global, or a variable of a closure"
                    )
        for use in [use for use in seen.uses.values() if self._existed(use.thing)]:
            state = heap.state(use.thing)
            if state.is_opaque and not use.state.is_opaque:
                text = f"it changes a {type_of(use.thing).__name__}"
                raise MustTrace(Cause.RESULT, text, use.line)
            for name, value in state.attributes.items():
                if (
                    name in use.stored_names
                    or use.state.attributes.get(name) is not value
                ):
                    kinds = vars(heap.output.side_effects).get("attr_mutation_kinds")
                    options = (kinds[heap.tracked(use.thing)][name],) if kinds else ()
                    stores.append(
                        _Store(use, "attribute", name, self._value(value), options)
                    )
            if state.items is not None and type_of(use.thing) in (list, dict):
                stores += self._stored_items(use, state.items)
            elif state.items is not None and not use.state.is_same(state):
                raise MustTrace(
                    Cause.RESULT, f"it changes a {type_of(use.thing).__name__}"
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
            text = f"it rearranges a {type_of(use.thing).__name__}"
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
            return id(self._heap.thing(match.variable(use)) if match else use.thing)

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

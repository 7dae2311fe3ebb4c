"""Pairs a call's objects with those that a trace used. See Note [Reusing a trace]."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any, TYPE_CHECKING

import torch
from torch.fx._analysis.values import storages, value_of
from torch.fx.experimental.symbolic_shapes import TrackedFake

from ... import variables
from ...guards import GuardBuilder, install_guard
from ...source import CallMethodItemSource
from ...variables.builder import VariableBuilder
from .causes import Cause, MustTrace
from .guards import Roots
from .heap import (
    are_twins,
    CONTAINERS,
    Heap,
    is_constant,
    is_placement,
    is_symbolic,
    is_tensor,
    is_variable,
    items_of,
    may_be_equated,
    MISSING,
    same_constant,
    same_value,
    source_of,
    State,
    tensor_metadata,
    type_of,
)
from .observations import Computed, Number, Observations, Use


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch._guards import Source

    from ...symbolic_convert import InstructionTranslator

_MEMBERS = "_parameters", "_buffers", "_modules"
_HOOKS = [
    name
    for name in vars(torch.nn.Module())
    if name.startswith(("_forward_", "_backward_"))
]
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class Match:
    """Its methods raise ``MustTrace`` at the first difference."""

    def __init__(self, tx: InstructionTranslator, seen: Observations) -> None:
        self.tx, self.seen, self.heap, self.roots = tx, seen, Heap(tx), Roots()
        self.numbers: dict[Number, Any] = {}  # the later call's value of each
        self._partners: dict[int, Any] = {}
        self._variables: dict[int, Any] = {}  # of the partners
        self._pairs: dict[tuple[str, object], object] = {}
        self._picks: list[tuple[Use, Any, str]] = []
        self._picked_from: set[int] = set()
        self._given: list[Any] = []
        self._equal_sizes: list[tuple[Any, Any]] = []
        self._equal_ints: list[TrackedFake] = []

    @property
    def progress(self) -> int:
        return len(self._partners)

    def run(self, old: Sequence[Any], new: Sequence[Any], names: Sequence[str]) -> None:
        self._given = [self.heap.resolve(x) for x in new]
        for pair in zip(old, new, names, strict=True):
            self._pair(*pair, None)
        self._pair_picks()
        if list(map(id, self.heap.changed_scopes())) != list(map(id, self.seen.scopes)):
            raise MustTrace(
                Cause.DIFFERS, "the caller has set a global, or an item of a dict"
            )
        # What the arguments do not lead to is the same object in both calls.
        scopes = set(map(id, self.seen.scopes))
        for key, use in self.seen.uses.items():
            if key not in self._partners and (
                key in scopes or not is_variable(use.obj)
            ):
                source = source_of(use.variable)
                name = source.name if source else f"a {type_of(use.obj).__name__}"
                self._pair(use.obj, use.obj, name, use.line)
                self._pair_picks()
        self._repeat_tests()
        for use in self.seen.uses.values():
            self._check_source(use)
            if id(use.obj) not in self._picked_from:
                self._require_same(use.keys, use.line)
            if use.node is not None and id(use.obj) in self._partners:
                self._compare_tensors(use)

    def variable(self, use: Use) -> Any:
        """Return the later call's variable for an object that the trace used."""
        key = id(use.obj)
        if key not in self._variables:
            partner = self._partners.get(key, MISSING)
            if partner is use.obj and use.variable is not None:
                return use.variable
            source = use.variable and use.variable.source
            if partner is MISSING or not source:
                kind = type_of(use.obj).__name__
                raise MustTrace(
                    Cause.SHARING, f"it reaches a {kind} in an unknown way", use.line
                )
            # As for a lazy variable. Dynamo remembers sizes by the frame that wraps the tensor.
            frame: Any = self.tx.output.root_tx
            self._variables[key] = VariableBuilder(frame, self.roots.move(source))(
                partner
            )
        return self._variables[key].realize()

    def value(self, key: Any) -> Any:
        """Return what a number or a constant is in the later call."""
        if isinstance(key, Computed):
            return _answer(key.function, list(map(self.value, key.operands)))
        return (
            self.numbers.setdefault(key, key.value) if isinstance(key, Number) else key
        )

    def _pair(self, old: Any, new: Any, path: str, line: str | None) -> None:
        if is_variable(old) and is_variable(new) and old.is_realized():
            old, new = old.realize(), new.realize()
        a, b = self.heap.resolve(old), self.heap.resolve(new)
        if is_constant(a) or a is MISSING:
            if not same_constant(a, b):
                raise MustTrace(
                    Cause.DIFFERS, f"{path} is {_show(b)}, not {_show(a)}", line
                )
            return
        if is_symbolic(a):
            if not is_symbolic(b) or str(a.sym_num) != str(b.sym_num):
                raise MustTrace(
                    Cause.DIFFERS, f"{path} is another dynamic number", line
                )
            return
        if id(a) not in self.seen.uses and id(self.heap.outside(a)) in self.seen.uses:
            # It was used while its variable was still lazy.
            a, b = self.heap.outside(a), self.heap.outside(b) if is_variable(b) else b
        use = self.seen.uses.get(id(a))
        if (
            use is None
            and is_variable(old)
            and type_of(a) not in (tuple, types.MethodType)
        ):
            return
        line = line or (use.line if use else None)
        if not self._pair_classes(type_of(a), type_of(b), path, line) or (
            is_variable(a) != is_variable(b) and not is_tensor(a)
        ):
            other = (
                f"not {_show(a)}"
                if _show(a) != _show(b)
                else "but of another class with that name"
            )
            raise MustTrace(Cause.DIFFERS, f"{path} is {_show(b)}, {other}", line)
        if is_variable(old) and is_variable(new):
            self._variables.setdefault(id(a), new)
            self.roots.add(source_of(old), source_of(new))
        if is_placement(a):
            if a != b:
                raise MustTrace(Cause.DIFFERS, f"{path} is {b}, not {a}", line)
        elif use is not None and use.keys and type_of(a) is tuple and a is b:
            self._compare_items(use, b, State(), path, line)
        elif _is_tuple(a) or type_of(a) is types.MethodType:
            self._pair_parts(a, b, path, line)  # these have no identity
        elif use is None:
            # Only of some kinds of object is it certain that a use would have been noticed.
            if id(a) in self.seen.hidden or not _is_transparent(a):
                _require_same_value(a, b, path, line)
            self._pair_parts(a, b, path, line)
        elif self._bind("object", id(a), id(b), path, line):
            self._partners[id(a)] = b
            self._compare(use, b, path, line)
        self._partners.setdefault(id(a), b)

    def _pair_classes(self, a: type, b: type, path: str, line: str | None) -> bool:
        """Return whether instances of the two behave alike, as long as no code looks at the class."""
        if a is b or id(a) in self.seen.uses or not are_twins(a, b):
            return a is b
        if self._bind("class", id(a), id(b), path, line):
            for name, member in vars(a).items():
                self._pair(member, vars(b)[name], f"the class of {path}'s {name}", line)
        return True

    def equate(self, old: Any, source: Source) -> None:
        """Pair a dynamic number that the trace may have read with the later call's."""
        value = self.heap.value(source)
        if (
            isinstance(source, CallMethodItemSource)
            or type(value) is not int
            or value != old.node.hint
        ):
            raise MustTrace(Cause.NUMBER, f"{source.name} is dynamic, and differs")
        self._equal_ints.append(TrackedFake(old, source, None))

    def guard_equalities(self) -> None:
        """Keep the later call's dynamic sizes and ints equal to those that were traced."""
        for (
            number
        ) in self._equal_ints:  # two sources of one symbol are guarded to be equal
            install_guard(number.source.make_guard(GuardBuilder.TYPE_MATCH))
            self.tx.output.tracked_fakes.append(number)
        for old, new in self._equal_sizes:
            # The body has the old symbol, and the graph may drop the input that gives the new one.
            if (
                new.node.expr.is_Symbol
                and new.node.expr not in old.node.expr.free_symbols
            ):
                old.node.shape_env._set_replacement(
                    new.node.expr, old.node.expr, "region"
                )
            bool(old == new)

    def _bind(
        self, kind: str, old: object, new: object, path: str, line: str | None
    ) -> bool:
        """Return whether the two are new to the match. Both calls must share objects alike."""
        is_new = (kind, old) not in self._pairs
        forward = self._pairs.setdefault((kind, old), new)
        if forward != new or self._pairs.setdefault((f"{kind} from", new), old) != old:
            raise MustTrace(
                Cause.SHARING,
                f"{path} is also reached by another name in only one of the calls",
                line,
            )
        return is_new

    def _pair_parts(self, a: Any, b: Any, path: str, line: str | None) -> None:
        """Pair what Dynamo looks into without an instruction of the user's."""
        if _is_tuple(a):
            self._pair_items(items_of(a) or a, items_of(b) or b, path, line)
        elif isinstance(
            a, (types.FunctionType, types.MethodType, functools.partial, property)
        ):
            if (
                a is b
                and id(a) not in self.seen.uses
                and isinstance(a, types.FunctionType)
            ):
                return
            if isinstance(a, types.FunctionType):
                if a.__code__ != b.__code__ or a.__globals__ is not b.__globals__:
                    raise MustTrace(Cause.DIFFERS, f"{path} is another function", line)
                if id(a) not in self.seen.uses:
                    return  # it did not run
            self._pair_items(_parts(a), _parts(b), path, line)

    def _compare(self, use: Use, new: Any, path: str, line: str | None) -> None:
        old, state, kind = use.obj, self.heap.state(new), type_of(new)
        if use.state.is_opaque or state.is_opaque:
            text = f"the compiled function makes or changes {path}, a {kind.__name__}"
            raise MustTrace(Cause.OPERATION, text, line)
        if use.is_irreplaceable or not _is_transparent(old):
            _require_same_value(old, new, path, line)
        if kind in CONTAINERS or use.state.items is not None:
            self._compare_items(use, new, state, path, line)
        elif kind in (set, frozenset):
            if old is not new and not (
                all(map(is_constant, old)) and repr(old) == repr(new)
            ):
                raise MustTrace(Cause.DIFFERS, f"{path} has other contents", line)
        else:
            self._pair_parts(old, new, path, line)
            self._compare_attributes(use, new, state, path, line)

    def _compare_items(
        self, use: Use, new: Any, state: State, path: str, line: str | None
    ) -> None:
        old, before = use.obj, use.state.items
        if not (use.is_measured or use.is_read_whole or type_of(old) is not list):
            return  # at most, it was appended to
        after: Any
        numbers = [key for key in use.keys if isinstance(key, Number)]
        if old is new and before is not None:
            after = (
                items_of(use.variable or self.heap.tracked(old))
                or state.items
                or type(before)()
            )
        elif is_variable(old) or id(old) in self.seen.before or state.items is not None:
            before, after = (old if before is None else before), state.items
            if after is None or not is_variable(old):
                raise MustTrace(
                    Cause.DIFFERS, f"the compiled function changes {path}", line
                )
        else:
            before, after = old, new
        if numbers and not use.is_read_whole and (old is new or is_variable(old)):
            _same_keys(before, after, path, line)
            self._picks.append((use, after, path))
            self._picked_from.add(id(old))
            return
        self._pair_items(before, after, path, line)

    def _pair_items(self, old: Any, new: Any, path: str, line: str | None) -> None:
        if not isinstance(old, dict):
            _same_keys(old, new, path, line)
            old, new = dict(enumerate(old)), dict(enumerate(new))
        elif len(old) != len(new):
            _same_keys(old, new, path, line)
        for (key, a), (other, b) in zip(old.items(), new.items(), strict=True):
            self._pair(key, other, f"a key of {path}", line)
            self._pair(
                a,
                b,
                f"{path}[{key!r}]" if is_constant(key) else f"an item of {path}",
                line,
            )

    def _pair_picks(self) -> None:
        """Pair the items that numbers have picked, now that the arguments have given those."""
        while self._picks:
            use, after, path = self._picks.pop(0)
            before = use.state.items
            for key in use.keys:
                old = _position(before, key.value if isinstance(key, Number) else key)
                new = _position(after, self.value(key))
                where = f"{path}[{new!r}]"
                self._bind(f"key of {id(use)}", old, new, where, use.line)
                self._pair(_item(before, old), _item(after, new), where, use.line)
                if _item(before, old) is MISSING:  # the call itself may have added it
                    self._require_same([key], use.line)

    def _require_same(self, keys: Sequence[Any], line: str) -> None:
        for key in keys:
            if isinstance(key, Number) and self.value(key) != key.value:
                text = f"it indexes with a number that is {self.value(key)!r}, not {key.value!r}"
                raise MustTrace(Cause.DIFFERS, text, line)

    def _compare_attributes(
        self, use: Use, new: Any, state: State, path: str, line: str | None
    ) -> None:
        old, before, after = use.obj, use.state.attributes, state.attributes
        own = [*before, *after]
        if old is not new:
            own += [name for x in (old, new) if not is_variable(x) for name in _vars(x)]
        # Dynamo looks for an instance's own forward, and the like, by itself.
        kind = type_of(old)
        names = {
            n: line
            for n in own
            if use.is_read_whole or callable(getattr(kind, n, None))
        }
        if isinstance(old, torch.nn.Module):
            self._compare_tables(old, new, before, after, path, line)
            names = {n: at for n, at in names.items() if n not in _HOOKS}
            names |= {n: line for n in own if n == "_compiled_call_impl"}
        for name, at in (names | use.names).items():
            a = before[name] if name in before else _attribute(old, name)
            b = after[name] if name in after else _attribute(new, name)
            number, where = self.seen.numbers.get((id(old), name)), f"{path}.{name}"
            # What the trace took from the frame's changes has no guard to move.
            if (name in before) != (name in after) and (
                name in before or not is_constant(a)
            ):
                raise MustTrace(
                    Cause.DIFFERS, f"the compiled function sets {where}", at
                )
            is_number = number and same_constant(number.value, a) and type(a) is type(b)
            if number and is_number and not use.is_read_whole:
                is_consistent = same_constant(self.numbers.setdefault(number, b), b)
                if not is_consistent or (number.pinned_at and not same_constant(a, b)):
                    text = f"it uses the value of {where}, which is {b!r}, not {a!r}"
                    raise MustTrace(Cause.NUMBER, text, number.pinned_at or at)
            else:
                self._pair(a, b, where, at)

    def _compare_tables(
        self, old: Any, new: Any, before: Any, after: Any, path: str, line: str | None
    ) -> None:
        """Compare a module's members and hooks."""
        for name in (*_MEMBERS, *_HOOKS):
            a, b = vars(old).get(name, {}), vars(new).get(name, {})
            where = f"{path}.{name}"
            if name in before or name in after:
                raise MustTrace(
                    Cause.DIFFERS, f"the compiled function sets {where}", line
                )
            if a is not b and (
                id(a) in self.seen.before or self.heap.state(b).items is not None
            ):
                raise MustTrace(
                    Cause.DIFFERS, f"the compiled function changes {where}", line
                )
            if name in _MEMBERS:
                _same_keys(a, b, where, line)
                for key in a:
                    self._pair(
                        a[key], b[key], f"{path}.{key}", self._line_of(old, key) or line
                    )
            else:  # by position, since each hook has a number of its own
                _same_keys(list(a), list(b), where, line)
                for (key, x), (other, y) in zip(a.items(), b.items(), strict=True):
                    self._bind("hook", key, other, where, line)
                    self._pair(x, y, where, line)
            if id(a) in self.seen.uses:
                self._partners.setdefault(id(a), b)

    def _line_of(self, owner: object, name: str) -> str | None:
        return self.seen.uses[id(owner)].names.get(name)

    def _repeat_tests(self) -> None:
        for test in self.seen.tests:
            old = [x.value if isinstance(x, Number) else x for x in test.operands]
            new = list(map(self.value, test.operands))
            if not same_constant(
                _answer(test.function, old), _answer(test.function, new)
            ):
                name = next(
                    x.source.name for x in test.operands if isinstance(x, Number)
                )
                text = f"a test of {name.rpartition('.')[2]}, or a use of it, has another answer"
                raise MustTrace(Cause.DIFFERS, text, test.line)

    def _check_source(self, use: Use) -> None:
        """Check that the guards on an object, once moved, are on its partner."""
        source = use.variable and use.variable.source
        if source and not is_variable(use.obj) and id(use.obj) not in self._variables:
            partner, moved = self._partners[id(use.obj)], self.roots.move(source)
            value = use.obj if moved is source else self.heap.value(moved)
            is_by_value = inspect.isroutine(value) or type(value) is tuple
            if not (
                value is partner
                or is_by_value
                or (is_placement(value) and value == partner)
            ):
                text = f"it also reaches {source.name} in another way"
                raise MustTrace(Cause.SHARING, text, use.line)

    def _compare_tensors(self, use: Use) -> None:
        if use.node is None:
            raise AssertionError("expected use.node to be set")
        variable = self.variable(use)
        name = variable.source.name if variable.source else "a tensor"
        if type(variable) is not type(use.variable):
            raise MustTrace(Cause.TENSOR, f"{name} is of another kind", use.line)
        old, new = value_of(use.node), value_of(variable.proxy.node)
        metadata, traced = list(tensor_metadata(new)), use.metadata
        # What each block holds for itself, such as its cache, gets sizes of its own from Dynamo.
        if variable.source and not any(
            self._partners[id(use.obj)] is x for x in self._given
        ):
            pairs = zip(traced[3].sizes, metadata[3].sizes, strict=False)
            others = [(a, b) for a, b in pairs if str(a) != str(b)]
            if old.ndim == new.ndim and all(may_be_equated(*pair) for pair in others):
                self._equal_sizes += others
                metadata[3] = traced[3]
        if use.ignores_offset and traced[3].differs_only_in_offset(
            metadata[3], new.itemsize
        ):
            metadata[3] = traced[3]
        if tuple(metadata) != traced:
            parts = (
                "type",
                "dtype",
                "device",
                "layout",
                "requires_grad",
                "mode",
                "contents",
            )
            part = next(
                x for x, a, b in zip(parts, metadata, traced, strict=True) if a != b
            )
            part = (
                "shape"
                if part == "layout" and str(old.shape) != str(new.shape)
                else part
            )
            raise MustTrace(Cause.TENSOR, f"{name} differs in its {part}", use.line)
        self._bind("tensor", id(old), id(new), name, use.line)
        self._bind(
            "memory", frozenset(storages(old)), frozenset(storages(new)), name, use.line
        )

    def free_sources(self) -> list[Source]:
        return [
            n.source
            for n, new in self.numbers.items()
            if not same_constant(new, n.value)
        ]


def _show(obj: Any) -> str:
    if obj is MISSING:
        return "missing"
    return repr(obj)[:60] if is_constant(obj) else f"a {type_of(obj).__name__}"


def _answer(function: Any, operands: Sequence[Any]) -> Any:
    try:
        return function(*operands)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        return type(error)


def _is_tuple(obj: Any) -> bool:
    """Return whether it is a tuple, or a named one, that holds nothing but its items."""
    return type_of(obj) is tuple or (isinstance(obj, tuple) and not _vars(obj))


def _require_same_value(old: Any, new: Any, path: str, line: str | None) -> None:
    if not same_value(old, new):
        text = f"{path} is another {type_of(new).__name__}"
        raise MustTrace(Cause.DIFFERS, text, line)


def _same_keys(old: Any, new: Any, path: str, line: str | None) -> None:
    if len(old) != len(new):
        raise MustTrace(
            Cause.DIFFERS, f"{path} has {len(new)} items, not {len(old)}", line
        )
    if isinstance(old, dict) and not all(
        is_constant(a) and same_constant(a, b) for a, b in zip(old, new, strict=True)
    ):
        raise MustTrace(Cause.DIFFERS, f"{path} has other keys", line)


def _position(items: Any, key: Any) -> Any:
    return (
        key + len(items)
        if isinstance(items, list) and type(key) is int and key < 0
        else key
    )


def _item(items: Any, key: Any) -> Any:
    if isinstance(items, dict):
        return items.get(key, MISSING)
    return items[key] if type(key) is int and 0 <= key < len(items) else MISSING


def _vars(obj: Any) -> Any:
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def _attribute(obj: Any, name: str) -> Any:
    """Look an attribute up without running any code of the user's."""
    if is_variable(obj):
        return inspect.getattr_static(type_of(obj), name, MISSING)
    own = _vars(obj)
    if name in own:
        return own[name]
    for table in _MEMBERS if isinstance(obj, torch.nn.Module) else ():
        if name in own.get(table, ()):
            return own[table][name]
    value = inspect.getattr_static(obj, name, MISSING)
    if isinstance(value, types.MemberDescriptorType) and not isinstance(obj, type):
        return getattr(obj, name, MISSING)
    return value


def _parts(function: Any) -> list[Any]:
    if isinstance(function, types.MethodType):
        return [function.__func__, function.__self__]
    if isinstance(function, property):
        return [function.fget, function.fset, function.fdel]
    if isinstance(function, functools.partial):
        return [function.func, function.args, tuple(function.keywords.items())]
    cells = [
        getattr(cell, "cell_contents", None) if cell != types.CellType() else MISSING
        for cell in function.__closure__ or ()
    ]
    return [
        function.__defaults__,
        tuple((function.__kwdefaults__ or {}).items()),
        *cells,
    ]


def _is_transparent(obj: Any) -> bool:
    """Return whether all of an object's state is in what a match compares."""
    kind = type_of(obj)
    if is_tensor(obj) or kind in (*CONTAINERS, set, frozenset, torch.Size):
        return True
    if is_variable(obj):
        return type(obj) in (
            variables.UserDefinedObjectVariable,
            variables.UserMethodVariable,
        )
    if kind in (types.FunctionType, types.SimpleNamespace, functools.partial, property):
        return True
    is_python = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
    return is_python and kind.__new__ is object.__new__

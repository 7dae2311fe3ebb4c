"""One view of the objects that traced code can reach.

An object that exists outside the frame stands for itself, and one that the frame made is its
variable. Dynamo holds back all changes to either kind, so those are part of an object's state.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import struct
import sys
from typing import Any, TYPE_CHECKING

import torch
from torch._guards import Source
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._analysis.errors import report_if_internal
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._sympy.numbers import int_oo

from ... import variables
from ...guards import _get_closure_vars
from ...source import LocalCellSource
from ...variables.base import AttributeMutationNew, ValueMutationNew, VariableTracker
from ...variables.tensor import SymNodeVariable
from .causes import Cause, MustTrace


if TYPE_CHECKING:
    from ...symbolic_convert import InstructionTranslatorBase

MISSING = object()
CONTAINERS = list, tuple, dict, collections.OrderedDict
_CONSTANTS = {
    *(type(None), type(...), bool, int, float, complex, str, bytes),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_COLLECTIONS = dict, list, set, collections.deque
_WRAPPER = variables.functions.WrapperUserFunctionVariable  # such as lru_cache's
_BOUND_WRAPPER = variables.functions.WrapperUserMethodVariable


def is_variable(obj: object) -> bool:
    # isinstance would realize a lazy variable, and so add guards.
    return issubclass(type(obj), VariableTracker)


def source_of(variable: Any) -> Source | None:
    """Return a variable's source, unless it is one that has no name and takes no guards."""
    source = variable.source if is_variable(variable) else None
    return None if isinstance(source, LocalCellSource) else source


def is_constant(obj: Any) -> bool:
    if type(obj) in (tuple, torch.Size):
        return all(map(is_constant, obj))
    return type(obj) in _CONSTANTS


def same_constant(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same_constant, a, b))
    if isinstance(a, (float, complex)):  # by their bits, for the signs of zero and NaN
        return struct.pack("dd", a.real, a.imag) == struct.pack("dd", b.real, b.imag)
    return a == b


def same_value(a: Any, b: Any) -> bool:
    """Return whether two are one object, or immutable and equal."""
    if type(a) is type(b) and type(a) in (slice, range):
        parts = [(x.start, x.stop, x.step) for x in (a, b)]
        return a is b or (is_constant(parts[0]) and same_constant(*parts))
    return a is b


def is_placement_class(kind: object) -> bool:
    """Return whether it is one of DTensor's, whose instances are immutable and compare by value."""
    module = sys.modules.get("torch.distributed.tensor.placement_types")
    names = ("Shard", "Replicate", "Partial") if module else ()
    return any(kind is getattr(module, name) for name in names)


def is_placement(obj: object) -> bool:
    return is_placement_class(type(obj))


def is_tensor(obj: Any) -> bool:
    return issubclass(type(obj), (torch.Tensor, variables.TensorVariable))


def is_symbolic(obj: object) -> bool:
    return type(obj) is SymNodeVariable


def type_of(obj: Any) -> type:
    """Return the Python type of an object, or the class of a variable that has no plain one."""
    if not is_variable(obj):
        return type(obj)
    if issubclass(
        type(obj), (variables.UserDefinedObjectVariable, variables.TensorVariable)
    ):
        return obj.python_type()
    return obj.python_type() if items_of(obj) is not None else type(obj)


class Layout:
    """Compares sizes by what is known of them by now, and adds no guard."""

    def __init__(self, sizes: tuple[Any, ...]) -> None:
        self.sizes = sizes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and [*map(str, self.sizes)] == [
            *map(str, other.sizes)
        ]

    def differs_only_in_offset(self, other: Layout, itemsize: int) -> bool:
        """Return whether two views are laid out alike, and both as aligned as kernels assume."""
        return Layout(self.sizes[:-1]) == Layout(other.sizes[:-1]) and all(
            type(offset) is int and offset * itemsize % 16 == 0
            for offset in (self.sizes[-1], other.sizes[-1])
        )


def may_be_equated(old: Any, new: Any) -> bool:
    """Return whether two dynamic ints are equal now, and a guard on that breaks no declared range."""
    if not (
        type(old) is type(new) is torch.SymInt
        and old.node.hint == new.node.hint is not None
    ):
        return False
    ranges = old.node.shape_env.var_to_range
    if not (old.node.expr.free_symbols and new.node.expr.free_symbols):
        return False
    own = ranges.get(new.node.expr)
    return own is None or own.upper == int_oo or own == ranges.get(old.node.expr)


def are_twins(a: type, b: type) -> bool:
    """Return whether one piece of code may have made both classes, as a parametrization does."""
    parts = [(type(x), x.__name__, x.__bases__, list(vars(x))) for x in (a, b)]
    return parts[0] == parts[1] and issubclass(a, torch.nn.Module)


def tensor_metadata(value: Any) -> tuple[Any, ...]:
    """Return a key that is equal for fake tensors that trace alike."""
    inner: object = None
    if is_traceable_wrapper_subclass(value):
        names, context = value.__tensor_flatten__()
        parts = [getattr(value, name) for name in names]
        inner = (
            context,
            [tensor_metadata(x) for x in parts if isinstance(x, torch.Tensor)],
        )
    elif type(value) is not FakeTensor or value.layout != torch.strided:
        raise MustTrace(
            Cause.TENSOR, "it uses a sparse tensor, or a subclass that is not traced"
        )
    elif value.constant is not None:  # Dynamo may have computed with its values
        inner = repr(value.constant.tolist())
    sizes = Layout((*value.shape, *value.stride(), value.storage_offset()))
    flags = value.requires_grad, value.is_conj(), value.is_neg()
    return (
        type(value),
        value.dtype,
        value.device,
        sizes,
        flags,
        value.is_inference(),
        inner,
    )


def items_of(variable: Any) -> list[Any] | dict[Any, Any] | None:
    """Return a copy of the items of a list's, a tuple's or a dict's variable.

    The keys of a dict are constants where they can be, and variables otherwise.
    """
    kind = type(variable)
    if kind in (
        variables.ListVariable,
        variables.TupleVariable,
        variables.lists.SizeVariable,
    ):
        return list(variable.items)
    if (
        issubclass(kind, variables.ConstDictVariable)
        and type(variable.items) in CONTAINERS
    ):
        if variable.python_type() in CONTAINERS:
            return {_key(key.vt): value for key, value in variable.items.items()}
    return None


def _key(variable: Any) -> Any:
    if not variable.is_realized():
        return variable.peek_value()
    variable = variable.realize()
    return (
        variable.value if isinstance(variable, variables.ConstantVariable) else variable
    )


def values_in(items: list[Any] | dict[Any, Any] | None) -> list[Any]:
    return [*items, *items.values()] if isinstance(items, dict) else list(items or ())


@dataclasses.dataclass
class State:
    """What the frame has put into an object."""

    items: list[Any] | dict[Any, Any] | None = None
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_opaque: bool = False  # it was changed in a way that the two above do not show

    def parts(self) -> list[Any]:
        return [*values_in(self.items), *self.attributes.values()]

    def is_same(self, other: State) -> bool:
        def summary(state: State) -> object:
            parts = [x if is_constant(x) else id(x) for x in state.parts()]
            return parts, list(state.attributes), state.is_opaque

        return summary(self) == summary(other)


class Heap:
    def __init__(self, tx: InstructionTranslatorBase) -> None:
        self.output = tx.output
        frame = tx.output.root_tx
        self._scope = {**_get_closure_vars(), "G": frame.f_globals, "L": frame.f_locals}
        self._values: Any = {}  # the cache of Source.get_value, whose type differs by release

    def value(self, source: Source) -> Any:
        try:
            return source.get_value(self._scope, {}, self._values)
        except Exception as error:  # the source may run a property of the user's
            report_if_internal(error)
            return MISSING

    def resolve(self, variable: Any) -> Any:
        """Return the constant or the outside object behind a variable, or else the variable."""
        if not is_variable(variable):
            return variable
        if not variable.is_realized():
            value = variable.peek_value()
            return value if variable.source or is_constant(value) else variable
        variable = variable.realize()
        kind, source = type(variable), variable.source
        if isinstance(variable.mutation_type, AttributeMutationNew):
            return variable
        if issubclass(kind, variables.TensorVariable):
            is_input = (
                source and self.output.input_source_to_var.get(source) is variable
            )
            value = self.value(source) if is_input else None
            return value if isinstance(value, torch.Tensor) else variable
        if kind is variables.UserFunctionVariable:
            return variable.fn
        if source and kind is not _BOUND_WRAPPER and issubclass(kind, _WRAPPER):
            return variable.wrapper_obj
        if "value" in vars(variable) and not is_variable(variable.value):
            return variable.value
        if source and not isinstance(variable.mutation_type, ValueMutationNew):
            value = self.value(source)
            is_whole = kind is not variables.lists.SizeVariable and not any(
                is_symbolic(item.unwrap())
                for item in values_in(items_of(variable))
                if is_variable(item)
            )
            if is_whole and type(value) in (
                *CONTAINERS,
                set,
                frozenset,
                functools.partial,
            ):
                return value
        return variable

    def outside(self, variable: Any) -> Any:
        """Return the outside object that a variable was made from, or ``MISSING``."""
        source = source_of(variable)
        return self.value(source) if source else MISSING

    def tracked(self, obj: Any) -> Any:
        """Return the variable that would hold the frame's changes to an object, if it has one."""
        effects = self.output.side_effects
        return obj if is_variable(obj) else effects.id_to_variable.get(id(obj))

    def state(self, obj: Any) -> State:
        effects, variable = self.output.side_effects, self.tracked(obj)
        if variable is None or not (variable is obj or effects.is_modified(variable)):
            return State()
        if type(variable) is variables.UserMethodVariable:
            return State([variable.get_function(), *variable.self_args()])
        items, attributes = (
            items_of(variable),
            effects.store_attr_mutations.get(variable),
        )
        has_more = (
            isinstance(vars(variable).get("value"), _COLLECTIONS) or attributes is None
        )
        is_plain = (
            is_tensor(variable) or type(variable) is variables.UserDefinedObjectVariable
        )
        is_opaque = items is None and has_more and not (is_plain and variable is obj)
        return State(items, dict(attributes or {}), is_opaque)

    def changed(self) -> list[Any]:
        """Return the variables of the outside objects that the frame has changed."""
        effects = self.output.side_effects
        return [
            variable
            for variable in effects.id_to_variable.values()
            if (
                variable in effects.store_attr_mutations
                if type(variable) is variables.TensorVariable
                else effects.is_modified(variable)
            )
            and not isinstance(
                variable.mutation_type, (AttributeMutationNew, ValueMutationNew)
            )
            # The stack of torch function modes has no name, and is part of the surroundings.
            and type(variable.source) is not Source
        ]

    def changed_scopes(self) -> list[Any]:
        """Return those that code can read without naming them, such as globals and classes."""
        named = variables.UserDefinedObjectVariable, variables.lists.BaseListVariable
        changed = [
            x for x in self.changed() if not (isinstance(x, named) or is_tensor(x))
        ]
        return [obj for obj in map(self.resolve, changed) if not self._is_numbered(obj)]

    def _is_numbered(self, obj: Any) -> bool:
        """Return whether it is a dict that cannot be a namespace, since no key is a name."""
        state = self.state(obj)
        keys = [*obj, *(state.items or ())] if type(obj) is dict else []
        return (
            bool(keys)
            and not state.attributes
            and all(type(key) is int for key in keys)
        )

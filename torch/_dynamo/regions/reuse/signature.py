"""All that a region's trace can depend on, apart from the objects that exist outside the frame."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._guards import Source
from torch._higher_order_ops.regions.ambient import AmbientState
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from ... import variables
from ...variables.base import AttributeMutationExisting, ValueMutationExisting
from ...variables.tensor import SymNodeVariable

if TYPE_CHECKING:
    from ...symbolic_convert import InstructionTranslator, InstructionTranslatorBase
    from ...variables.base import VariableTracker


class MustTrace(Exception):
    """The text says why an earlier trace cannot stand in for this call."""


def tensor_metadata(value: Any) -> tuple[Any, ...]:
    """Return the tensor's metadata as a hashable key. Tensors with equal keys trace alike."""
    if type(value) is not FakeTensor or value.layout != torch.strided or value.constant is not None:
        raise MustTrace("a tensor is a subclass, sparse or a constant")
    sizes = tuple(map(str, (*value.shape, *value.stride(), value.storage_offset())))
    flags = value.requires_grad, value.is_leaf, value.is_conj(), value.is_neg()
    return value.dtype, value.device, sizes, flags, value.is_inference()


def contents(variable: Any) -> list[Any] | None:
    """Return the items of a container; for a dict, its keys and values."""
    if isinstance(variable, variables.lists.BaseListVariable):
        return list(variable.items)
    items = vars(variable).get("items")
    if isinstance(items, dict):
        return [part for key, value in items.items() for part in (key.vt, value)]
    return None


def is_lazy(variable: Any) -> bool:
    return issubclass(type(variable), variables.LazyVariableTracker) and not variable.is_realized()


class CallSignature:
    """A call's arguments, the changes that the frame has made so far, and the modes in force.

    Two calls with equal keys differ only in which ``tensors`` and which ``roots`` they get.
    """

    def __init__(
        self,
        tx: InstructionTranslator,
        args: Sequence[VariableTracker],
        kwargs: dict[str, VariableTracker],
    ) -> None:
        self.tensors: list[Node] = []
        self.roots: list[Source] = []  # of the arguments that come from outside the frame
        self._effects = tx.output.side_effects
        if self._effects.ignore_mutation_on_these_variables:
            raise MustTrace("functional_call has swapped a module's weights")
        self._numbers: dict[object, int] = {}
        self._in_arguments = True
        arguments = [self._describe(x) for x in (*args, *kwargs.values())], list(kwargs)
        self._in_arguments = False
        self.key = arguments, self._changes(), _modes(tx), _tallies(tx)

    def mentions(self, node: Node) -> bool:
        return node in self._numbers

    def _changes(self) -> list[object]:
        """Describe the changes to outside objects. Dynamo holds them back, so guards miss them."""
        existing = AttributeMutationExisting, ValueMutationExisting
        return [
            (identity, self._state(variable, changed=True))
            for identity, variable in list(self._effects.id_to_variable.items())
            if isinstance(variable.mutation_type, existing) and self._effects.is_modified(variable)
        ]

    def _number(self, thing: object) -> int:
        return self._numbers.setdefault(thing, len(self._numbers))

    def _describe(self, variable: Any) -> object:
        if is_lazy(variable) and not self._in_arguments and variable.source:
            return variable.source.name
        variable = variable.realize()
        if isinstance(variable, variables.ConstantVariable):
            return type(variable.value), repr(variable.value)
        if type(variable) is SymNodeVariable:
            return type(variable.sym_num), str(variable.sym_num)
        identity = variable.proxy.node if variable.is_tensor() else id(variable)
        if identity in self._numbers:
            return self._numbers[identity]
        self._number(identity)
        if variable.source and self._in_arguments:
            self.roots.append(variable.source)
        origin = variable.source and (self._in_arguments or variable.source.name)
        return type(variable), origin, self._identify(variable), self._state(variable)

    def _identify(self, variable: Any) -> object:
        kind = type(variable)
        if variable.is_tensor():
            node = variable.proxy.node
            if not self._in_arguments:
                return node
            if kind is not variables.TensorVariable:
                raise MustTrace("it takes a tensor subclass")
            self.tensors.append(node)
            value = node.meta["example_value"]
            description = tensor_metadata(value), variable.class_type
            return description, self._number(StorageWeakRef(value.untyped_storage()))
        if kind is variables.UserMethodVariable:
            return variable.get_function(), self._describe(variable.obj)
        if variable.source or kind in _PLAIN_CONTAINERS or kind is variables.DeletedVariable:
            return None
        if kind is variables.UserFunctionVariable:
            return variable.fn
        if (
            kind is variables.UserDefinedObjectVariable
            and variable in self._effects.store_attr_mutations
        ):
            return type(variable.value)  # made in the frame, so its attributes are all pending
        raise MustTrace(f"it can reach a {kind.__name__} that was made in the compiled function")

    def _state(self, variable: Any, changed: bool = False) -> object:
        items, attributes = contents(variable), self._effects.store_attr_mutations.get(variable)
        if changed and items is None:
            wraps = isinstance(vars(variable).get("value"), (dict, list, set, collections.deque))
            if wraps or attributes is None:
                raise MustTrace(f"the compiled function changes a {type(variable).__name__}")
        return (
            items and [self._describe(item) for item in items],
            {name: self._describe(value) for name, value in (attributes or {}).items()},
        )


_PLAIN_CONTAINERS = (
    variables.ConstDictVariable,
    variables.ListVariable,
    variables.TupleVariable,
    variables.lists.SizeVariable,
)


def _modes(tx: InstructionTranslator) -> object:
    contexts: list[object] = []
    frame: InstructionTranslatorBase | None = tx
    while frame is not None:
        contexts += [block.with_context for block in frame.block_stack if block.with_context]
        frame = frame.parent
    torch_function = tx.symbolic_torch_function_state
    return (
        AmbientState.current(),
        [_Itself(variable) for variable in (*contexts, *torch_function.mode_stack)],
        torch_function.torch_function_subclass_enabled,
        torch_function.torch_function_mode_enabled,
        dict(torch.fx.traceback.get_current_meta().get("custom") or {}),
    )


def _tallies(tx: InstructionTranslator) -> object:
    """Count the things that a trace can add to without leaving a mark in its graph."""
    output = tx.output
    return (
        len(output.random_calls),
        len(output.side_effects.tensor_hooks),
        len(output.backward_state),
        len(output.root_tx.debug_locals),
        sum(not isinstance(value, GraphModule) for value in output.nn_modules.values()),
    )


class _Itself:
    """Compares by identity, and keeps the object alive so that its id is not used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

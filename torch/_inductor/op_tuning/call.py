"""One call of an op, bound to its schema, and how its arguments reach a candidate."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._library.fake_class_registry import FakeScriptObject
from torch._library.utils import is_builtin
from torch.fx import Graph, GraphModule, Node
from torch.fx._analysis.effects import written_arguments
from torch.fx._analysis.values import may_overlap, tensors_in, value_of
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._ordered_set import OrderedSet

from .opaque import can_be_copied


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    import sympy

    from torch._ops import OpOverload


NOTHING_TO_COMPUTE = "it has nothing to compute"
_Parameter = inspect.Parameter
INPUT_TYPES = torch.Tensor, torch.SymInt, FakeScriptObject


def _varies(value: object) -> bool:
    return isinstance(value, INPUT_TYPES)


@dataclass(frozen=True, eq=False)
class Call:
    """Its *inputs* are the tensors, symbolic sizes and opaque objects in the arguments."""

    op: OpOverload
    arguments: dict[str, Any]
    result: Any  # fake tensors with the layouts that the op declares
    is_from_its_lowering: bool = False  # which must then not be entered again

    @cached_property
    def _leaves(self) -> list[tuple[str, Any]]:
        return [
            (k, leaf)
            for k, v in self.arguments.items()
            for leaf in pytree.tree_leaves(v)
        ]

    @cached_property
    def inputs(self) -> list[Any]:
        return [leaf for _, leaf in self._leaves if _varies(leaf)]

    @cached_property
    def input_names(self) -> list[str]:
        return [name for name, leaf in self._leaves if _varies(leaf)]

    @cached_property
    def mutated(self) -> list[int]:
        """Return the positions in ``inputs`` that the op writes to."""
        written = written_arguments(self.op)
        return [i for i, name in enumerate(self.input_names) if name in written]

    @cached_property
    def outputs(self) -> list[torch.Tensor]:
        return tensors_in(self.result)

    @cached_property
    def device(self) -> torch.device:
        devices = [tensor.device for tensor in tensors_in([self.outputs, self.inputs])]
        return next(
            (device for device in devices if device.type != "cpu"), torch.device("cpu")
        )

    def select_inputs(self, arguments: Mapping[str, Any]) -> list[Any]:
        """Return the counterparts of ``inputs`` among other argument values."""
        others = pytree.tree_leaves([arguments[name] for name in self.arguments])
        return [
            x
            for (_, leaf), x in zip(self._leaves, others, strict=True)
            if _varies(leaf)
        ]

    def with_inputs(self, inputs: Sequence[Any]) -> dict[str, Any]:
        remaining = iter(inputs)
        return pytree.tree_map(
            lambda x: next(remaining) if _varies(x) else x, self.arguments
        )

    def with_outputs(self, outputs: Sequence[Any]) -> Any:
        remaining = iter(outputs)
        return pytree.tree_map_only(
            torch.Tensor, lambda _: next(remaining), self.result
        )

    def with_layouts_of(self, examples: Sequence[Any]) -> Call:
        """Return this call with the layouts of the examples.

        Each tensor is a new one, so that a trace does not depend on which are the same.
        """
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            if isinstance(x, torch.Tensor)
            else own
            for own, x in zip(self.inputs, examples, strict=True)
        ]
        return replace(self, arguments=self.with_inputs(inputs))

    def was_passed(self, name: str) -> bool:
        """Return whether the caller gave the argument.

        Tracing fills in defaults, so a value equal to the default counts as not passed.
        """
        argument = next((a for a in self.op._schema.arguments if a.name == name), None)
        if argument is None:
            return False
        value = self.arguments[name]
        return (
            not argument.has_default_value()
            or any(map(_varies, pytree.tree_leaves(value)))
            or value != argument.default_value
        )

    def spread(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Split the arguments into positional ones and keywords.

        They are positional up to the last tensor, and then by name where the caller
        passed one.
        """
        positional = [a.name for a in self.op._schema.arguments if not a.kwarg_only]
        if not is_builtin(self.op):  # whose lowerings use other names than the schemas
            while positional and positional[-1] not in self.input_names:
                positional.pop()
        named = {
            name: value
            for name, value in arguments.items()
            if name not in positional
            and (self.was_passed(name) or value != self.arguments[name])
        }
        return [arguments[name] for name in positional], named

    def as_graph(self, overrides: Mapping[str, Any] | None = None) -> GraphModule:
        """Return a graph from the inputs to the outputs that calls the op itself."""
        graph = Graph()
        placeholders = [graph.placeholder(f"arg{i}") for i in range(len(self.inputs))]
        for placeholder, value in zip(placeholders, self.inputs, strict=True):
            placeholder.meta["val"] = value
        args, kwargs = self.spread(
            {**self.with_inputs(placeholders), **(overrides or {})}
        )
        node = graph.call_function(self.op, tuple(args), kwargs)
        node.meta["val"] = self.result
        node.meta["eager_input_vals"] = torch.fx.node.map_arg(
            (node.args, node.kwargs), lambda source: source.meta["val"]
        )
        graph.output(tuple(_unpack(node)))
        return GraphModule({}, graph)

    def invoke(
        self, fn: Callable[..., Any], params: Mapping[str, Any], inputs: Sequence[Any]
    ) -> Any:
        """Call a candidate, whose parameters may differ in name and order."""
        while isinstance(fn, functools.partial) and not fn.args:
            params, fn = {**fn.keywords, **params}, fn.func
        values = self.with_inputs(inputs)
        knobs = {
            name: value for name, value in params.items() if not self.was_passed(name)
        }
        values.update((name, knobs.pop(name)) for name in values.keys() & knobs.keys())
        try:
            signature = inspect.signature(fn)
        except (TypeError, ValueError):
            signature = None
        if signature is None or any(
            p.kind is _Parameter.VAR_POSITIONAL for p in signature.parameters.values()
        ):
            args, kwargs = self.spread(values)
            return fn(*args, **kwargs, **knobs)
        optional = OrderedSet(
            n for n in values if not self.was_passed(n) and n not in params
        )
        named = _match(list(signature.parameters.values()), values, knobs, optional)
        leading = [
            p for p in signature.parameters.values() if p.kind is p.POSITIONAL_ONLY
        ]
        return fn(*[named.pop(p.name, p.default) for p in leading], **named)


def _match(
    parameters: list[_Parameter],
    values: dict[str, Any],
    knobs: dict[str, Any],
    optional: OrderedSet[str],
) -> dict[str, Any]:
    """Bind the values to a candidate's parameters.

    Names go first. The arguments left over fill the parameters left over, in order.
    """
    names = OrderedSet(parameter.name for parameter in parameters)
    matched = knobs | {name: value for name, value in values.items() if name in names}
    free = [
        p
        for p in parameters
        if p.name not in matched
        and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    for name, value in values.items():
        if name in names:
            continue
        # An op's default replaces a candidate's only where it cannot be a knob, as with eps.
        wanted = free and (
            name not in optional
            or free[0].default is _Parameter.empty
            or (
                type(value) is type(free[0].default)
                and isinstance(value, (float, type(None)))
            )
        )
        if wanted:
            matched[free.pop(0).name] = value
        elif name not in optional:
            matched[name] = (
                value  # goes to **kwargs, or makes Python name it in an error
            )
    return matched


def why_not_tunable(
    call: Call, inputs: Sequence[Node], nodes: Sequence[Node]
) -> str | None:
    """Return why ``nodes``, which read ``inputs`` and make up the call, cannot be tuned."""
    sources = [*map(value_of, inputs)]
    written = [call.inputs[position] for position in call.mutated]
    if not all(isinstance(value, INPUT_TYPES) for value in sources):
        return (
            "an argument is neither a tensor, a size, an opaque object nor a constant"
        )
    if not all(
        can_be_copied(value) for value in sources if isinstance(value, FakeScriptObject)
    ):
        return (
            "an opaque argument cannot be deep-copied, and a trial run might change it"
        )
    if any(node.meta.get("unbacked_bindings") for node in nodes):
        return "the size of its result depends on data"
    if len(call.outputs) != sum(
        leaf is not None for leaf in pytree.tree_leaves(call.result)
    ):
        return "it returns something other than tensors"
    if any(result.alias_info for result in call.op._schema.returns):
        return "it returns one of its arguments, or a view"
    if any(
        tensor.layout != torch.strided
        for tensor in tensors_in([call.inputs, call.outputs])
    ):
        return "it works on sparse tensors"
    if all(
        statically_known_true(tensor.numel() == 0)
        for tensor in [*call.outputs, *written]
    ):
        return NOTHING_TO_COMPUTE
    for position in call.mutated:
        others = tensors_in(call.inputs[:position] + call.inputs[position + 1 :])
        if any(may_overlap(call.inputs[position], other) for other in others):
            return "an argument that it writes to overlaps another"
    return None


def symbols_in(inputs: Sequence[Any]) -> OrderedSet[sympy.Symbol]:
    return free_symbols([x for x in inputs if not isinstance(x, FakeScriptObject)])


def _unpack(node: torch.fx.Node) -> list[torch.fx.Node]:
    value = node.meta["val"]
    if not isinstance(value, (list, tuple)):
        return [node] if isinstance(value, torch.Tensor) else []
    items = []
    for index, item in enumerate(value):
        if item is not None:
            items.append(torch.fx.Proxy(node)[index].node)  # type: ignore[index]
            items[-1].meta["val"] = item
    return [tensor for item in items for tensor in _unpack(item)]

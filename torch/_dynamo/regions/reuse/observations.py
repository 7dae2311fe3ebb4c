"""What one trace used, and how."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch.fx._analysis.values import value_of

from ... import variables
from .heap import (
    CONTAINERS,
    Heap,
    is_constant,
    is_tensor,
    is_variable,
    items_of,
    MISSING,
    source_of,
    State,
    tensor_metadata,
    values_in,
)


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from torch._guards import Source
    from torch.fx import Node

    from ...output_graph import SubgraphTracer
    from ...symbolic_convert import InstructionTranslatorBase
    from ..literals import Literal

_TORCH = os.path.dirname(torch.__file__) + os.sep


@dataclasses.dataclass(eq=False)
class Number:
    """A number or a string that was read from an attribute, and may differ in another call."""

    value: int | float | str
    source: Source
    pinned_at: str | None = None  # the line that made use of its very value


@dataclasses.dataclass(eq=False)
class Computed(Number):
    """A number that was computed from others. Its source is that of the first of them."""

    function: Any = None
    operands: Sequence[Any] = ()  # numbers and constants


class Test(NamedTuple):
    function: Callable[..., Any]
    operands: list[Any]  # numbers and constants
    line: str


@dataclasses.dataclass
class Use:
    """What the trace did with one object."""

    obj: Any
    state: State  # before the call
    line: str
    variable: Any = None
    # Each attribute that was read, with the line.
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    stored_names: set[str] = dataclasses.field(default_factory=set)
    # The keys of the items that were read, and of those that were stored: numbers and constants.
    keys: list[Any] = dataclasses.field(default_factory=list)
    stored_keys: list[Any] = dataclasses.field(default_factory=list)
    is_appended_to: bool = False
    is_measured: bool = False  # its length or its keys were read
    is_read_whole: bool = False
    is_irreplaceable: bool = False  # no other object can stand in for it
    # For a tensor, as they were before the call.
    node: Node | None = None
    metadata: Any = None
    # The body works wherever in its storage the tensor starts.
    ignores_offset: bool = False


class Observations:
    def __init__(self, tx: InstructionTranslatorBase) -> None:
        self.heap, self.frame = Heap(tx), tx
        self.uses: dict[int, Use] = {}
        # By id, the outside objects that were used through a variable that does not stand for them.
        self.hidden: dict[int, Any] = {}
        self.tests: list[Test] = []
        # Keyed by the owner's id and the name.
        self.numbers: dict[tuple[int, str], Number] = {}
        self.numbers_by_source: dict[str, Number] = {}
        # By the id of the variable, which is held so that the id stays its own.
        self.computed: dict[int, tuple[Computed, Any]] = {}
        # Where numbers went into the graph.
        self.literals: list[tuple[Literal, Number]] = []
        changed = map(self.heap.resolve, self.heap.changed())
        self.before = {id(obj): self.heap.state(obj) for obj in changed}
        self._versions: dict[int, int] = {}
        tracer: SubgraphTracer | None = tx.output.current_tracer
        while tracer is not None:
            values = filter(torch.is_tensor, map(value_of, tracer.graph.nodes))
            self._versions |= {
                id(x): x._version for x in values if not x.is_inference()
            }
            tracer = tracer.parent
        self.scopes: list[Any] = self.heap.changed_scopes()
        self.read_whole(self.scopes, with_attributes=True)

    def line(self) -> str:
        """Return the innermost line that is being traced outside of torch."""
        frame = self.frame
        while frame.parent and frame.f_code.co_filename.startswith(_TORCH):
            frame = frame.parent
        return f"{frame.f_code.co_filename}:{frame.lineno}"

    def use(self, variable: Any, node: Node | None = None) -> Use | None:
        """Note that an object's type and identity matter. A constant has no record."""
        obj = self.heap.resolve(variable)
        if is_constant(obj):
            return None
        if (use := self.uses.get(id(obj))) is None:
            state = self.before.get(id(obj))
            state = state or (self.heap.state(obj) if is_variable(obj) else State())
            use = self.uses[id(obj)] = Use(obj, state, self.line())
            if (outside := self.heap.outside(obj)) is not MISSING:
                self.hidden[id(outside)] = outside
        if use.variable is None and is_variable(variable) and variable.is_realized():
            use.variable = variable = variable.realize()
            if use.state.items is None:
                use.state.items = items_of(variable)
            if is_tensor(variable):
                use.node = node or variable.proxy.node
                use.metadata = tensor_metadata(value_of(use.node))
        return use

    def was_written(self, use: Use) -> bool:
        value = value_of(use.node)
        return not value.is_inference() and value._version != self._versions.get(
            id(value), 0
        )

    def number(self, variable: Any) -> Number | None:
        if id(variable) in self.computed:
            return self.computed[id(variable)][0]
        source = source_of(variable)
        return self.numbers_by_source.get(source.name) if source else None

    def pin(self, number: Number | None) -> None:
        if number is not None and number.pinned_at is None:
            number.pinned_at = self.line()
            if isinstance(number, Computed):
                self.tests.append(Test(lambda value: value, [number], number.pinned_at))

    def read_whole(
        self, values: Iterable[Any], with_attributes: bool = False
    ) -> list[Use]:
        """Note that these values matter with all that they contain. Return their records."""
        found: dict[int, Use] = {}
        pending = list(values)
        while pending:
            variable = pending.pop()
            self.pin(self.number(variable))
            if (use := self.use(variable)) is None or id(use) in found:
                continue
            found[id(use)] = use
            if type(use.obj) is variables.MappingProxyVariable:
                pending.append(use.obj.dv_dict)
            state = self.heap.state(use.obj)
            items = items_of(use.variable) or state.items
            if items is None and type(use.obj) in CONTAINERS:
                items = use.obj
            if (
                items is None
                and use.variable is not None
                and not is_tensor(use.variable)
            ):
                # A slice, a set, an iterator or the like
                inner = vars(use.variable).get("items")
                items = (
                    [getattr(x, "vt", x) for x in inner]
                    if type(inner) is dict
                    else inner
                )
            if isinstance(items, (list, tuple, dict)):
                use.is_read_whole = True
                pending += values_in(items)  # type: ignore[arg-type]
            if with_attributes:
                use.is_read_whole = True
                pending += state.attributes.values()
        return list(found.values())

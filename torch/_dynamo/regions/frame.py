"""What Dynamo knows about the regions of the frame that it is compiling."""

from __future__ import annotations

import dataclasses
import inspect
import types
from typing import Any, TYPE_CHECKING, TypeVar


if TYPE_CHECKING:
    from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions

    from ..output_graph import OutputGraph
    from ..symbolic_convert import InstructionTranslatorBase, SpeculationLog
    from ..variables.base import VariableTracker

_State = TypeVar("_State")


@dataclasses.dataclass
class Region:
    """One function with one set of options."""

    identity: int
    name: str
    options: NestedCompileRegionOptions | None
    function: object
    # Whether Dynamo found it as a repeated block. Inlining such a one needs no warning.
    is_discovered: bool = False
    is_inlined: bool = False


@dataclasses.dataclass
class FrameRegions:
    """Outlives a restart of the frame, and no more."""

    regions: list[Region] = dataclasses.field(default_factory=list)
    # Those that are being traced, from the outermost on.
    enclosing: list[Region] = dataclasses.field(default_factory=list)
    in_repeated_block: bool = False
    has_started_workers: bool = False
    closures: list[types.FunctionType] = dataclasses.field(default_factory=list)
    recorded_causes: set[tuple[int, str]] = dataclasses.field(default_factory=set)

    def region_for(self, variable: VariableTracker) -> Region:
        variable = variable.realize()
        marked = vars(variable).get("fn")
        options = getattr(marked, "__marked_compile_region_config__", None)
        function: Any = marked or vars(variable).get("value")
        if function is None:
            # The compiled code made it, so each attempt has another object.
            made: Any = variable
            is_function = hasattr(made, "get_code")
            function = made.get_code() if is_function else made.python_type()
            name = made.get_name() if is_function else made.python_type_name()
        else:
            name = name_of(function)
            # The function that the user gave, without the one that holds the options.
            function = (
                getattr(function, "__wrapped__", function) if options else function
            )
            function = (
                function if isinstance(function, types.FunctionType) else type(function)
            )
        for region in self.regions:
            if (region.name, region.options) == (name, options) and _is_same(
                region.function, function
            ):
                return region
        self.regions.append(Region(len(self.regions), name, options, function))
        return self.regions[-1]


def _is_same(a: Any, b: Any) -> bool:
    """Return whether two are one function, or copies of one, such as each instance may be given."""
    if isinstance(a, types.FunctionType) and isinstance(b, types.FunctionType):
        parts = [
            [*map(id, (f.__code__, f.__globals__, *(f.__closure__ or ())))]
            for f in (a, b)
        ]
        return parts[0] == parts[1]
    return a is b


def frame_regions(tx: InstructionTranslatorBase) -> FrameRegions:
    return state_of(tx.speculation_log, FrameRegions)


def state_of(owner: OutputGraph | SpeculationLog, kind: type[_State]) -> _State:
    """Return the owner's one instance of a class of ours. The log outlives a restart, and the graph does not."""
    states = owner.region_state  # type: ignore[union-attr]
    if kind not in states:
        states[kind] = kind()
    return states[kind]


def name_of(function: Any) -> str:
    function = inspect.unwrap(function)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return (
        f"{name}:{function.__code__.co_firstlineno}"
        if name.endswith("<lambda>")
        else name
    )

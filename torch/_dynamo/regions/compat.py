"""What the tracing of regions does differently from one PyTorch release to the next."""

from __future__ import annotations

import types
from typing import Any, TYPE_CHECKING

from ..source import ChainedSource, DictGetItemSource


if TYPE_CHECKING:
    from torch._guards import Source
    from torch.fx import GraphModule

    from ..output_graph import OutputGraph
    from ..variables.base import VariableTracker


def unbound(fn: VariableTracker) -> VariableTracker:
    """In newer releases a method holds its function. In older ones it is a kind of function."""
    return vars(fn).get("im_func", fn)


def function_source(fn: VariableTracker) -> Source | None:
    """Return the source of what ``unbound`` gave, as a plain function."""
    return getattr(fn, "source_fn", fn.source)


def owner_of_modules(source: Source) -> Source:
    """Return ``x`` for ``x._modules``, which newer releases read through ``__dict__``."""
    if isinstance(source, DictGetItemSource) and source.index == "_modules":
        return getattr(source.base, "base", source)
    is_modules = getattr(source, "member", None) == "_modules"
    return source.base if is_modules and isinstance(source, ChainedSource) else source


def store_options(output: OutputGraph, owner: Any, name: str) -> tuple[Any, ...]:
    """Return the arguments by which newer releases repeat a store after the graph has run."""
    kinds = vars(output.side_effects).get("attr_mutation_kinds")
    return (kinds[owner][name],) if kinds else ()


def is_among(kind: type, names: frozenset[str]) -> bool:
    """Classes of variables go by name, since releases differ in which they have."""
    return not names.isdisjoint(base.__name__ for base in kind.__mro__)


def share_closures(body: GraphModule, known: list[types.FunctionType]) -> None:
    """Have the body call the first of equal closures that Dynamo made, and add its new ones.

    Older releases put a DTensor's placements into a new closure at each use.
    """

    def contents(function: types.FunctionType) -> list[object]:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return [function.__code__, *(getattr(x, "value", x) for x in cells)]

    for node in body.graph.nodes:
        made = node.target
        if isinstance(made, types.FunctionType) and made.__code__.co_name.endswith(
            "_prim_types"
        ):
            node.target = next(
                (f for f in known if contents(f) == contents(made)), made
            )
            known += [made] if node.target is made else []

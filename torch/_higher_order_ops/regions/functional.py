"""What a region mutates, and how a body with mutations is made functional."""

from __future__ import annotations

import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch.fx import GraphModule, Interpreter
from torch.fx._analysis.values import outputs_of, value_of

from ..utils import FunctionalizeCtxWrapper
from .info import region_info, update_info


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch._ops import HigherOrderOperator


_schemas: weakref.WeakKeyDictionary[GraphModule, Any] = weakref.WeakKeyDictionary()


def with_node_meta(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Run a graph through an interpreter, which gives the traced nodes its source lines."""
    if not isinstance(fn, GraphModule) or getattr(fn, "_boxed_call", False):
        return fn

    def run(*args: Any) -> Any:
        with torch.fx.traceback.preserve_node_meta():
            return Interpreter(fn).run(*args)

    return run


def note_trace(traced: GraphModule, traced_from: object) -> None:
    """Record whether a body was traced under functionalization, for ``can_stand_for``."""
    update_info(traced, is_functional=isinstance(traced_from, FunctionalizeCtxWrapper))


def can_stand_for(traced: GraphModule, body: object) -> bool:
    """Return whether a cached trace will do. One for an enclosing backward has in-place ops."""
    return region_info(traced).is_functional or not isinstance(
        body, FunctionalizeCtxWrapper
    )


def known_schema(
    hop: HigherOrderOperator,
    body: object,
    identifier: str | None,
    operands: Sequence[Any],
) -> torch.FunctionSchema | None:
    """Return the call's schema without tracing the body again, if Dynamo found what it mutates."""
    from ..schema import HopSchemaGenerator

    if (
        not isinstance(body, GraphModule)
        or (mutated := region_info(body).mutated_inputs) is None
    ):
        return None
    kinds = identifier, tuple(map(type, operands))
    if kinds not in _schemas.setdefault(body, {}):
        generator = HopSchemaGenerator(hop)
        # The schema keeps its arguments' examples, and must not keep the body alive.
        generator.add_arg("subgraph", GraphModule({}, torch.fx.Graph()))
        generator.add_arg("identifier", identifier)
        for position, operand in enumerate(operands):
            generator.add_arg(f"arg{position}", operand, is_mutated=position in mutated)
        for output in outputs_of(body):
            generator.add_output(value_of(output))
        _schemas[body][kinds] = generator.gen_schema()
    return _schemas[body][kinds]

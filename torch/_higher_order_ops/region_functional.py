"""What a region mutates, and how a body with mutations is made functional."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Interpreter

from .region_graphs import value_of
from .region_options import MUTATED

_schemas: weakref.WeakKeyDictionary[GraphModule, Any] = weakref.WeakKeyDictionary()


def with_node_meta(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Running a graph through an interpreter gives the traced nodes its source lines."""
    if not isinstance(fn, GraphModule) or getattr(fn, "_boxed_call", False):
        return fn

    def run(*args: Any) -> Any:
        with torch.fx.traceback.preserve_node_meta():
            return Interpreter(fn).run(*args)

    return run


def is_written(value: object) -> bool:
    """Of an argument of a function that is being functionalized."""
    if not isinstance(value, torch.Tensor):
        return False
    torch._sync(value)
    return torch._functionalize_has_data_mutation(value.elem)  # type: ignore[attr-defined]


def run_with_writes_last(fn: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """Runs ``fn`` as a pure function, and then copies into the arguments that it wrote."""

    def pure(*inputs: Any) -> Any:
        outputs = tuple(fn(*inputs))
        return outputs, {i: value for i, value in enumerate(inputs) if is_written(value)}

    # Unlike torch.func.functionalize, this handles custom ops and Triton kernels that mutate.
    outputs, updates = dispatch_functionalize(pure, FunctionalTensorMode())(*args)
    for position, value in updates.items():
        args[position].copy_(value)
    return outputs


def known_schema(hop: Any, body: object, identifier: str | None, operands: Sequence[Any]) -> Any:
    """The call's schema without tracing the body again, if Dynamo found what it mutates."""
    from .schema import HopSchemaGenerator

    if not isinstance(body, GraphModule) or MUTATED not in body.meta:
        return None
    kinds = identifier, tuple(map(type, operands))
    if kinds not in _schemas.setdefault(body, {}):
        generator = HopSchemaGenerator(hop)
        # The schema keeps its arguments' examples, and must not keep the body alive.
        generator.add_arg("subgraph", GraphModule({}, torch.fx.Graph()))
        generator.add_arg("identifier", identifier)
        for position, operand in enumerate(operands):
            generator.add_arg(f"arg{position}", operand, is_mutated=position in body.meta[MUTATED])
        for output in body.graph.output_node().args[0]:
            generator.add_output(value_of(output))
        _schemas[body][kinds] = generator.gen_schema()
    return _schemas[body][kinds]

"""Checks what each stage promises to the next. See Note [Life of a region]."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

import torch
from torch.fx import GraphModule, Node
from torch.fx._analysis.values import (
    index_of,
    inputs_of,
    outputs_of,
    storages,
    value_of,
)

from .aliases import allocation_of
from .graphs import calls_by_body, identifier_of, operands_of
from .info import region_info


# Yields what is wrong with a body and its calls.
Check = Callable[[GraphModule, list[Node]], Iterator[str]]


class InvalidRegionError(AssertionError):
    """A pass has left a graph that later stages would compile wrongly."""


def verify_boundaries(gm: GraphModule) -> None:
    _verify(
        gm,
        "normalizing boundaries",
        _calls_fit,
        _results_own_memory,
        _mutations_are_known,
    )


def verify_partitioned(joint: GraphModule) -> None:
    _verify(joint, "partitioning", _calls_fit, _saved_values_own_memory)


def verify_prepared(gm: GraphModule) -> None:
    _verify(gm, "preparing for lowering", _calls_fit)


def _verify(gm: GraphModule, stage: str, *checks: Check) -> None:
    if not torch._dynamo.config.verify_compile_regions:
        return
    for body, calls in calls_by_body(gm).items():
        body.graph.lint()
        for check in checks:
            for fault in check(body, calls):
                raise InvalidRegionError(
                    f"After {stage}, the region {region_info(body).name} {fault}. "
                    "This is a bug in the compiler. Please report it."
                )


def _is_generator(value: object) -> bool:
    return isinstance(value, torch.Generator)


def _calls_fit(body: GraphModule, calls: list[Node]) -> Iterator[str]:
    # The caller's partitioner adds the operands for the generators of recomputed random ops.
    inputs = [x for x in map(value_of, inputs_of(body)) if not _is_generator(x)]
    for call in calls:
        operands = [x for x in map(value_of, operands_of(call)) if not _is_generator(x)]
        if len(operands) != len(inputs):
            yield f"takes {len(inputs)} inputs, and {call.name} passes {len(operands)}"
        for position, (given, taken) in enumerate(zip(operands, inputs, strict=False)):
            are_tensors = torch.is_tensor(given) and torch.is_tensor(taken)
            if are_tensors and (given.dtype, given.ndim) != (taken.dtype, taken.ndim):
                yield f"gets another dtype or rank from {call.name} at position {position}"
        for user in call.users:
            if user.target is operator.getitem and index_of(user) >= len(
                outputs_of(body)
            ):
                yield f"lacks the result that {user.name} takes"


def _shared_results(body: GraphModule) -> Iterator[str]:
    taken = set(inputs_of(body))
    for output in outputs_of(body):
        if storages(value_of(output)):
            if allocation_of(output) in taken:
                yield f"returns {output}, which shares memory with an input or another result"
            taken.add(allocation_of(output))


def _results_own_memory(body: GraphModule, calls: list[Node]) -> Iterator[str]:
    if region_info(body).state is not None:
        yield from _shared_results(body)


def _mutations_are_known(body: GraphModule, calls: list[Node]) -> Iterator[str]:
    info = region_info(body)
    if info.state is None:
        return
    if info.mutated_inputs is None or info.traced_values is not None:
        yield "was left out"
    needs_gradient = any(
        getattr(value_of(n), "requires_grad", False) for n in inputs_of(body)
    )
    if info.mutated_inputs and info.state.grad_enabled and needs_gradient:
        yield "writes to an input under autograd"


def _saved_values_own_memory(body: GraphModule, calls: list[Node]) -> Iterator[str]:
    if identifier_of(calls[0]).startswith("partitioned_fw"):
        yield from _shared_results(body)

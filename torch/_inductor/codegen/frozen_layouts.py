"""Keeps a subgraph choice's benchmark on the strides that the choice was compiled for."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .. import ir
from ..virtualized import V


if TYPE_CHECKING:
    from collections.abc import Sequence

    from .subgraph import SubgraphChoiceCaller


def freeze_input(choice_name: str, index: int, node: ir.IRNode) -> None:
    """Fix the input's strides, which Inductor may otherwise pad after the benchmark."""
    node.realize()
    if ir.is_storage_and_layout(node):
        ir.as_storage_and_layout(node, freeze=True)
    layout = [*node.get_size(), *(node.maybe_get_stride() or ())]
    if unresolved := free_unbacked_symbols(layout):
        raise AssertionError(
            f"{choice_name}: input {index} has the data-dependent sizes "
            f"{sorted(map(str, unresolved))}, which a subgraph choice cannot resolve. "
            "Offer this choice only for inputs without them."
        )


def check_arguments(choice: SubgraphChoiceCaller, arguments: Sequence[object]) -> None:
    examples = getattr(choice, "benchmark_inputs", choice.example_inputs)
    if len(arguments) != len(examples):
        raise AssertionError(
            f"{choice.name} takes {len(examples)} arguments, but is benchmarked on {len(arguments)}"
        )
    for index, (argument, example) in enumerate(zip(arguments, examples, strict=True)):
        if isinstance(argument, torch.Tensor) and _layout(argument) != _layout(example):
            raise AssertionError(
                f"{choice.name}: argument {index} ({choice.input_nodes[index].maybe_get_name()}) "
                f"has shape {tuple(argument.shape)} and strides {argument.stride()}, "
                f"but the choice was compiled for shape {_hints(example.shape)} and strides "
                f"{_hints(example.stride())}. Make the benchmark's inputs from the frozen layouts."
            )


def _hints(values: Sequence[int | torch.SymInt]) -> tuple[int, ...]:
    return tuple(
        value
        if isinstance(value, int)
        else V.graph.sizevars.optimization_hint(value.node.expr)
        for value in values
    )


def _layout(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Return the sizes and strides, ignoring the stride where the size is 1."""
    pairs = zip(_hints(tensor.shape), _hints(tensor.stride()), strict=True)
    return [(size, stride if size > 1 else 0) for size, stride in pairs]

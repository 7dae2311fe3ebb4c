"""Runs a part of a graph on made-up values, to learn what it computes however it is written."""

from __future__ import annotations

import contextlib
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx._analysis.made_up_inputs import private_random_state
from torch.fx._analysis.values import holds_tensors, value_of
from torch.fx.node import map_arg

from ..op_tuning.sizes import Point


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch.fx import Node


aten = torch.ops.aten
_CPU = torch.device("cpu")


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Make tensors real and on the CPU, with the same random values each time."""
    with (
        unset_fake_temporarily(),
        no_python_dispatcher(),
        _CPU,
        private_random_state(_CPU, 0),
    ):
        yield


def sample_for(node: Node) -> torch.Tensor:
    """Return random numbers in the node's shape. A dynamic size has the value that it was traced with."""
    value = value_of(node)
    return torch.randn([*map(Point(), value.shape)], dtype=_precise(value.dtype))


def evaluate(node: Node, known: dict[Node, Any]) -> Any:
    """Return the node's value in double precision, and add all that is computed to ``known``."""
    if node not in known and not holds_tensors(node):
        return Point()(value_of(node))
    if node not in known:
        given = map_arg((node.args, node.kwargs), lambda x: evaluate(x, known))
        args, kwargs = pytree.tree_map(_precise, given)
        if node.target is aten.histc.default:  # only CUDA counts integers
            args = args[0].double(), *args[1:]
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        # A later view may need dense strides.
        known[node] = pytree.tree_map_only(
            torch.Tensor, torch.Tensor.contiguous, result
        )
    return known[node]


def agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    """Return whether the elements are equal in order, up to constants that were rounded to float32."""
    return got.numel() == want.numel() and torch.allclose(
        got.flatten(), want.flatten(), rtol=1e-6, atol=1e-9
    )


def _precise(argument: Any) -> Any:
    if isinstance(argument, torch.dtype) and argument.is_floating_point:
        return torch.float64
    if isinstance(argument, torch.dtype) and argument.is_complex:
        return torch.complex128
    return _CPU if isinstance(argument, torch.device) else argument

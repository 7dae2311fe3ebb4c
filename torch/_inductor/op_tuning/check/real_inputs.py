"""Finds the real values of those inputs of a call that come straight from the graph's inputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._analysis.effects import writes
from torch.fx._analysis.values import storages, value_of
from torch.utils._python_dispatch import _disable_current_modes

from ...virtualized import V


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.fx import Node

    from .inputs import Resolve


def real_inputs(
    call: Node, arguments: Sequence[Node], resolve: Resolve
) -> dict[int, torch.Tensor]:
    """Return views of the caller's tensors, by position. They must not be written to."""
    converter = V.fake_mode.fake_tensor_converter
    reals: dict[object, torch.Tensor] = {}
    for real in list(converter.meta_converter.describer.lookup_tensor):
        is_plain = type(real) in (torch.Tensor, torch.nn.Parameter) and not real.is_meta
        if is_plain and isinstance(fake := converter._get_memo(real), FakeTensor):
            # The shapes differ only if a hint was overridden.
            if tuple(map(resolve, fake.shape)) == real.shape:
                reals |= dict.fromkeys(storages(fake), real)
    for node in call.graph.nodes:
        if node is call:
            break
        for memory in writes(node):
            reals.pop(memory, None)
    found = {}
    for position, fake in enumerate(map(value_of, arguments)):
        real = next(
            (reals[memory] for memory in storages(fake) if memory in reals), None
        )
        if (
            real is not None
            and real.dtype == fake.dtype
            and not (real.is_conj() or real.is_neg())
        ):
            shape, strides = (
                list(map(resolve, x)) for x in (fake.shape, fake.stride())
            )
            with _disable_current_modes():
                found[position] = real.detach().as_strided(
                    shape, strides, resolve(fake.storage_offset())
                )
    return found

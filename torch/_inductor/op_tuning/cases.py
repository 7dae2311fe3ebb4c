"""The sets of inputs on which a call's candidates are checked."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from .inputs import Floats, copy_with_layout

_MOST_SCALED_INPUTS = 3


class Case(NamedTuple):
    label: str  # such as "on large values"
    make_inputs: Callable[[], list[Any]]


def by_floats(make_inputs: Callable[..., list[Any]], *kinds: Floats) -> list[Case]:
    return [Case(kind.value, partial(make_inputs, floats=kind)) for kind in kinds]


def by_scale(make_inputs: Callable[..., list[Any]], names: Mapping[int, str]) -> list[Case]:
    """Scale one input at a time, or a small weight would hide what a small activation shows."""
    return [
        Case(f"{kind.value} of {name}", partial(make_inputs, floats=kind, only=position))
        for position, name in list(names.items())[:_MOST_SCALED_INPUTS]
        for kind in (Floats.SMALL, Floats.LARGE)
    ]


def with_padding(base: Case, positions: Collection[int]) -> Case:
    def make_inputs() -> list[Any]:
        inputs = base.make_inputs()
        for position in positions:
            indices = inputs[position] = inputs[position].clone()
            is_padding = torch.arange(indices.numel(), device=indices.device).flip(0) % 4 == 0
            indices.masked_fill_(is_padding.view(indices.shape), -1)
        return inputs

    return Case("with some indices at -1", make_inputs)


def with_real_values(base: Case, reals: Mapping[int, torch.Tensor]) -> Case:
    def make_inputs() -> list[Any]:
        inputs = base.make_inputs()
        for position, real in reals.items():
            made = inputs[position]
            if made.stride() == real.stride():
                # A trial copies what the op says it writes to. Small tensors are not worth a risk.
                inputs[position] = real if real.nbytes > 1 << 20 else copy_with_layout(real)
            elif 0 not in made.stride():
                made.copy_(real)
        return inputs

    return Case("on the values of the first call", make_inputs)

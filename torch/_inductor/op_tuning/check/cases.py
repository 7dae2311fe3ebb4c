"""The sets of inputs on which a call's candidates are checked."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._library.utils import is_builtin
from torch.fx._analysis.arguments import bind
from torch.fx._analysis.values import tensors_in
from torch.utils._ordered_set import OrderedSet

from ...utils import clone_preserve_strides
from ..sizes import other_points, Point
from .inputs import Floats
from .integer_ranges import is_integer
from .real_inputs import real_inputs
from .watching import watch


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node

    from ..call import Call


aten = torch.ops.aten
_MOST_SCALED_INPUTS = 3
_ORDERING = frozenset([aten.topk, aten.sort, aten.argmax, aten.argmin, aten.kthvalue])

MakeInputs = Callable[..., list[Any]]


class Case(NamedTuple):
    label: str  # such as "on large values"
    make_inputs: Callable[[], list[Any]]


def main_cases(make: MakeInputs) -> list[Case]:
    kinds = Floats.NORMAL, Floats.POSITIVE, Floats.FAR_FROM_ZERO
    return [Case(kind.value, partial(make, floats=kind)) for kind in kinds]


@dataclass(frozen=True)
class FurtherCases:
    """Makes the cases that look for what the main one cannot show."""

    call: Call
    node: Node | None
    generated: Collection[str]  # the arguments whose values the user supplies
    graphs: Sequence[GraphModule]  # of the candidates
    body: GraphModule | None
    run_body: Callable[[Sequence[Any]], Any] | None
    maker_at: Callable[[Point], MakeInputs]

    def at(self, point: Point, keeps_scale: bool) -> Iterator[Case]:
        make = self.maker_at(point)
        if not keeps_scale:
            yield from self._scaled(make)
            yield from self._real(make, point)
        yield from self._padded(make)
        yield from self._resized(point)

    @property
    def _made_up(self) -> dict[int, torch.Tensor]:
        inputs = enumerate(zip(self.call.input_names, self.call.inputs, strict=True))
        return {
            i: x
            for i, (name, x) in inputs
            if torch.is_tensor(x) and name not in self.generated
        }

    def _scaled(self, make: MakeInputs) -> Iterator[Case]:
        """Yield cases that each scale one input.

        If all were scaled at once, a small weight would hide what a small activation
        shows.
        """
        nodes = (
            node for gm in (*self.graphs, self.body) if gm for node in gm.graph.nodes
        )
        orders = any(
            getattr(node.target, "overloadpacket", None) in _ORDERING for node in nodes
        )
        if orders or any(
            is_integer(x) and x.dtype.itemsize > 1 for x in self.call.outputs
        ):
            return  # extreme values saturate, and right candidates may break the ties otherwise
        floats = [
            position for position, x in self._made_up.items() if x.is_floating_point()
        ]
        for position in floats[:_MOST_SCALED_INPUTS]:
            for kind in (Floats.SMALL, Floats.LARGE):
                label = f"{kind.value} of {self.call.input_names[position]}"
                yield Case(label, partial(make, floats=kind, only=position))

    def _real(self, make: MakeInputs, point: Point) -> Iterator[Case]:
        if self.node is not None and not point.overrides:
            arguments = self.call.select_inputs(
                bind(self.call.op, self.node.args, self.node.kwargs)
            )
            found = real_inputs(self.node, arguments, point)
            if reals := {i: real for i, real in found.items() if i in self._made_up}:
                yield Case(
                    "on the values of the first call",
                    lambda: _with_reals(make(), reals),
                )

    def _padded(self, make: MakeInputs) -> Iterator[Case]:
        integers = OrderedSet(
            position for position, x in self._made_up.items() if is_integer(x)
        )
        if integers and self.run_body:
            if padded := integers & watch(self.call, [self.run_body]).padded:
                yield Case(
                    "with some indices at -1", lambda: _with_padding(make(), padded)
                )

    def _resized(self, point: Point) -> Iterator[Case]:
        # A kernel that no trace shows may need sizes to be related, and crash the device if not.
        if (
            self.call.device.type == "cpu"
            or self.body is not None
            or is_builtin(self.call.op)
        ):
            for other in other_points(self.call, point):
                sizes = (
                    str([*map(other, x.shape)]) for x in tensors_in(self.call.inputs)
                )
                yield Case(f"at the sizes {', '.join(sizes)}", self.maker_at(other))


def _with_padding(inputs: list[Any], positions: Collection[int]) -> list[Any]:
    for position in positions:
        indices = inputs[position] = inputs[position].clone()
        is_padding = (
            torch.arange(indices.numel(), device=indices.device).flip(0) % 4 == 0
        )
        indices.masked_fill_(is_padding.view(indices.shape), -1)
    return inputs


def _with_reals(inputs: list[Any], reals: Mapping[int, torch.Tensor]) -> list[Any]:
    for position, real in reals.items():
        made = inputs[position]
        if made.stride() == real.stride():
            # A trial copies what the op says it writes to. Small tensors are not worth a risk.
            inputs[position] = (
                real if real.nbytes > 1 << 20 else clone_preserve_strides(real)
            )
        elif 0 not in made.stride():
            made.copy_(real)
    return inputs

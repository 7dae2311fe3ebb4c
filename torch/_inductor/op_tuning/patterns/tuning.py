"""Presents a site to the tuner as the call of an op, which the matched code implements."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.regions.graphs import storages
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._ordered_set import OrderedSet

from ...virtualized import V
from .. import candidates
from ..call import Call, tensors_in
from ..candidates import Candidate, THE_OP
from ..tracing import Implementation
from ..tuner import Tuner
from .skeleton import holds_tensors, same_shape, same_size


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from torch._ops import OpOverload

    from ..errors import Rejected
    from ..options import Registration
    from ..sizes import Point
    from .sites import Site


_library = torch.library.Library("pattern", "FRAGMENT")
_SCHEMA_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}


@functools.cache
def define_op(name: str, signature: str) -> OpOverload:
    """Return an op that has a schema and no kernel. It never runs."""
    # With the prefix, it is never a keyword.
    stem = "match_" + re.sub(r"\W", "", name, flags=re.ASCII)
    overload = "s" + hashlib.sha256((name + signature).encode()).hexdigest()[:8]
    _library.define(f"{stem}.{overload}{signature}")
    packet = getattr(torch.ops.pattern, stem)
    torch._ops._refresh_packet(packet)
    return getattr(packet, overload)


class SiteCall:
    """A site as a call. Its inputs are the site's distinct tensors, and then the sizes it reads."""

    def __init__(self, site: Site, name: str) -> None:
        self.site = site
        read = OrderedSet(
            source for node in site.nodes for source in node.all_input_nodes
        )
        sizes = [
            node for node in read if isinstance(node.meta.get("val"), torch.SymInt)
        ]
        # A tensor that is passed twice is one input, under its first name or the written one.
        self.name_of: dict[Node, str] = {}
        for key in sorted(site.arguments, key=lambda key: key not in site.writes):
            if isinstance(site.arguments[key], Node):
                self.name_of.setdefault(site.arguments[key], key)
        arguments = {
            key: None
            if isinstance(value, Node) and self.name_of[value] != key
            else value
            for key, value in site.arguments.items()
        }
        arguments |= {f"matched_size{index}": size for index, size in enumerate(sizes)}
        self.inputs = [value for value in arguments.values() if isinstance(value, Node)]
        results = [node.meta["val"] for node in site.outputs]
        self.as_found = Call(
            define_op(name, self._signature(len(sizes))),
            {
                k: v.meta["val"] if isinstance(v, Node) else v
                for k, v in arguments.items()
            },
            results[0] if len(results) == 1 else tuple(results) or None,
        )
        with V.fake_mode:
            self.call = self.as_found.with_layouts_of(self.as_found.inputs)

    def _signature(self, size_count: int) -> str:
        parameters = []
        for index, (key, value) in enumerate(self.site.arguments.items()):
            if key in self.site.writes:
                parameters.append(f"Tensor(a{index}!) {key}")
            else:
                parameters.append(f"{_SCHEMA_TYPES.get(type(value), 'Tensor?')} {key}")
        if size_count:
            parameters += [
                "*",
                *(f"SymInt matched_size{index}" for index in range(size_count)),
            ]
        return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(self.site.outputs))})"

    @cached_property
    def matched_code(self) -> Implementation:
        graph = Graph()
        env: dict[Node, Any] = {
            n: graph.placeholder(f"arg{i}") for i, n in enumerate(self.inputs)
        }
        for placeholder, value in zip(env.values(), self.call.inputs, strict=True):
            placeholder.meta["val"] = value
        for node in self.site.nodes:
            env[node] = copy_node(
                node, graph, lambda n: env[n] if n in env else n.meta["val"]
            )
        for key, value in self.site.writes.items():
            target = env[self.site.arguments[key]]
            copy = graph.call_function(
                torch.ops.aten.copy_.default, (target, env[value])
            )
            copy.meta["val"] = target.meta["val"]
        graph.output(tuple(env[node] for node in self.site.outputs))
        return Implementation(THE_OP, self.call, GraphModule({}, graph))

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Return all of the pattern's arguments, given values for the call's inputs."""
        values = self.call.with_inputs(inputs)
        return {
            key: values[self.name_of[value]] if isinstance(value, Node) else value
            for key, value in self.site.arguments.items()
        }

    def candidates(self, registration: Registration) -> list[Candidate]:
        whole = dataclasses.replace(self.call, arguments=self.named(self.call.inputs))

        def adapt(
            run: Callable[[Sequence[Any]], Any], inputs: Sequence[Any]
        ) -> list[Any]:
            outputs = tensors_in(run(whole.select_inputs(self.named(inputs))))
            if len(outputs) != len(whole.outputs):
                return outputs  # which tracing reports
            return [
                as_matched(x, y, inputs)
                for x, y in zip(outputs, whole.outputs, strict=True)
            ]

        configs = candidates.configs_for(registration, whole)
        return [
            dataclasses.replace(
                entrant, run=functools.partial(adapt, cast("Any", entrant.run))
            )
            for entrant in candidates.from_configs(
                registration.name, whole, configs, False
            )
        ]


def copy_node(node: Node, graph: Graph, lookup: Callable[[Node], Any]) -> Node:
    """Copy a call, with a new fake value that aliases what the copy's own arguments do."""
    copy = graph.node_copy(node, lookup)
    if holds_tensors(node):
        args, kwargs = map_arg(
            (copy.args, copy.kwargs), lambda source: source.meta["val"]
        )
        with V.fake_mode, torch.no_grad(), enable_python_dispatcher():
            copy.meta["val"] = copy.target(*args, **kwargs)  # type: ignore[operator]
    return copy


def as_matched(
    output: torch.Tensor, matched: torch.Tensor, inputs: Sequence[Any]
) -> torch.Tensor:
    """Give a result the shape and strides that it has in the graph, which may have reshaped it."""
    if not same_shape(output.shape, matched.shape) and same_size(
        output.numel(), matched.numel()
    ):
        output = output.reshape(matched.shape)
    if not same_shape(output.shape, matched.shape):
        return output
    strides = zip(matched.shape, output.stride(), matched.stride(), strict=True)
    if not all(same_size(size, 1) or same_size(a, b) for size, a, b in strides):
        return output.new_empty_strided(matched.shape, matched.stride()).copy_(output)
    return output.clone() if storages(output) & storages(inputs) else output


@dataclass(frozen=True)
class SiteTuner(Tuner):
    matched_code: Implementation
    # Makes random inputs like real ones, in place.
    arrange: Callable[[list[Any]], None] | None
    is_builtin: bool

    def _the_op(self) -> Implementation | Rejected:
        return self.matched_code

    @property
    def _body(self) -> GraphModule:  # type: ignore[override]
        return self.matched_code.gm

    @property
    def _own_digest(self) -> str:  # type: ignore[override]
        return self.matched_code.digest

    @property
    def _is_from_a_user(self) -> bool:
        """Return whether a user registered the pattern, which gets the full check.

        The built-in kernels have tests of their own, and each case adds to a cold
        start.
        """
        return not self.is_builtin

    def _stand_in(self, point: Point) -> Tuner:
        return self  # the matched code holds its sizes

    def _integer_ranges(self, point: Point, warns: bool = True) -> dict[int, range]:
        return {} if self.arrange else super()._integer_ranges(point, warns)

    def _make_inputs(self, *args: Any, **kwargs: Any) -> list[Any]:
        inputs = super()._make_inputs(*args, **kwargs)
        if self.arrange:
            self.arrange(inputs)
        return inputs


def gain(outcomes: Sequence[Any], winner: str) -> float:
    """Return the microseconds that the winner saves, or infinity if the matched code is out."""
    times: Mapping[str, float | None] = {row.name: row.microseconds for row in outcomes}
    return (times.get(THE_OP) or math.inf) - (times.get(winner) or 0.0)

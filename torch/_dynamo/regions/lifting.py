"""Gives one body to calls that differ only in some floats, such as a drop-path rate.

Each such float becomes an input of the body, a tensor that the caller makes. That hides it from
patterns and constant folding, so it is done only where it saves two bodies or more.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any, TYPE_CHECKING

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.regions import rates
from torch._higher_order_ops.regions.graphs import calls_by_body, identifier_of
from torch._higher_order_ops.regions.info import region_info
from torch._higher_order_ops.regions.surgery import retarget
from torch.fx._analysis.values import inputs_of, owner_of, value_of
from torch.fx.node import map_arg

from .backend_settings import backend_setting, is_inductor
from .literals import ARITHMETIC, Literal, literals_of, Role


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.fx import GraphModule, Node

    from ..output_graph import OutputGraph

_FEWEST_BODIES = 3


def lift_differing_floats(gm: GraphModule, output: OutputGraph) -> None:
    calls = calls_by_body(gm)
    literals = {body: literals_of(body) for body in calls}
    families: list[list[GraphModule]] = []
    for body in calls:
        if literals[body] and region_info(body).identity is not None:
            fitting = (
                f
                for f in families
                if _same_but_for_floats(f[0], body, literals, output)
            )
            family = next(fitting, [])
            families += [] if family else [family]
            family.append(body)
    for family in families:
        rows = {
            body: [literal.value.hex() for literal in literals[body]] for body in family
        }
        if len(set(map(tuple, rows.values()))) >= _FEWEST_BODIES:
            _Lifter(output).lift(rows, literals[family[0]], calls)


def _same_but_for_floats(
    a: GraphModule,
    b: GraphModule,
    literals: dict[GraphModule, list[Literal]],
    output: OutputGraph,
) -> bool:
    from ..variables.higher_order_ops import are_same_graph_modules

    if region_info(a).identity != region_info(b).identity or len(literals[a]) != len(
        literals[b]
    ):
        return False
    with contextlib.ExitStack() as stack:
        for ours, theirs in zip(literals[a], literals[b], strict=True):
            stack.callback(theirs.assign, theirs.value)
            theirs.assign(ours.value)
        return are_same_graph_modules(region_info(a).name, a, b, output.fake_mode)


class _Lifter:
    def __init__(self, output: OutputGraph) -> None:
        self._fake_mode = output.fake_mode
        # Eager treats a float64 on the host just as it does a float. Fused kernels, and CUDA
        # graphs, want a tensor on the device, in the precision that they compute in.
        self._fuses = is_inductor(output)
        self._draws_as_eager = not self._fuses or backend_setting(
            output, "fallback_random"
        )

    def lift(
        self,
        rows: dict[GraphModule, list[str]],
        literals: Sequence[Literal],
        calls: dict[GraphModule, list[Node]],
    ) -> None:
        """Make the first body serve all. ``rows`` has each body's floats, in hexadecimal."""
        body = next(iter(rows))
        identifier = identifier_of(calls[body][0])
        inputs: dict[object, Node] = {}
        for literal, column in zip(
            literals, zip(*rows.values(), strict=True), strict=True
        ):
            if len(set(column)) == 1:
                continue
            device = (
                value_of(literal.tensor).device if self._fuses else torch.device("cpu")
            )
            if (column, device) not in inputs:
                for member, text in zip(rows, column, strict=True):
                    for call in calls[member]:
                        number = self._pass(call, float.fromhex(text), device)
                with body.graph.inserting_after(
                    inputs_of(body)[-1] if inputs_of(body) else None
                ):
                    inputs[column, device] = body.graph.placeholder(
                        f"number_{len(inputs)}"
                    )
                inputs[column, device].meta["example_value"] = value_of(number)
            self._replace(literal, inputs[column, device])
        body.recompile()
        everywhere = [call for member in rows for call in calls[member]]
        for call in everywhere[len(calls[body]) :]:
            retarget(call, body, identifier)
        for owner in set(map(owner_of, everywhere)):
            owner.recompile()

    def _pass(self, call: Node, value: float, device: torch.device) -> Node:
        number = self._add(
            call, torch.full, (), value, dtype=torch.float64, device=device
        )
        call.args = *call.args, number
        return number

    def _replace(self, literal: Literal, number: Node) -> None:
        node, x = literal.node, literal.tensor
        add = functools.partial(self._add, node)
        if literal.role is Role.DROPOUT_RATE:
            keep_rate = add(operator.sub, 1.0, number)
            if self._draws_as_eager:
                kept = add(rates.kept_by_dropout, add("detach", x), number)
            else:
                kept = add(
                    operator.lt, add(torch.rand_like, x, dtype=torch.float32), keep_rate
                )
            scale = add("reciprocal", keep_rate)
            result = self._compute(
                node, operator.mul, add(operator.mul, x, kept), scale
            )
        elif literal.role is Role.BERNOULLI_RATE:
            if self._draws_as_eager:
                drawn = add(rates.bernoulli, add("detach", x), number)
            else:
                drawn = add(
                    operator.lt, add(torch.rand_like, x, dtype=torch.float32), number
                )
            result = add("copy_", x, drawn, value=value_of(node))
        else:
            function, in_place = ARITHMETIC[node.target]
            result = self._compute(
                node, function, x, number, reflected=literal.key == 0
            )
            if in_place:
                result = add("copy_", x, result, value=value_of(node))
        result.meta["example_value"] = value_of(node)
        node.replace_all_uses_with(result)
        node.graph.erase_node(node)

    def _compute(
        self,
        before: Node,
        function: Any,
        x: Node,
        number: Node,
        reflected: bool = False,
    ) -> Node:
        add, dtype = functools.partial(self._add, before), value_of(x).dtype
        # Beside a tensor of no dimensions, a float64 would take part in type promotion.
        if self._fuses or not value_of(x).ndim:
            wide = torch.promote_types(dtype, torch.float32)
            x, number = add("to", x, wide), add("to", number, wide)
        return add(
            "to", add(function, *((number, x) if reflected else (x, number))), dtype
        )

    def _add(
        self, before: Node, target: Any, *args: Any, value: Any = None, **kwargs: Any
    ) -> Node:
        """Add a call of a function or a method, which stands for the same source line."""
        op = "call_method" if isinstance(target, str) else "call_function"
        with before.graph.inserting_before(before):
            node = before.graph.create_node(op, target, args, kwargs)
        if value is None:
            function = (
                getattr(torch.Tensor, target) if isinstance(target, str) else target
            )
            with self._fake_mode, enable_python_dispatcher(), torch.no_grad():
                value = function(*map_arg(args, value_of), **kwargs)
        kept = "stack_trace", "nn_module_stack", "custom"
        node.meta = {key: before.meta[key] for key in kept if key in before.meta}
        node.meta["example_value"] = value
        return node

"""Estimates a step's memory and work from its ATen graphs. See Note [A memory limit]."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._functorch.partitioners import get_default_op_list
from torch._higher_order_ops.regions.graphs import operands_of
from torch._inductor.memory_trace.dry_run import saved_positions
from torch._inductor.memory_trace.working_memory import working_bytes
from torch._ops import OpOverload
from torch.fx._analysis.effects import draws
from torch.fx._analysis.made_up_inputs import is_measurable
from torch.fx._analysis.values import (
    attribute_of,
    index_of,
    inputs_of,
    outputs_of,
    value_of,
)
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry


if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from torch.fx import GraphModule, Node

    from .sizes import Sizes


# How many operations of a matmul take as long as moving a byte. Only plans are compared by it.
_FLOPS_A_BYTE = {"cpu": 10}
_FLOPS_A_BYTE_ON_GPUS = 200


@dataclasses.dataclass(eq=False)
class _Buffer:
    size: int
    first: int
    last: int
    elements: int = 0
    # It is written in place of one of these, if it is the last to read it.
    may_replace: frozenset[_Buffer] = frozenset()


# The buffers that a value is read from. A tuple holds the values of several results.
_Value = Any
_NOTHING: frozenset[_Buffer] = frozenset()


@dataclasses.dataclass(frozen=True)
class Estimate:
    levels: list[int]  # the bytes held during each op, of forward and then of backward
    backward_from: int  # an idle step, where only saved values and outputs are held
    spans: dict[Node, range]  # the steps of each region call
    work: float  # in the time of moving a byte

    @property
    def saved(self) -> int:
        return self.levels[self.backward_from]

    @functools.cached_property
    def peaks(self) -> tuple[int, int]:
        """Return those of forward and of backward."""
        return max(self.levels[: self.backward_from + 1]), max(
            self.levels[self.backward_from :]
        )


def estimate_step(
    forward: GraphModule,
    backward: GraphModule,
    sizes: Sizes,
    *,
    fuses: bool,
    own_inputs: Iterable[int] = (),
    shared_inputs: Iterable[int] = (),
) -> Estimate:
    """Return the estimate. Of forward's inputs, only those at ``own_inputs`` count.

    What a region computes from ``shared_inputs`` alone is saved once for all calls, so it is free.
    """
    step, inputs = _Timeline(sizes, fuses), inputs_of(forward)
    shared = step.uncounted = {inputs[position] for position in shared_inputs}
    for node in forward.graph.nodes if shared else ():
        if isinstance(node.target, OpOverload) and shared.issuperset(
            node.all_input_nodes
        ):
            shared.update([] if draws(node) else [node])
    operands = [_NOTHING] * len(inputs)
    for position in own_inputs:
        operands[position] = step.allocate(value_of(inputs[position]))
    results = step.run(forward, operands)
    step.hold(operands)
    backward_from = step.advance()
    step.advance()
    saved = saved_positions(forward, backward)
    taken = [
        results[saved[index]] if index in saved else step.allocate(value_of(node))
        for index, node in enumerate(inputs_of(backward))
    ]
    gradients = step.run(backward, taken)
    step.hold([x for index, x in enumerate(results) if index not in saved.values()])
    step.hold([*gradients, *(x for index, x in enumerate(taken) if index not in saved)])
    return Estimate(step.levels(), backward_from, step.spans, step.work)


class _Timeline:
    """Goes through graphs in order, and notes when each buffer is made and last used."""

    def __init__(self, sizes: Sizes, fuses: bool) -> None:
        self.sizes, self.fuses, self.op_types = sizes, fuses, get_default_op_list()
        self.buffers: list[_Buffer] = []
        self.spans: dict[Node, range] = {}
        self.now, self.work = 0, 0.0
        self.uncounted: set[Node] = set()
        self._stored: dict[Node, bool] = {}

    def advance(self) -> int:
        self.now += 1
        return self.now

    def allocate(self, example: object) -> _Value:
        if isinstance(example, (tuple, list)):
            return tuple(map(self.allocate, example))
        if not isinstance(example, torch.Tensor):
            return _NOTHING
        size, elements = self.sizes.bytes_of(example), self.sizes(example.numel())
        self.buffers.append(_Buffer(size, self.now, self.now, elements))
        return frozenset(self.buffers[-1:])

    def hold(self, values: Sequence[_Value]) -> None:
        for buffer in _buffers_in(values):
            buffer.last = self.now

    def levels(self) -> list[int]:
        changes = [0] * (self.now + 2)
        for buffer in self.buffers:
            is_in_place = any(old.last == buffer.first for old in buffer.may_replace)
            changes[buffer.first + is_in_place] += buffer.size
            changes[buffer.last + 1] -= buffer.size
        return list(itertools.accumulate(changes))[:-1]

    def run(self, gm: GraphModule, operands: Sequence[_Value]) -> list[_Value]:
        values = dict(zip(inputs_of(gm), operands, strict=True))
        for node in gm.graph.nodes:
            if node.op == "call_function":
                values[node] = self._evaluate(node, values)
        results = [values.get(x, _NOTHING) for x in outputs_of(gm)]
        self.hold(results)
        return results

    def _evaluate(self, node: Node, values: dict[Node, _Value]) -> _Value:
        read = [values.get(source, _NOTHING) for source in node.all_input_nodes]
        if node.target is operator.getitem:
            return read[0][index_of(node)] if isinstance(read[0], tuple) else read[0]
        if node.target is torch.ops.higher_order.invoke_subgraph:
            start, operands = (
                self.advance(),
                [values.get(x, _NOTHING) for x in operands_of(node)],
            )
            results = self.run(attribute_of(node.all_input_nodes[0]), operands)
            self.hold([] if self.fuses else operands)
            self.spans[node] = range(start, self.advance())
            return tuple(results)
        if _is_view(node) or node in self.uncounted or not self._is_stored(node):
            return _buffers_in(read)
        self.advance()
        self.hold(read)
        result = self.allocate(value_of(node))
        if self._is_fused(node) and isinstance(result, frozenset):
            for new in result:
                new.may_replace = frozenset(
                    old
                    for old in _buffers_in(read)
                    if (old.size, old.elements) == (new.size, new.elements)
                )
        if is_measurable(node.target):
            self.buffers.append(_Buffer(self._working_bytes(node), self.now, self.now))
        self.work += sum(
            self.sizes.bytes_of(value_of(source)) for source in node.all_input_nodes
        )
        self.work += self._arithmetic(node)
        self.work += sum(buffer.size for buffer in _buffers_in([result]))
        return result

    def _working_bytes(self, node: Node) -> int:
        def sized(source: Node) -> Any:
            if not isinstance(x := value_of(source), torch.Tensor):
                return self.sizes(x)
            return x.new_empty_strided(
                [*map(self.sizes, x.shape)], [*map(self.sizes, x.stride())]
            )

        results = pytree.tree_leaves(value_of(node))
        made = sum(map(self.sizes.bytes_of, results))
        args, kwargs = map_arg((node.args, node.kwargs), sized)
        return working_bytes(node.target, args, kwargs, results[0].device, made)

    def _is_fused(self, node: Node) -> bool:
        return (
            self.fuses and node.op == "call_function" and self.op_types.is_fusible(node)
        )

    def _is_stored(self, node: Node) -> bool:
        """Return whether the node gets a buffer, and is not computed inside its users' kernels."""
        if node not in self._stored:
            is_reduction = torch.Tag.reduction in getattr(node.target, "tags", ())
            is_inlined = (
                self._is_fused(node)
                and not is_reduction
                and self._only_feeds_kernels(node)
            )
            self._stored[node] = not is_inlined
        return self._stored[node]

    def _only_feeds_kernels(self, node: Node) -> bool:
        return all(
            self._only_feeds_kernels(user) if _is_view(user) else self._is_fused(user)
            for user in node.users
            if not isinstance(value_of(user), torch.SymInt)
        )

    def _arithmetic(self, node: Node) -> float:
        if (
            count := flop_registry.get(getattr(node.target, "overloadpacket", None))
        ) is None:
            return 0
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        flops = self.sizes(count(*args, **kwargs, out_val=value_of(node)))
        # A gradient that nobody needs is None.
        device = next(filter(torch.is_tensor, pytree.tree_leaves(args))).device
        return flops / _FLOPS_A_BYTE.get(device.type, _FLOPS_A_BYTE_ON_GPUS)


def _is_view(node: Node) -> bool:
    if not isinstance(op := node.target, OpOverload):
        return op is operator.getitem
    is_alias = any(result.alias_info for result in op._schema.returns)
    return is_alias or op is torch.ops.aten._unsafe_view.default


def _buffers_in(values: Iterable[_Value]) -> frozenset[_Buffer]:
    return _NOTHING.union(
        *(_buffers_in(x) if isinstance(x, tuple) else x for x in values)
    )

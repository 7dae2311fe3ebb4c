"""Keeps a Python int that changes with each call out of CUDA graphs: ``dynamic_counters``.

A CUDA graph is recorded again for each value of an int that its kernels take. Where the int is no
tensor's size, an op outside the graph puts it, or a float that is computed from it, in a tensor
instead, which the kernels load.
"""

from __future__ import annotations

from typing import Any, cast, TYPE_CHECKING

import torch
from torch.fx import GraphModule, Node
from torch.fx._analysis.values import value_of
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    has_free_unbacked_symbols,
)
from torch.utils._ordered_set import OrderedSet

from .. import lowering
from ..virtualized import V


if TYPE_CHECKING:
    from collections.abc import Callable


aten = torch.ops.aten

_library = torch.library.Library("inductor", "FRAGMENT")
_library.define(
    "number_on_device(Scalar value, Device device, ScalarType dtype) -> Tensor",
    tags=torch.Tag.cudagraph_unsafe,
)
_library.impl(
    "number_on_device",
    lambda value, device, dtype: torch.full((), value, dtype=dtype, device=device),
    "CompositeExplicitAutograd",
)
torch.library.register_fake(
    "inductor::number_on_device",
    lambda value, device, dtype: torch.empty((), dtype=dtype, device=device),
    lib=_library,
)
NUMBER_ON_DEVICE = torch.ops.inductor.number_on_device.default


@lowering.register_lowering(NUMBER_ON_DEVICE, type_promotion_kind=None)
def _lower_number_on_device(*args: object) -> object:
    # An extern kernel counts the ints that its inputs' extern kernels took as its own. A copy
    # between them ends that chain.
    call = lowering.fallback_handler(NUMBER_ON_DEVICE, add_to_fallback_set=False)
    return lowering.clone(call(*args))


_CONVERT = torch.ops.prims.convert_element_type.default
NUMBERS = torch.SymInt, torch.SymFloat
_COMPARISONS = aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge
_BINARY = aten.add, aten.sub, aten.mul, aten.div, *_COMPARISONS


def load_counters_from_tensors(gm: GraphModule) -> None:
    """Rewrite the graph, and the bodies in it, for each int that has only uses that allow it."""
    modules = [module for module in gm.modules() if isinstance(module, GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    fixed = OrderedSet(
        free_symbols([x for x in map(value_of, nodes) if isinstance(x, torch.Tensor)])
    )
    uses = [
        (user, number)
        for number in nodes
        if isinstance(value_of(number), NUMBERS)
        for user in number.users
        if isinstance(value_of(user), torch.Tensor)
    ]
    for user, number in uses:
        if not _can_load(user, number):
            fixed |= OrderedSet(free_symbols(value_of(number)))
    tensors: dict[object, Node] = {}
    for user, number in uses:
        if (
            symbols := OrderedSet(free_symbols(value_of(number)))
        ) and not symbols & fixed:
            is_int = isinstance(value_of(number), torch.SymInt)
            key = (
                number,
                value_of(user).device,
                torch.int64 if is_int else torch.float32,
            )
            if key not in tensors:
                with number.graph.inserting_before(_after_inputs(number)):
                    tensors[key] = _call(number.graph, NUMBER_ON_DEVICE, *key)
            _load(user, number, tensors[key])
    for module in modules if tensors else ():
        module.recompile()


def load_in_caller(load: Node, call: Node) -> Node | None:
    """Repeat a body's ``number_on_device`` before one call, or find an equal one that is there."""
    if not all(isinstance(value_of(node), NUMBERS) for node in _ancestors(load)[1:]):
        return None
    operands = dict(
        zip(load.graph.find_nodes(op="placeholder"), call.args[2:], strict=True)
    )

    def copy(node: Node) -> Any:
        if node in operands:
            return operands[node]
        args = torch.fx.node.map_arg(node.args, copy)
        earlier = call.graph.find_nodes(op="call_function", target=node.target)
        equal = (other for other in earlier if other.args == args and other < call)
        return next(equal, None) or _call(call.graph, cast("Any", node.target), *args)

    with call.graph.inserting_before(call):
        own = copy(load)
    if isinstance(number := own.args[0], Node) and own > (
        start := _after_inputs(number)
    ):
        start.prepend(own)
    return own


def _can_load(user: Node, number: Node) -> bool:
    if has_free_unbacked_symbols(value_of(number)):
        return False
    if user.target is torch.ops.prims.iota.default:
        return user.all_input_nodes == [number] and user.kwargs["start"] is number
    if user.target in (aten.full.default, aten.scalar_tensor.default):
        is_wide = value_of(user).dtype == torch.float64
        if is_wide and isinstance(value_of(number), torch.SymFloat):
            return False
        return user.all_input_nodes == [number] and user.args[-1] is number
    if getattr(user.target, "overloadpacket", None) not in _BINARY or user.kwargs:
        return False
    others = [x for x in map(value_of, user.args) if isinstance(x, torch.Tensor)]
    if len(others) != 1 or len(user.args) != 2:
        return False
    # A tensor without dimensions must take part in type promotion as the number does.
    dtype, ndim = others[0].dtype, others[0].ndim
    if isinstance(value_of(number), torch.SymInt):
        return ndim > 0 or dtype == torch.int64 or dtype.is_floating_point
    return dtype in (torch.float32, torch.bfloat16)


def _load(user: Node, number: Node, tensor: Node) -> None:
    graph, value = user.graph, value_of(user)
    with graph.inserting_before(user):
        if user.target is torch.ops.prims.iota.default:
            steps = _call(graph, user.target, *user.args, **{**user.kwargs, "start": 0})
            result = _call(graph, aten.add.Tensor, steps, tensor)
        elif user.target in (aten.full.default, aten.scalar_tensor.default):
            typed = _call(graph, _CONVERT, tensor, value.dtype)
            result = _call(
                graph,
                aten.clone.default,
                _call(graph, aten.expand.default, typed, value.shape),
            )
        else:
            packet = cast("torch._ops.OpOverload", user.target).overloadpacket
            operands = (tensor if x is number else x for x in user.args)
            result = _call(graph, packet.Tensor, *operands)
            if value_of(result).dtype != value.dtype:
                result = _call(graph, _CONVERT, result, value.dtype)
    result.meta["val"] = value
    user.replace_all_uses_with(result, propagate_meta=False)
    graph.erase_node(user)


def _after_inputs(number: Node) -> Node:
    """Move the int's arithmetic to the start of its graph, so that one split serves all ints."""
    start = next(node for node in number.graph.nodes if not _is_number_or_input(node))

    def move(node: Node) -> None:
        if node > start:
            for source in node.all_input_nodes:
                move(source)
            start.prepend(node)

    if all(map(_is_number_or_input, _ancestors(number))):
        move(number)
        return start
    return number.next


def _ancestors(node: Node) -> list[Node]:
    return [
        node,
        *(
            ancestor
            for source in node.all_input_nodes
            for ancestor in _ancestors(source)
        ),
    ]


def _is_number_or_input(node: Node) -> bool:
    return node.op == "placeholder" or isinstance(value_of(node), NUMBERS)


def _call(
    graph: torch.fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any
) -> Node:
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value_of)
    with V.fake_mode:
        node.meta["val"] = target(*fake_args, **fake_kwargs)  # type: ignore[operator]
    return node

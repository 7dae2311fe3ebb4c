"""Lowers an implementation in the place of its call, where it can fuse with its neighbours."""

from __future__ import annotations

import itertools
from typing import Any, TYPE_CHECKING

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._analysis.arguments import bind
from torch.fx.graph_module import _get_attr

from ... import compat, config, ir
from ...codegen.subgraph import inline_subgraph_to_ir_nodes
from ...lowering import clone
from ...op_tuning.marks import not_tuning, SETTINGS
from ...utils import is_pointwise_use
from ...virtualized import V


if TYPE_CHECKING:
    from collections.abc import Sequence

    from ...op_tuning.tracing import Implementation


aten = torch.ops.aten
READS_STORAGE = frozenset(
    [
        aten.as_strided,
        aten.as_strided_,
        aten.as_strided_scatter,
        aten.as_strided_copy,
        torch.ops.prims.as_strided,
    ]
)


def lower_as(implementation: Implementation, args: Any, kwargs: Any) -> Any:
    call = implementation.call
    return call.with_outputs(
        inline(implementation, call.select_inputs(bind(call.op, args, kwargs)))
    )


def inline(implementation: Implementation, operands: Sequence[Any]) -> list[Any]:
    """Lower the implementation in the call's place, and return its outputs."""
    call, gm = implementation.call, _private_copy(implementation.lowerable)
    inputs = list(operands)
    if not implementation.is_opaque:
        placeholders = gm.graph.find_nodes(op="placeholder")
        for position, placeholder in enumerate(placeholders):
            if _storage_is_read(placeholder):
                inputs[position] = _whole_buffer(
                    inputs[position], call.inputs[position]
                )
            if position in call.mutated:
                inputs[position] = _as_view(inputs[position])
        _show_pointwise_readers(gm)
    start = len(V.graph.operations)
    with not_tuning(call), config.patch(dict(implementation.config_patches)):
        outputs = list(inline_subgraph_to_ir_nodes(gm, inputs, implementation.name))
        if not implementation.is_opaque:
            outputs = _as_declared(outputs, call.outputs, inputs)
    for position in call.mutated:
        if _storage(inputs[position]) is not _storage(operands[position]):
            target = _as_view(operands[position])
            V.graph.call_function(aten.copy_.default, (target, inputs[position]), {})
    if implementation.config_patches:
        for operation in V.graph.operations[start:]:
            compat.set_config_patches(operation, dict(implementation.config_patches))
    return outputs


def lower_with_settings(node: Node) -> Any:
    """Lower one node of a candidate that has settings, and has already been put in the graph."""
    start, settings = len(V.graph.operations), node.meta.pop(SETTINGS)
    with config.patch(dict(settings)):
        result = V.graph.run_node(node)
        is_result = any(SETTINGS not in user.meta for user in node.users)
        if is_result and isinstance(result, ir.TensorBox):
            result.realize()
    node.meta[SETTINGS] = settings
    for operation in V.graph.operations[start:]:
        compat.set_config_patches(operation, dict(settings))
    return result


def _private_copy(gm: GraphModule) -> GraphModule:
    """Return a copy of the graph for one call.

    Inductor lowers a node only once, and tells subgraphs and constants apart by name.
    """
    graph, attributes = Graph(), {}
    graph.output(graph.graph_copy(gm.graph, {}))
    taken = V.graph.seen_subgraphs
    names = (name for n in itertools.count() if (name := f"tuned_{n}") not in taken)
    for node in graph.nodes:
        node.meta.setdefault(
            "stack_trace", V.graph.current_node.meta.get("stack_trace")
        )
        if node.op == "get_attr":
            name = next(names)
            attributes[name], node.target = _get_attr(gm, node.target), name
    return GraphModule(attributes, graph)


def _show_pointwise_readers(gm: GraphModule) -> None:
    """Show the graph's results being read by the caller's pointwise ops.

    A cat fuses only if its own graph shows that pointwise ops read it.
    """
    call, output = V.graph.current_node, gm.graph.output_node()
    if all(map(is_pointwise_use, call.users)):
        for node in output.all_input_nodes:
            if node.target is aten.cat.default:
                with gm.graph.inserting_before(output):
                    reader = gm.graph.call_function(aten.clone.default, (node,))
                reader.meta.update(node.meta)
                output.replace_input_with(node, reader)


def _storage_is_read(node: Node) -> bool:
    return any(
        op.overloadpacket in READS_STORAGE or (op.is_view and _storage_is_read(user))
        for user in node.users
        if isinstance(op := user.target, torch._ops.OpOverload)
    )


def _whole_buffer(value: ir.TensorBox, traced: torch.Tensor) -> ir.IRNode:
    """Give the value the layout that the trace saw, at the start of a buffer."""
    if not isinstance(value.data, ir.StorageBox):
        value = clone(value)
    return _boxed(ir.ExternKernel.require_exact_strides(value, traced.stride()))


def _as_view(value: ir.TensorBox) -> ir.TensorBox:
    """Return a view of the whole value, for the winner to write to.

    Copying into a whole intermediate just renames it, which its other views would not
    see.
    """
    value.realize()
    if not isinstance(value.data, ir.StorageBox):
        return value
    storage, layout = ir.as_storage_and_layout(value, freeze=True)
    view = ir.FixedLayout(
        layout.device, layout.dtype, layout.size, layout.stride, layout.offset
    )
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=view))


def _as_declared(
    outputs: Sequence[Any], declared: Sequence[torch.Tensor], inputs: Sequence[Any]
) -> list[Any]:
    """Return the outputs as new buffers, with the strides of the op's fake function."""
    taken = [_storage(value) for value in inputs if isinstance(value, ir.IRNode)]
    results = []
    for output, fake in zip(outputs, declared, strict=True):
        storage = _storage(output)
        if (
            isinstance(storage, (ir.BaseConstant, ir.ConstantBuffer))
            or any(storage is other for other in taken)
            or (ir.is_storage_and_layout(output) and output.get_layout().offset != 0)
        ):
            output = clone(output)
        output = _boxed(ir.ExternKernel.require_exact_strides(output, fake.stride()))
        taken.append(_storage(output))
        results.append(output)
    return results


def _storage(value: Any) -> Any:
    while isinstance(value, (ir.MutableBox, ir.BaseView)):
        value = value.data
    return value


def _boxed(value: ir.IRNode) -> Any:
    if isinstance(value, ir.TensorBox):
        return value
    return ir.TensorBox(
        value if isinstance(value, ir.BaseView) else _in_storage_box(value)
    )


def _in_storage_box(value: ir.IRNode) -> ir.StorageBox:
    return value if isinstance(value, ir.StorageBox) else ir.StorageBox(value)

"""Tells the caller's graph what a region does to the buffers that cross its boundary.

The scheduler sees a region as one opaque kernel. Unless told, it assumes that the kernel
writes none of its inputs and that each output is a buffer of its own.
"""

from __future__ import annotations

import itertools
from typing import Any, cast, TYPE_CHECKING

import torch
from torch.fx._analysis.values import may_overlap, value_of
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .. import ir
from ..utils import GPU_ALIGN_BYTES
from ..virtualized import V
from .sizes import bind_sizes_from_data


if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..graph import GraphLowering


def lowered(subgraph: ir.Subgraph | None) -> GraphLowering:
    """Return the graph of a body whose call has been lowered."""
    assert subgraph is not None and subgraph.graph is not None
    return subgraph.graph


def _mutated_positions(call: ir.InvokeSubgraph) -> list[int]:
    body = lowered(call.subgraph)
    return [
        i
        for i, name in enumerate(body.graph_input_names)
        if name in body.mutated_buffers
    ]


def declare_mutations(call: ir.InvokeSubgraph) -> None:
    """Declare the call's writes. Before ``register_operation``, pending reads come first."""
    for position in _mutated_positions(call):
        operand = cast("ir.IRNode", call.inputs[position])
        layout = ir.NoneLayout(device=operand.get_device())
        call.mutation_outputs.append(ir.MutationOutput(layout, operand, call))


def writes_apart(node: torch.fx.Node) -> bool:
    """Return whether the node calls a region that writes to tensors of which no two overlap.

    All of them can then be updated in place, also the two halves of one storage.
    """
    bases: Any = node.kwargs.get("_all_bases", ())
    return node.args[:1] == (torch.ops.higher_order.invoke_subgraph,) and not any(
        may_overlap(*pair) for pair in itertools.combinations(map(value_of, bases), 2)
    )


def as_body_takes(
    body: torch.fx.GraphModule, examples: Sequence[Any]
) -> tuple[Any, ...]:
    """Return a call's examples with the body's layouts. An operand that has another is copied."""

    def restrided(given: Any, taken: Any) -> Any:
        if not all(
            torch.is_tensor(x) and x.layout == torch.strided for x in (given, taken)
        ):
            return given
        is_alike = given.dtype == taken.dtype and _known_equal(given.shape, taken.shape)
        layouts = ([*x.stride(), x.storage_offset()] for x in (given, taken))
        return taken if is_alike and not _known_equal(*layouts) else given

    taken = [node.meta.get("val") for node in body.graph.find_nodes(op="placeholder")]
    return tuple(map(restrided, examples, taken))


def _known_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return statically_known_true(sym_eq(tuple(a), tuple(b)))


def lower_call(subgraph: ir.Subgraph, *operands: Any) -> list[Any]:
    node = V.graph.current_node
    if (
        node.target is torch.ops.higher_order.invoke_subgraph
        and "eager_input_vals" not in node.meta
    ):
        # As in backward, where Inductor may have chosen other strides for the saved values.
        examples = torch.fx.node.map_arg(
            node.args[2:], lambda source: source.meta["val"]
        )
        examples = as_body_takes(subgraph.graph_module, examples)
        node.meta["eager_input_vals"] = (None, None, *examples), {}
    results = ir.InvokeSubgraph.create(subgraph, *operands)
    call = next(
        op for op in reversed(V.graph.operations) if isinstance(op, ir.InvokeSubgraph)
    )
    write_back(call, operands)
    results = _with_aliases(
        call, lowered(subgraph), bind_sizes_from_data(call, node, results)
    )
    # Lowerings take a size as an expression.
    return [
        result.expr
        if isinstance(result, ir.ShapeAsConstantBuffer)
        else ir.TensorBox.create(result)
        for result in results
    ]


def write_back(call: ir.InvokeSubgraph, operands: Sequence[Any]) -> None:
    """Copy back each mutated operand that the call got a copy of, because of its strides."""
    for position in _mutated_positions(call):
        passed = cast("ir.IRNode", call.inputs[position])
        if passed.get_name() != operands[position].maybe_get_name():
            copy = ir.TensorBox.create(passed)
            V.graph.call_function(
                torch.ops.aten.copy_.default, (operands[position], copy), {}
            )


def _with_aliases(
    call: ir.InvokeSubgraph, body: GraphLowering, results: list[Any]
) -> list[Any]:
    """Make each output that shares memory with an operand or an earlier output a view of it."""
    # Body buffer -> the caller's node on the same memory, and where in the buffer it starts.
    owners = {
        name: (node, 0)
        for name, node in zip(body.graph_input_names, call.inputs, strict=True)
    }
    aliased = []
    for output, result in zip(body.graph_outputs, results, strict=True):
        if isinstance(result, ir.MultiOutput):
            result = _alias_or_own(output, result, owners)
        aliased.append(result)
    return aliased


def _alias_or_own(
    output: ir.IRNode, result: ir.MultiOutput, owners: dict[str, Any]
) -> ir.IRNode:
    name, start = _allocation(output)
    layout = cast("ir.Layout", result.layout)
    # The tensor that the body returns already points at its first element.
    result.layout = ir.FixedLayout(
        layout.device,
        layout.dtype,
        layout.size,
        layout.stride,
        is_pinned=layout.is_pinned,
    )
    if name in owners:
        owner, owner_start = owners[name]
        if owner.get_dtype() == layout.dtype and V.graph.sizevars.statically_known_geq(
            start, owner_start
        ):
            storage, base = ir.as_storage_and_layout(ir.TensorBox.create(owner))
            offset = base.offset + start - owner_start
            view = ir.FixedLayout(
                layout.device, layout.dtype, layout.size, layout.stride, offset
            )
            return ir.ReinterpretView(data=storage, layout=view)
        V.graph.never_reuse_buffers.update((owner.get_name(), result.get_name()))
    owners.setdefault(name, (result, start))
    if isinstance(output, ir.BaseView) or start != 0:
        # The result may be a part of a larger buffer.
        V.graph.never_reuse_buffers.add(result.get_name())
    if not V.graph.sizevars.statically_known_multiple_of(
        start * layout.dtype.itemsize, GPU_ALIGN_BYTES
    ):
        V.graph.unaligned_buffers.add(result.get_name())
    return result


def _allocation(node: ir.IRNode) -> tuple[str, Any]:
    """Return the buffer that owns the node's memory, and the node's offset in it."""
    offset = node.get_layout().offset
    while True:
        while isinstance(node, (ir.MutableBox, ir.BaseView)):
            node = node.data
        layout = node.get_output_spec()
        if isinstance(layout, ir.NonOwningLayout):
            node = layout.view
        elif isinstance(layout, ir.MutationLayoutSHOULDREMOVE):
            node = layout.target
        else:
            return node.get_name(), offset
        offset += node.get_layout().offset

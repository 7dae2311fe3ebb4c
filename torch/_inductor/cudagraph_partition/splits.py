"""Why an operation must stay out of CUDA graphs, beyond the scheduler's own checks."""

from __future__ import annotations

from typing import Any, cast, TYPE_CHECKING

import sympy

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.regions.info import own_settings, region_info
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx._analysis.values import source_line, value_of
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.symbol import symbol_is_type, SymT

from .. import compat, config, decisions, ir
from ..cudagraph_utils import log_cudagraph_skip_and_bump_counter
from ..utils import (
    _unstable_customized_partition_wrapper,
    convert_to_symint,
    get_op_names,
    is_cudagraph_unsafe_op,
    is_gpu,
)
from ..virtualized import V
from .rules import ask_rule, has_rule, is_from_uncaptured_region


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from ..graph import GraphLowering
    from ..output_code import CompiledFxGraph
    from ..scheduler import BaseSchedulerNode, Scheduler

_REQUESTED = "requested_split"


def captures_graphs() -> bool:
    return (
        config.triton.cudagraphs
        or _unstable_customized_partition_wrapper.wrapper is not None
    )


def is_captured(node: Node) -> bool:
    """Return whether the settings in force put the node in a CUDA graph. Rules are not asked."""
    is_outside = config.triton.cudagraph_regions_only or is_from_uncaptured_region(node)
    return captures_graphs() and not is_outside


def region_wants_graphs(body: GraphModule) -> bool | None:
    """None if the region leaves that to its caller."""
    return own_settings(body).get("triton.cudagraphs")


def with_cudagraphs_for_regions(
    gm: torch.nn.Module, patches: dict[str, Any] | None
) -> dict[str, Any] | None:
    """The settings of a compile, amended if only some of its regions ask for CUDA graphs."""
    if (patches or {}).get("triton.cudagraphs", config.triton.cudagraphs) or not any(
        isinstance(body, GraphModule) and region_wants_graphs(body)
        for body in gm.modules()
    ):
        return patches
    return {
        **(patches or {}),
        "triton.cudagraphs": True,
        "triton.cudagraph_regions_only": True,
    }


def listed_reason(op: object) -> str | None:
    """The reasons to split at an op that do not depend on its arguments."""
    if isinstance(op, OpOverload):
        if OrderedSet(get_op_names(op)).intersection(
            config.custom_should_partition_ops
        ):
            return "named in custom_should_partition_ops"
        if torch.Tag.cudagraph_unsafe in op.tags:
            return "tagged cudagraph_unsafe"
    return None


def may_split(op: object) -> bool:
    return has_rule(op) or listed_reason(op) is not None


def _splits_at_opaque_arguments() -> bool:
    """A replay would not see the object change. An engine's own wrapper decides for itself."""
    is_stock = (
        compat.CAPTURES_OPAQUE_ARGUMENTS and not config.triton.cudagraph_direct_replay
    )
    return not is_stock and _unstable_customized_partition_wrapper.wrapper is None


def opaque_reason(node: Node) -> str | None:
    takes_one = any(
        isinstance(value_of(x), FakeScriptObject) for x in node.all_input_nodes
    )
    is_op = isinstance(node.target, OpOverload)
    return (
        "takes an opaque object"
        if takes_one and is_op and _splits_at_opaque_arguments()
        else None
    )


def stays_out(graph_input: object, graph: GraphLowering) -> bool:
    """Return whether an input is no obstacle to CUDA graphs, since no partition takes it."""
    is_partitioned = graph.partition_maps is not None and _splits_at_opaque_arguments()
    return is_partitioned and isinstance(graph_input, FakeScriptObject)


def symbols_used_by(operation: Any) -> OrderedSet[sympy.Symbol]:
    """An extern kernel counts all that the kernels before it used, which makes it look dynamic."""
    counts_inputs = type(operation) in (
        ir.ExternKernelOut,
        ir.FallbackKernel,
        ir.MultiOutput,
    )
    if not (counts_inputs and config.triton.cudagraph_skip_dynamic_graphs):
        return operation.get_free_symbol_uses()
    given = [operation.inputs, operation.constant_args, operation.kwargs]
    symbols: OrderedSet[sympy.Symbol] = OrderedSet()
    for x in pytree.tree_leaves(given):
        if isinstance(x, ir.IRNode) and (layout := x.maybe_get_layout()):
            symbols |= free_symbols([*layout.size, *layout.stride, layout.offset])
        elif isinstance(x, ir.ShapeAsConstantBuffer):
            symbols |= x.get_free_symbol_uses()
        else:
            symbols |= ir.maybe_free_symbols(x)
    return symbols


def depends_on_dynamic_sizes(operation: Any) -> bool:
    """Return whether a partition with this operation would be recorded anew for each size."""
    producer = _producer(operation)
    buffers = [
        V.graph.try_get_buffer(read.name) for read in producer.get_read_writes().reads
    ]
    buffers += [*producer.get_outputs(), *operation.get_outputs()]
    symbols = OrderedSet([*symbols_used_by(producer), *symbols_used_by(operation)])
    for layout in (
        buffer.maybe_get_layout() for buffer in buffers if buffer is not None
    ):
        if layout is not None:
            symbols |= free_symbols([*layout.size, *layout.stride, layout.offset])
    # Loop indices do not count.
    kinds = (SymT.SIZE, SymT.FLOAT, SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT)
    return any(symbol_is_type(symbol, kinds) for symbol in symbols)


def report_nothing_captured(compiled: CompiledFxGraph, reasons: Sequence[str]) -> None:
    """A graph that only has ops for outside is no news, unless the user wants an error."""
    if not any(map(is_gpu, compiled.device_types)):
        return
    records = [r for r in compiled.decisions if r["kind"] == "partitions"]  # type: ignore[attr-defined]
    splits = [
        split
        for record in records
        for row in record["partitions"]
        for split in row["splits"]
    ]
    if not reasons and config.triton.cudagraph_or_error:
        reasons = [f"{split['op']}: {split['reason']}" for split in splits[:3]]
    if reasons:
        log_cudagraph_skip_and_bump_counter(
            f"skipping cudagraphs due to {list(reasons)}"
        )


def reason_for_call(op: OpOverload, args: Any, kwargs: Any) -> str | None:
    return listed_reason(op) or (ask_rule(op, args, kwargs) if has_rule(op) else None)


def keep_out(operations: Sequence[Any], reason: str) -> None:
    for operation in operations:
        operation.annotations[_REQUESTED] = reason


def split_reason(operation: Any, enabled: bool | None = None) -> str | None:
    """``enabled`` says whether the graph that holds the operation wants CUDA graphs."""
    if enabled is None:
        enabled = not config.triton.cudagraph_regions_only
    operation = _producer(operation)
    if reason := _requested(operation):
        return reason
    if not (bodies := _bodies(operation)):
        return None if enabled else "outside the regions that set triton.cudagraphs"
    key = f"split_inside_{enabled}"
    if key not in operation.annotations:
        reasons = (
            _reason_inside(body, operation.get_device(), enabled) for body in bodies
        )
        operation.annotations[key] = next(filter(None, reasons), None)
    return operation.annotations[key]


def sizes_from_split_ops(
    nodes: Sequence[BaseSchedulerNode],
) -> OrderedSet[sympy.Symbol]:
    """A graph that used one of these would be recorded again for each value."""
    return OrderedSet(
        symbol
        for node in nodes
        if node.node is not None and (defined := node.node.get_unbacked_symbol_defs())
        if _requested(_producer(node.node)) or _bodies(_producer(node.node))
        for size in defined
        for symbol in V.graph.sizevars.simplify(size).free_symbols
    )


def refuse_whole_graph_capture(graph: GraphLowering) -> None:
    """Without partitions, the only way to keep an op out of the CUDA graph is to have none."""
    partitioned = graph.partition_maps is not None
    if (
        config.triton.cudagraphs
        and not partitioned
        and not graph.disable_cudagraphs_reason
    ):
        for operation in graph.operations:
            if reason := split_reason(operation):
                graph.disable_cudagraphs_reason = (
                    f"{_label(operation)} must stay out of them ({reason}), "
                    "and graph_partition is off"
                )
                return


def record_partitions(
    scheduler: Scheduler,
    partitions: Sequence[Sequence[BaseSchedulerNode]],
    skipped: list[bool],
) -> None:
    def splits(nodes: Sequence[BaseSchedulerNode]) -> Iterator[dict[str, str]]:
        for node in nodes:
            for part in node.get_nodes():
                reason = split_reason(part.node) or scheduler.should_partition(part)
                if reason and not isinstance(part.node, ir.MultiOutput):
                    yield {
                        "op": _label(part.node),
                        "source": _source(part.node),
                        "reason": reason,
                    }

    if captures_graphs():
        rows = [
            {
                "captured": not skip,
                "nodes": len(nodes),
                "splits": list(splits(nodes) if skip else ()),
            }
            for nodes, skip in zip(partitions, skipped, strict=True)
        ]
        decisions.record("partitions", partitions=rows)


def _producer(operation: Any) -> Any:
    """A tuple of results cannot be passed to a partition, so it is unpacked where it is made."""
    while isinstance(operation, ir.MultiOutput):
        operation = operation.inputs[0]
    return operation


def _bodies(operation: Any) -> list[GraphLowering]:
    if isinstance(operation, ir.InvokeSubgraph):
        return [
            body.graph for body in getattr(operation, "branches", [operation.subgraph])
        ]
    return [operation.subgraph] if isinstance(operation, ir.SubgraphBuffer) else []


def _reason_inside(
    body: GraphLowering, device: torch.device, enabled: bool
) -> str | None:
    wanted = region_wants_graphs(cast("GraphModule", body.module))
    if wanted is False:
        return "its region sets triton.cudagraphs to False"
    for operation in body.operations:
        if reason := split_reason(operation, wanted or enabled):
            return f"holds {_label(operation)}: {reason}"
        if (
            is_cudagraph_unsafe_op(operation)
            or isinstance(operation, ir.DeviceCopy)
            or getattr(operation, "unbacked_bindings", None)
            or (operation.get_device() or device).type != device.type
        ):
            return f"holds {_label(operation)}, which cannot be captured"
    return None


def _requested(operation: Any) -> str | None:
    """Asks each rule once for each call, however often the scheduler wants to know."""
    annotations = getattr(operation, "annotations", {})
    if _REQUESTED not in annotations:
        reasons = (reason_for_call(*call) for call in _calls(operation))
        own = getattr(operation, "fx_node", None)
        annotations[_REQUESTED] = next(filter(None, reasons), None) or (
            own and opaque_reason(own)
        )
        if any(map(is_from_uncaptured_region, _own_nodes(operation))):
            annotations[_REQUESTED] = (
                "its inlined region sets triton.cudagraphs to False"
            )
    return annotations[_REQUESTED]


def _own_nodes(operation: Any) -> Iterable[Node]:
    """Return the nodes that the operation computes. A buffer's origins also hold its reader."""
    if (node := getattr(operation, "fx_node", None)) is not None:
        return [node]
    return getattr(getattr(operation, "data", operation), "origins", ())


def _calls(operation: Any) -> Iterator[tuple[OpOverload, Any, Any]]:
    """The operator calls that an operation makes, with fake arguments if a rule wants them."""
    from .. import lowering

    if isinstance(operation, ir.FallbackKernel) and isinstance(
        operation.op_overload, OpOverload
    ):
        op, args, kwargs = operation.op_overload, (), {}
        if has_rule(op):
            arguments = operation.unflatten_args(
                operation.inputs, operation.constant_args
            )
            args, kwargs = pytree.tree_map(as_fake, arguments)
        yield op, args, kwargs
    elif isinstance(operation, ir.ExternKernel):
        node = getattr(operation, "fx_node", None)
        if node is not None and may_split(node.target):
            yield node.target, *_fake_arguments(node, operation.inputs)
    else:
        # A buffer's own origins also hold the kernel that made it be realized.
        for node in getattr(operation, "data", operation).origins:
            if has_rule(node.target) and node.target not in lowering.fallbacks:
                yield node.target, *_fake_arguments(node, ())


def _fake_arguments(node: Node, inputs: Sequence[Any]) -> Any:
    arguments = torch.fx.node.map_arg(
        (node.args, node.kwargs), lambda source: source.meta["val"]
    )
    tensors = [
        leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)
    ]
    if [tensor.ndim for tensor in tensors] != [
        len(source.get_size()) for source in inputs
    ]:
        return arguments  # the kernel does not take the op's tensors one for one
    remaining = iter(inputs)
    return pytree.tree_map_only(
        torch.Tensor, lambda _: as_fake(next(remaining)), arguments
    )


def as_fake(value: Any) -> Any:
    """An IR value as user code sees it, with the layout that it has at run time."""
    if isinstance(value, ir.ShapeAsConstantBuffer):
        value = value.expr
    if isinstance(value, sympy.Basic):
        shape_env = V.graph.sizevars.shape_env
        if not isinstance(value, sympy.Expr):
            return shape_env.create_symboolnode(value)
        if not value.is_integer:
            return shape_env.create_symfloatnode(value, hint=None)
        return convert_to_symint(value)
    if isinstance(value, ir.TensorBox) or (
        isinstance(value, ir.IRNode) and value.has_tensor_output()
    ):
        with V.fake_mode:
            return ir.ir_node_to_tensor(value)
    return value


def _fx_nodes(operation: Any) -> list[Node]:
    node = getattr(operation, "fx_node", None)
    return [node] if node is not None else list(operation.get_origins())


def _label(operation: Any) -> str:
    if isinstance(operation, ir.InvokeSubgraph) and operation.subgraph is not None:
        return f"region {region_info(operation.subgraph.graph_module).name}"
    targets = [
        str(node.target) for node in _fx_nodes(operation) if node.op == "call_function"
    ]
    return str(getattr(operation, "op_overload", None) or next(iter(targets), "a copy"))


def _source(operation: Any) -> str:
    return next(filter(None, map(source_line, _fx_nodes(operation))), "")

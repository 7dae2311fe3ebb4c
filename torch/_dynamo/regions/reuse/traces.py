"""Learns from each traced call of a region, and emits later calls from what it learned."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._guards import Source
from torch._higher_order_ops.regions.graphs import (
    identifier_of,
    index_of,
    operands_of,
    storages,
    unbacked_symbols,
    value_of,
)
from torch._higher_order_ops.regions.options import OPTIONS, annotate_call
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import variables
from ...utils import counters
from ...variables.builder import wrap_fx_proxy
from ..frame import frame_regions
from .recording import recording_variables
from .signature import CallSignature, MustTrace, tensor_metadata
from .structural_match import Reads, Roots, StructuralMatch

if TYPE_CHECKING:
    from ...symbolic_convert import InstructionTranslator
    from ...variables.base import VariableTracker

log = torch._logging.getArtifactLogger(__name__, "hierarchical_compile")


@dataclasses.dataclass(frozen=True)
class _Operand:
    """A position among the call's tensors, a path from one of its roots, or a node of the graph."""

    place: int | tuple[int, str] | Node
    is_written: bool
    source: Source | None = dataclasses.field(compare=False)


@dataclasses.dataclass
class _Trace:
    signature: object
    body: str
    operands: list[_Operand]
    result: object  # nested like the region's result, with the numbers of the call's outputs
    call: Node = dataclasses.field(compare=False)
    reads: Reads = dataclasses.field(compare=False)
    earlier_reads: Reads = dataclasses.field(compare=False)  # of an equal trace, or its own


def reuse_or_trace(
    trace_region: Callable[[], VariableTracker],
    tx: InstructionTranslator,
    args: Sequence[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> VariableTracker:
    output, function = tx.output, vars(args[0].realize()).get("fn")
    if (
        output.export
        or output.current_tracer is not output.root_tracer
        or getattr(function, "__marked_compile_region_reuse_hash_fn__", None)
    ):
        return trace_region()
    region, signature = frame_regions(tx).enclosing[-1], None
    name = region.name
    traces = vars(output).setdefault("region_traces", {}).setdefault(region.identity, [])
    with _explained(name):
        signature = CallSignature(tx, args, kwargs)
    if signature is None:
        return trace_region()

    for trace in reversed(traces):
        if trace.signature == signature.key:
            with _explained(name):
                return _emit(tx, trace, signature)

    versions = _versions(output.graph)
    with recording_variables() as touched:
        result = trace_region()
    with _explained(name):
        if CallSignature(tx, args, kwargs).key != signature.key:
            raise MustTrace("it changes something other than the values in its tensors")
        traces.append(_learn(tx, signature, result, versions, touched, traces))
        if len(traces) > getattr(function, "__marked_compile_region_max_reuse_entries__", 8):
            del traces[0]
    return result


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except MustTrace as cause:
        log.debug("A trace of %s is not reused, because %s", name, cause)


def _versions(graph: torch.fx.Graph) -> dict[Node, int]:
    values = ((node, value_of(node)) for node in graph.nodes)
    return {n: x._version for n, x in values if torch.is_tensor(x) and not x.is_inference()}


def _learn(
    tx: InstructionTranslator,
    signature: CallSignature,
    result: Any,
    versions: dict[Node, int],
    touched: Sequence[VariableTracker],
    earlier: Sequence[_Trace],
) -> _Trace:
    calls = tx.output.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )
    call, roots = calls[-1], Roots(signature.roots)
    operands = [_operand(node, signature, roots, versions) for node in operands_of(call)]
    values = [value_of(node) for node in operands_of(call)]
    shape = _result_shape(tx, result, call, storages(values), unbacked_symbols(values))
    reads = Reads.of_trace(tx, roots, touched)
    trace = _Trace(signature.key, identifier_of(call), operands, shape, call, reads, reads)
    trace.earlier_reads = next((t.reads for t in reversed(earlier) if t == trace), reads)
    return trace


def _operand(
    node: Node, signature: CallSignature, roots: Roots, versions: dict[Node, int]
) -> _Operand:
    value = value_of(node)
    source = getattr(node.meta.get("grapharg"), "source", None)
    if not torch.is_tensor(value):
        if not isinstance(value, torch.SymInt):
            raise MustTrace(f"its graph takes a {type(value).__name__}")
        return _Operand(node, False, None)
    is_written = not value.is_inference() and value._version != versions.get(node, 0)
    if is_written and value.requires_grad:
        raise MustTrace("it writes to a tensor that needs a gradient")
    if node in signature.tensors:
        return _Operand(signature.tensors.index(node), is_written, None)
    if source is None and not signature.mentions(node):
        raise MustTrace("it reaches a tensor of the compiled function in an unknown way")
    return _Operand(roots.locate(source) or node, is_written, source)


def _result_shape(
    tx: InstructionTranslator, result: Any, call: Node, taken: set[Any], known_sizes: set[Any]
) -> object:
    kind = type(result)
    if issubclass(kind, variables.ConstantVariable) and result.value is None:
        return None
    if kind in (variables.TupleVariable, variables.ListVariable) and not result.source:
        return kind, [_result_shape(tx, item, call, taken, known_sizes) for item in result.items]
    node = result.proxy.node if kind is variables.TensorVariable else None
    if node is None or node.target is not operator.getitem or node.args[0] is not call:
        raise MustTrace("it returns something other than new tensors")
    value = value_of(node)
    tensor_metadata(value)
    if (
        storages(value) & taken
        or unbacked_symbols(value) - known_sizes
        or not statically_known_true(value.storage_offset() == 0)
        or any(statically_known_true(stride == 0) for stride in value.stride())
        or value.is_conj()
        or value.is_neg()
        or result.class_type is not torch.Tensor
        or result in tx.output.side_effects.store_attr_mutations
    ):
        raise MustTrace("it returns a view, a tensor with attributes, or a size computed from data")
    taken |= storages(value)
    return index_of(node)


def _emit(tx: InstructionTranslator, trace: _Trace, signature: CallSignature) -> VariableTracker:
    output = tx.output
    match = StructuralMatch(tx, trace.earlier_reads, trace.reads, Roots(signature.roots))
    match.adopt()
    operands = []
    for operand in trace.operands:
        if isinstance(operand.place, tuple):
            assert operand.source is not None
            operands.append(match.tensor(operand.source).node)
        elif isinstance(operand.place, int):
            operands.append(signature.tensors[operand.place])
        else:
            operands.append(operand.place)
    if _sharing(operands) != _sharing(operands_of(trace.call)):
        raise MustTrace("its tensors share memory in another way")

    for operand, node in zip(trace.operands, operands, strict=True):
        if operand.is_written:  # which makes Dynamo forget what item() returned for it
            torch.autograd.graph.increment_version(value_of(node))
    body = output.create_proxy("get_attr", trace.body, (), {})
    arguments = body, trace.body, *(Proxy(node, output.root_tracer) for node in operands)
    call = output.create_proxy("call_function", trace.call.target, arguments, {})
    if (options := trace.call.meta.get("custom", {}).get(OPTIONS)) is not None:
        annotate_call(call.node, options)
    values = list(value_of(trace.call))
    result = _build_result(tx, trace.result, call, values)
    call.node.meta["example_value"] = tuple(values)
    counters["compile_regions"]["reused_traces"] += 1
    return result


def _sharing(operands: Sequence[Node]) -> list[int]:
    first: dict[object, int] = {}
    keys = (next(iter(storages(value_of(node))), node) for node in operands)
    return [first.setdefault(key, position) for position, key in enumerate(keys)]


def _build_result(tx: InstructionTranslator, shape: Any, call: Proxy, values: list[Any]) -> Any:
    if shape is None:
        return variables.ConstantVariable.create(None)
    if isinstance(shape, tuple):
        kind, items = shape
        items = [_build_result(tx, item, call, values) for item in items]
        return kind(items, mutation_type=variables.base.ValueMutationNew())
    values[shape] = _fresh(tx, values[shape])
    proxy = tx.output.create_proxy("call_function", operator.getitem, (call, shape), {})
    return wrap_fx_proxy(tx, proxy, example_value=values[shape])


def _fresh(tx: InstructionTranslator, like: torch.Tensor) -> torch.Tensor:
    assert tx.fake_mode is not None
    with tx.fake_mode, torch._C.DisableTorchFunction():
        fresh = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        # A leaf that needs a gradient could not be updated in place.
        with torch.enable_grad():
            return fresh.copy_(like) if like.requires_grad else fresh

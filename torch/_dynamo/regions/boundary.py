"""Rewrites Dynamo's region calls into the form that the later stages assume.

Those stages need results that alias nothing and, under autograd, bodies that mutate no input.
Ordinary code does both, so the views and the writes move to the caller.
See Note [Life of a region].
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from typing import TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.aliases import move_aliases_out
from torch._higher_order_ops.regions.graphs import calls_by_body, operands_of
from torch._higher_order_ops.regions.info import region_info, update_info
from torch._higher_order_ops.regions.refusals import (
    CannotKeepRegion,
    internal_error,
    Refusal,
)
from torch._higher_order_ops.regions.surgery import set_outputs, splice, take_result
from torch._higher_order_ops.regions.verify import verify_boundaries
from torch.fx._analysis.splicing import replace_node
from torch.fx._analysis.values import (
    inputs_of,
    may_overlap,
    outputs_of,
    owner_of,
    storages,
    unbacked_symbols,
    value_of,
)
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .backend_settings import backend_setting
from .checkpoints import repeat_checkpoints_inside
from .frame import frame_regions
from .inlining import restart_inlined
from .lifting import lift_differing_floats
from .sharing import SharedBodies
from .traced_values import restore_values
from .trial_runs import examine_backward, needs_gradient, writes_and_effects


if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx import GraphModule, Node

    from ..symbolic_convert import InstructionTranslatorBase


@dataclasses.dataclass
class _Boundary:
    """One body with all of its calls, and what the passes have found so far."""

    body: GraphModule
    calls: list[Node]
    fake_mode: FakeTensorMode
    exporting: bool
    is_for_cpp: bool
    grad_enabled: bool
    trains: bool = False
    mutated: tuple[int, ...] = ()
    has_effects: bool = False
    requiring_grad: set[Node] = dataclasses.field(default_factory=set)

    @property
    def inputs(self) -> list[torch.Tensor | torch.SymInt]:
        return [value_of(node) for node in inputs_of(self.body)]

    @property
    def results(self) -> list[Node]:
        return self.body.graph.output_node().all_input_nodes


def normalize_region_boundaries(gm: GraphModule, tx: InstructionTranslatorBase) -> None:
    """Run the passes on each body, inner ones first. A refusal restarts the frame."""
    if not calls_by_body(gm):
        return
    fake_mode, strict_export = tx.fake_mode, tx.output.export
    if fake_mode is None:
        raise AssertionError("expected fake_mode to be set")
    exporting = strict_export or torch.compiler.is_exporting()
    is_for_cpp = exporting or backend_setting(tx.output, "cpp_wrapper")
    if not exporting:
        lift_differing_floats(gm, tx.output)
    shared = SharedBodies(fake_mode, exporting, strict_export)
    for body in calls_by_body(gm):
        _forget_traces(tx)
        info = region_info(body)
        if info.state is None or info.identity is None:
            continue  # made by graph deduplication, which keeps to the assumptions itself
        # Dissolving an earlier body may have added some.
        calls = calls_by_body(gm)[body]
        owners = set(map(owner_of, calls))
        boundary = _Boundary(
            body, calls, fake_mode, exporting, is_for_cpp, info.state.grad_enabled
        )
        try:
            _refuse_vmap_in_export(boundary)
            _remove_redundant_sizes(boundary)
            _restore_traced_values(boundary)
            _normalize(boundary)
            if boundary.calls:
                shared.add(body, calls)
        except Exception as error:
            cause = (
                error if isinstance(error, CannotKeepRegion) else internal_error(error)
            )
            restart_inlined(tx, frame_regions(tx).regions[info.identity], cause)
        for owner in owners:
            owner.recompile()
    _forget_traces(tx)
    if not exporting:
        repeat_checkpoints_inside(gm)
    verify_boundaries(gm)


def _forget_traces(tx: InstructionTranslatorBase) -> None:
    """Drop what running a region, as tracing cond or a trial does, has cached of it too early."""
    tx.output.tracing_context.hop_dispatch_set_cache = (
        torch._guards.HopDispatchSetCache()
    )


def normalize_piece(piece: GraphModule, call: Node, fake_mode: FakeTensorMode) -> None:
    """Do the same for a piece that was cut from a body, or inline it if it is refused."""
    state = region_info(piece).state
    if state is None:
        raise AssertionError("expected state to be set")
    boundary = _Boundary(piece, [call], fake_mode, False, False, state.grad_enabled)
    boundary.trains = boundary.grad_enabled and any(
        map(needs_gradient, boundary.inputs)
    )
    try:
        _normalize(boundary)
    except CannotKeepRegion:
        splice(call, piece)


def _normalize(boundary: _Boundary) -> None:
    passes = (
        _refuse_unsupported_inputs,
        _find_writes_and_effects,
        _refuse_unsupported_writes,
        _move_views_to_callers,
        _refuse_hidden_sizes,
        _refuse_unsupported_results,
        _move_writes_to_callers,
        _dissolve_if_empty,
        _ensure_a_tensor_result,
        _detach_unused_operands,
        _publish_mutations,
    )
    for run_pass in passes:
        if boundary.calls:
            run_pass(boundary)


def _refuse_vmap_in_export(boundary: _Boundary) -> None:
    nodes = boundary.body.graph.nodes
    if boundary.exporting and any(
        "_vmap_increment" in str(node.target) for node in nodes
    ):
        raise CannotKeepRegion(Refusal.EXPORTS_VMAP)


def _remove_redundant_sizes(boundary: _Boundary) -> None:
    """Remove size inputs that are constant or duplicated, and sizes that nothing uses.

    Dynamo may learn that only after it has traced the body.
    """
    body, calls = boundary.body, boundary.calls
    placeholders = inputs_of(body)
    sizes = [
        i
        for i, node in enumerate(placeholders)
        if isinstance(value_of(node), torch.SymInt)
    ]
    # What each position gets in every call.
    given = {i: [str(value_of(operands_of(call)[i])) for call in calls] for i in sizes}
    for position in reversed(sizes):
        size = value_of(placeholders[position])
        first = next(i for i in sizes if given[i] == given[position])
        if size.node.expr.is_number or first != position:
            stand_in = int(size) if size.node.expr.is_number else placeholders[first]
            replace_node(placeholders[position], stand_in)
            for call in calls:
                call.args = call.args[: 2 + position] + call.args[3 + position :]
    _restate_sizes(body)
    for node in reversed(body.graph.nodes):
        # Which sizes Dynamo reads without using them depends on what earlier calls have read.
        is_size = isinstance(value_of(node), (torch.SymInt, torch.Size))
        is_needed = (
            node.op == "placeholder" or node.users or node.meta.get("unbacked_bindings")
        )
        if is_size and not is_needed:
            body.graph.erase_node(node)
    body.recompile()


def _restate_sizes(body: GraphModule) -> None:
    """Compute each size that is an input plus a constant in one way, however Dynamo came by it."""
    placeholders = inputs_of(body)
    sizes = [
        node for node in body.graph.nodes if isinstance(value_of(node), torch.SymInt)
    ]
    computed = [
        n
        for n in sizes
        if n.op != "placeholder" and not n.meta.get("unbacked_bindings")
    ]
    for given in (node for node in sizes if node.op == "placeholder"):
        offsets = {
            n: value_of(n).node.expr - value_of(given).node.expr for n in computed
        }
        for offset in sorted({int(x) for x in offsets.values() if x.is_Integer}):
            equal = [node for node in offsets if offsets[node] == offset]
            restated = given
            if offset:
                with body.graph.inserting_after(placeholders[-1]):
                    restated = body.graph.call_function(operator.add, (given, offset))
                restated.meta["example_value"] = value_of(equal[0])
            for node in equal:
                node.replace_all_uses_with(restated)
                computed.remove(node)


def _restore_traced_values(boundary: _Boundary) -> None:
    boundary.requiring_grad = restore_values(boundary.body)
    boundary.trains = boundary.grad_enabled and any(
        map(needs_gradient, boundary.inputs)
    )


def _refuse_unsupported_inputs(boundary: _Boundary) -> None:
    if any(isinstance(x, (torch.SymFloat, torch.SymBool)) for x in boundary.inputs):
        raise CannotKeepRegion(Refusal.TAKES_SYMBOLIC_SCALAR)
    # No trial run shows these two ops, and the caller's tensor would stay as it was.
    memory = storages(boundary.inputs)
    for node in boundary.body.graph.nodes:
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        if node.op in ("call_method", "call_function") and name in (
            "detach_",
            "requires_grad_",
        ):
            if storages([*map(value_of, node.all_input_nodes)]) & memory:
                raise CannotKeepRegion(Refusal.SWITCHES_GRADIENT)


def _find_writes_and_effects(boundary: _Boundary) -> None:
    boundary.mutated, boundary.has_effects = writes_and_effects(
        boundary.body, boundary.fake_mode
    )


def _refuse_unsupported_writes(boundary: _Boundary) -> None:
    for call, position in itertools.product(boundary.calls, boundary.mutated):
        operands = [value_of(operand) for operand in operands_of(call)]
        written = operands.pop(position)
        if any(may_overlap(written, operand) for operand in operands):
            raise CannotKeepRegion(Refusal.WRITES_OVERLAPPING_INPUT)
    if boundary.has_effects and (boundary.trains or boundary.mutated):
        raise CannotKeepRegion(Refusal.ORDERED_EFFECT)


def _refuse_hidden_sizes(boundary: _Boundary) -> None:
    """Refuse a size from data that the caller needs, and cannot read off a result."""
    results = [*map(value_of, boundary.results)]
    hidden = unbacked_symbols(results) - unbacked_symbols(boundary.inputs)
    if boundary.is_for_cpp:
        # Its calls pass only tensors, and under autograd any value may have to be saved.
        saved = [*map(value_of, boundary.body.graph.nodes)] if boundary.trains else []
        hidden |= unbacked_symbols(saved) - unbacked_symbols(boundary.inputs)
    else:
        sizes = [size for x in results for size in getattr(x, "shape", [x])]
        hidden -= {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
    if hidden:
        raise CannotKeepRegion(Refusal.SIZE_FROM_DATA)


def _under_other_grad_mode(boundary: _Boundary) -> set[Node]:
    enabled, found = boundary.grad_enabled, set()
    for node in boundary.body.graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            enabled = node.args[0]
        elif enabled != boundary.grad_enabled:
            found.add(node)
    return found


def _move_views_to_callers(boundary: _Boundary) -> None:
    switched = _under_other_grad_mode(boundary)

    def may_move(alias: Node) -> bool:
        value = value_of(alias)
        # Detached, then updated in place: making it again would not bring its history along.
        has_history = (
            alias in boundary.requiring_grad and not value._is_view() and value._version
        )
        # A function under allow_in_graph may do more than make the view that it returns.
        package = (getattr(alias.target, "__module__", None) or "torch").partition(".")[
            0
        ]
        is_known = package in ("torch", "_operator", "builtins", "einops")
        return is_known and alias not in switched and not has_history

    # A view that moves out may need another tensor, as expand_as does.
    for _ in range(2):
        move_aliases_out(boundary.body, boundary.calls, may_move)


def _refuse_unsupported_results(boundary: _Boundary) -> None:
    crossing = *boundary.inputs, *map(value_of, boundary.results)
    if any(
        isinstance(x, torch.Tensor) and (x.is_conj() or x.is_neg()) for x in crossing
    ):
        raise CannotKeepRegion(Refusal.LAZY_SIGN)
    visible = {
        *boundary.results,
        *(_under_other_grad_mode(boundary) if boundary.mutated else ()),
    }
    if not boundary.trains and boundary.requiring_grad & visible:
        raise CannotKeepRegion(Refusal.STARTS_GRADIENTS)


def _move_writes_to_callers(boundary: _Boundary) -> None:
    """Have the body update copies and return them, and the callers copy them in."""
    # An exported program may be trained later, and run_decompositions loses a body's writes.
    written = [boundary.inputs[position] for position in boundary.mutated]
    has_subclasses = any(map(is_traceable_wrapper_subclass, written))
    if not (written and (boundary.trains or boundary.exporting or has_subclasses)):
        return
    body, graph = boundary.body, boundary.body.graph
    placeholders, outputs = inputs_of(body), outputs_of(body)
    first = len(outputs)
    with graph.inserting_before(placeholders[-1].next), boundary.fake_mode:
        for position in boundary.mutated:
            original = placeholders[position]
            copy = graph.call_method("clone", (original,))
            copy.meta["example_value"] = value_of(original).clone()
            for user in [user for user in original.users if user is not copy]:
                user.replace_input_with(original, copy)
            outputs.append(copy)
    set_outputs(body, boundary.calls, outputs)
    for call in boundary.calls:
        with call.graph.inserting_before(call.next):
            for index, position in enumerate(boundary.mutated, first):
                _copy_back(boundary, call, index, position)
    boundary.mutated = ()


def _copy_back(boundary: _Boundary, call: Node, index: int, position: int) -> None:
    graph, operand = call.graph, operands_of(call)[position]
    example = value_of(operand)
    base = example if example._base is None else example._base
    # When an exported program runs, any of its inputs may need a gradient.
    may_need_one = boundary.exporting or needs_gradient(boundary.inputs[position])
    untracked = boundary.grad_enabled and (
        base.is_leaf if example.requires_grad else not may_need_one
    )
    result = take_result(call, index, operand)
    if untracked:
        graph.call_function(torch._C._set_grad_enabled, (False,))
    graph.call_method("copy_", (operand, result)).meta["example_value"] = example
    if untracked:
        graph.call_function(torch._C._set_grad_enabled, (True,))


def _returns_a_tensor(boundary: _Boundary) -> bool:
    return any(isinstance(value_of(node), torch.Tensor) for node in boundary.results)


def _dissolve_if_empty(boundary: _Boundary) -> None:
    """Inline a body of which only views and sizes are left. It has nothing to compile."""
    if not (_returns_a_tensor(boundary) or boundary.mutated):
        for call in boundary.calls:
            splice(call, boundary.body)
        boundary.calls = []


def _ensure_a_tensor_result(boundary: _Boundary) -> None:
    """Give a body that only writes a result, which a higher-order operator must have."""
    if not _returns_a_tensor(boundary):
        body = boundary.body
        written = inputs_of(body)[boundary.mutated[0]]
        with body.graph.inserting_before(body.graph.output_node()), boundary.fake_mode:
            dummy = body.graph.call_method("new_empty", (written, (0,)))
            dummy.meta["example_value"] = value_of(written).new_empty((0,))
        set_outputs(body, boundary.calls, [*outputs_of(body), dummy])


def _detach_unused_operands(boundary: _Boundary) -> None:
    """Detach the operands that get no gradient, or the backward of what made them would run."""
    unused = (
        examine_backward(boundary.body, boundary.fake_mode) if boundary.trains else []
    )
    for call, position in itertools.product(boundary.calls, unused):
        operand = operands_of(call)[position]
        with call.graph.inserting_before(call):
            detached = call.graph.call_method("detach", (operand,))
        detached.meta["example_value"] = value_of(operand).detach()
        call.update_arg(2 + position, detached)


def _publish_mutations(boundary: _Boundary) -> None:
    update_info(boundary.body, mutated_inputs=boundary.mutated)

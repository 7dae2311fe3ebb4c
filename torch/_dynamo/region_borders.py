"""Rewrites Dynamo's region calls into the form that the later stages assume.

Those stages need outputs that alias nothing and, under autograd, bodies that mutate no input.
Ordinary code does both, so the views and the writes move to the caller.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.region_autograd import restored
from torch._higher_order_ops.region_graphs import (
    CannotKeepRegion,
    calls_by_body,
    may_overlap,
    move_aliases_out,
    replace_node,
    retarget,
    set_outputs,
    splice,
    storages,
    take_result,
    unbacked_symbols,
    value_of,
)
from torch._higher_order_ops.region_options import MUTATED, NAME
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import region_examples
from .region_tracing import STATE, first_line, restart_inlined
from .utils import _disable_saved_tensors_hooks_during_tracing

_GRADIENT_SWITCHES = "detach_", "requires_grad_"


def settle_borders(gm: GraphModule, tx: Any) -> None:
    fake_mode, strict_export = tx.fake_mode, tx.output.export
    exporting = strict_export or torch.compiler.is_exporting()
    settled: dict[GraphModule, str] = {}  # with their identifiers
    # Tracing cond or a loop runs the regions in it, which caches them with the borders they had.
    tx.output.tracing_context.hop_dispatch_set_cache = torch._guards.HopDispatchSetCache()
    for body in calls_by_body(gm):
        if STATE not in body.meta:
            continue  # made by graph deduplication, which keeps to the assumptions itself
        calls = calls_by_body(gm)[body]  # inlining an earlier body may have added some
        owners = {call.graph.owning_module for call in calls}
        try:
            if exporting and any("_vmap_increment" in str(n.target) for n in body.graph.nodes):
                raise CannotKeepRegion("it uses vmap, and is being exported")
            _drop_needless_sizes(body, calls)
            if _settle(body, calls, fake_mode, exporting):
                twins = (other for other in settled if _same(other, body, fake_mode, exporting))
                twin = next(twins, body)
                identifier = settled.setdefault(twin, calls[0].args[1])
                if exporting and not strict_export and len(calls) == 1:
                    # Each call is then compiled on its own, and all would be "subgraph_0".
                    identifier = f"subgraph_{_digest(twin)}"
                for call in calls if identifier != calls[0].args[1] else ():
                    retarget(call, twin, identifier)
        except CannotKeepRegion as cause:
            restart_inlined(tx, body.meta[NAME], str(cause))
        for owner in owners:
            owner.recompile()


def _drop_needless_sizes(body: GraphModule, calls: Sequence[Node]) -> None:
    """A size can turn out to be static, or equal to another, after it became a body's input."""
    placeholders = body.graph.find_nodes(op="placeholder")
    sizes = [i for i, node in enumerate(placeholders) if isinstance(value_of(node), torch.SymInt)]
    # What each position gets in every call.
    given = {i: [str(value_of(call.args[2 + i])) for call in calls] for i in sizes}
    for position in reversed(sizes):
        size = value_of(placeholders[position])
        first = next(i for i in sizes if given[i] == given[position])
        if size.node.expr.is_number or first != position:
            stand_in = int(size) if size.node.expr.is_number else placeholders[first]
            replace_node(placeholders[position], stand_in)
            for call in calls:
                call.args = call.args[: 2 + position] + call.args[3 + position :]
    for node in reversed(body.graph.nodes):
        # Which sizes Dynamo reads without using them depends on what earlier calls have read.
        is_size = (
            isinstance(value_of(node), (torch.SymInt, torch.Size)) and node.op != "placeholder"
        )
        if is_size and not node.users and not node.meta.get("unbacked_bindings"):
            body.graph.erase_node(node)
    body.recompile()


def _same(a: GraphModule, b: GraphModule, fake_mode: Any, exporting: bool) -> bool:
    from .variables.higher_order_ops import are_same_graph_modules

    if a.meta[NAME] != b.meta[NAME]:
        return False
    equations = []
    with contextlib.ExitStack() as stack:
        for x, y in zip(*(gm.graph.find_nodes(op="placeholder") for gm in (a, b)), strict=False):
            (kind, sizes), (other, others) = (_layout(value_of(n), exporting) for n in (x, y))
            pairs = list(zip(sizes, others, strict=False))
            if kind == other and all(_may_equate(*pair, exporting) for pair in pairs):
                equations += pairs
                stack.callback(y.meta.update, example_value=value_of(y))
                y.meta["example_value"] = value_of(x)
        same = are_same_graph_modules(a.meta[NAME], a, b, fake_mode)
    # Guards, so that caches that grow in step, each with a symbol of its own, share a body.
    return same and all(bool(left == right) for left, right in equations)


def _layout(value: Any, exporting: bool) -> tuple[object, list[Any]]:
    """What must be equal for two inputs to be interchangeable: all but the sizes, and those."""
    if isinstance(value, torch.SymInt):
        return torch.SymInt, [value]
    is_plain = isinstance(value, torch.Tensor) and not is_traceable_wrapper_subclass(value)
    if not is_plain or value.layout != torch.strided:
        return id(value), []
    # An exported program does not say which gradients are wanted.
    flags = value.requires_grad and not exporting, value.is_conj(), value.is_neg()
    sizes = [*value.shape, *value.stride(), value.storage_offset()]
    return (value.dtype, value.device, value.ndim, value.is_inference(), flags), sizes


def _may_equate(a: Any, b: Any, exporting: bool) -> bool:
    if statically_known_true(a == b):
        return True
    if exporting or is_concrete_int(a) or is_concrete_int(b):
        return False
    return a.node.hint is not None and a.node.hint == b.node.hint


def _digest(body: GraphModule) -> str:
    examples = [value_of(node) for node in body.graph.find_nodes(op="placeholder")]
    layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in examples if torch.is_tensor(x)]
    code = [module.code for module in body.modules() if isinstance(module, GraphModule)]
    return hashlib.sha256(repr((code, layouts, body.meta)).encode()).hexdigest()[:8]


def _settle(body: GraphModule, calls: Sequence[Node], fake_mode: Any, exporting: bool) -> bool:
    """False if nothing is left of the region."""
    tracked = region_examples.recall(body)
    placeholders = body.graph.find_nodes(op="placeholder")
    if any(isinstance(value_of(node), (torch.SymFloat, torch.SymBool)) for node in placeholders):
        raise CannotKeepRegion("it takes a symbolic float or bool; pass a tensor instead")
    if _switches_an_inputs_gradient(body):
        raise CannotKeepRegion("it calls detach_ or requires_grad_ on an input")
    mutated, has_effects = _writes_and_effects(body, fake_mode)
    for call in calls:
        operands = [value_of(operand) for operand in call.args[2:]]
        for position in mutated:
            if any(
                may_overlap(operands[position], x) for i, x in enumerate(operands) if i != position
            ):
                raise CannotKeepRegion("it writes to an input that overlaps another of its inputs")
    grad_enabled = body.meta[STATE][-1]
    examples = [value_of(node) for node in placeholders]
    trains = grad_enabled and any(map(_needs_gradient, examples))
    if has_effects and (trains or mutated):
        raise CannotKeepRegion("it has an ordered effect, and also trains or writes to an input")
    # Under autograd, intermediates leave the region too, to be saved.
    leaving = body.graph.nodes if trains else body.graph.output_node().all_input_nodes
    if unbacked_symbols([*map(value_of, leaving)]) - unbacked_symbols(examples):
        raise CannotKeepRegion("a size that it computes from data is needed outside it")
    switched = set(_under_other_grad_mode(body, grad_enabled))

    def may_move(alias: Node) -> bool:
        value = value_of(alias)
        # Detached, then updated in place: making it again would not bring its history along.
        has_own_history = alias in tracked and not value._is_view() and value._version
        return alias not in switched and _is_torchs_own(alias) and not has_own_history

    for _ in range(2):  # a view that moves out may need another tensor, as expand_as does
        move_aliases_out(body, calls, may_move)
    results = body.graph.output_node().all_input_nodes
    crossing = filter(torch.is_tensor, (*examples, *map(value_of, results)))
    if any(x.is_conj() or x.is_neg() for x in crossing):
        raise CannotKeepRegion("it takes or returns a lazily conjugated or negated tensor")
    if not trains and tracked.intersection([*results, *(switched if mutated else ())]):
        raise CannotKeepRegion("it starts to record gradients that its caller does not")

    # An exported program may be trained later, and run_decompositions loses a body's writes.
    if mutated and (trains or exporting or any(map(is_traceable_wrapper_subclass, examples))):
        _move_writes_out(body, calls, mutated, exporting)
        mutated = ()
    if not any(isinstance(value_of(n), torch.Tensor) for n in body.graph.output_node().args[0]):
        if not mutated:  # all that is left is views and sizes, with nothing to compile
            for call in calls:
                splice(call, body)
            return False
        _add_dummy_output(body, calls, placeholders[mutated[0]], fake_mode)
    if trains:
        _detach_operands(calls, _without_gradient(body, fake_mode))
    body.meta[MUTATED] = mutated
    return True


def _switches_an_inputs_gradient(body: GraphModule) -> bool:
    """No trial run shows it, and the caller's tensor would stay as it was."""
    inputs = storages([*map(value_of, body.graph.find_nodes(op="placeholder"))])
    return any(
        str(getattr(node.target, "__name__", node.target)).partition(".")[0] in _GRADIENT_SWITCHES
        and storages([*map(value_of, node.all_input_nodes)]) & inputs
        for node in body.graph.nodes
        if node.op in ("call_method", "call_function")
    )


def _is_torchs_own(node: Node) -> bool:
    """A function under ``allow_in_graph`` may do more than make the view that it returns."""
    module = getattr(node.target, "__module__", None) or "torch"
    return module.partition(".")[0] in ("torch", "_operator", "builtins", "einops")


@contextlib.contextmanager
def _running(body: GraphModule, fake_mode: Any) -> Iterator[None]:
    """For a trial run of the body on fakes."""
    with (
        fake_mode,
        fake_mode.shape_env.ignore_fresh_unbacked_symbols(),
        enable_python_dispatcher(),
        _disable_saved_tensors_hooks_during_tracing(),
        restored(body.meta[STATE]),
    ):
        yield


def _writes_and_effects(body: GraphModule, fake_mode: Any) -> tuple[tuple[int, ...], bool]:
    """The inputs that it writes to, and whether it has an op with an effect token.

    By functionalizing: version counters miss batch norm, Triton kernels and some custom ops.
    """
    from torch._functorch._aot_autograd import functional_utils

    with _running(body, fake_mode):
        examples = [value_of(node) for node in body.graph.find_nodes(op="placeholder")]
        examples = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
        with (
            torch._C._ExcludeDispatchKeyGuard(
                torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
            ),
            FunctionalTensorMode(_allow_token_discovery=True) as mode,
        ):
            inputs = [functional_utils.to_fun(example) for example in examples]
            try:
                body(*inputs)
            except Exception as error:
                raise CannotKeepRegion(f"it cannot run on its own ({first_line(error)})") from error
            tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
            for position, tensor in tensors.items():
                functional_utils.sync_functional_tensor(tensor)
                if functional_utils.has_metadata_mutation(
                    tensor, examples[position], check_only_storage_mutation=False
                ):
                    raise CannotKeepRegion("it changes the shape or the storage of an input")
            written = (i for i, x in tensors.items() if functional_utils.has_data_mutation(x))
            return tuple(written), bool(mode._tokens)


def _without_gradient(body: GraphModule, fake_mode: Any) -> list[int]:
    """The inputs that ask for a gradient, though no result passes one back to them."""
    with _running(body, fake_mode), torch.enable_grad():
        inputs = [
            x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
            for x in map(value_of, body.graph.find_nodes(op="placeholder"))
        ]
        results = body(*inputs)
    reached = {getattr(result, "grad_fn", None) for result in results}
    pending = list(reached)
    while pending:
        earlier = {step for step, _ in getattr(pending.pop(), "next_functions", ())} - reached
        reached |= earlier
        pending.extend(earlier)
    leaves = {id(getattr(step, "variable", None)) for step in reached}
    return [i for i, x in enumerate(inputs) if _needs_gradient(x) and id(x) not in leaves]


def _needs_gradient(value: object) -> bool:
    return getattr(value, "requires_grad", False)


def _detach_operands(calls: Sequence[Node], positions: Sequence[int]) -> None:
    """Or the backward of whatever made them would run, on gradients that are None."""
    for call, position in itertools.product(calls, positions):
        operand = call.args[2 + position]
        with call.graph.inserting_before(call):
            detached = call.graph.call_method("detach", (operand,))
        detached.meta["example_value"] = value_of(operand).detach()
        call.update_arg(2 + position, detached)


def _under_other_grad_mode(body: GraphModule, at_entry: bool) -> Iterator[Node]:
    enabled = at_entry
    for node in body.graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            enabled = node.args[0]
        elif enabled != at_entry:
            yield node


def _like(node: Node, example: Node) -> Node:
    node.meta["example_value"] = value_of(example)
    return node


def _move_writes_out(
    body: GraphModule, calls: Sequence[Node], mutated: Sequence[int], exporting: bool
) -> None:
    """The body updates copies and returns them, and the caller copies them in."""
    graph, outputs = body.graph, list(body.graph.output_node().args[0])
    placeholders, first = graph.find_nodes(op="placeholder"), len(outputs)
    grad_enabled = body.meta[STATE][-1]
    with graph.inserting_before(placeholders[-1].next):
        for position in mutated:
            original = placeholders[position]
            copy = _like(graph.call_method("clone", (original,)), original)
            original.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
            outputs.append(copy)
    set_outputs(body, calls, outputs)
    for call in calls:
        graph = call.graph
        with graph.inserting_before(call.next):
            for index, position in enumerate(mutated, first):
                operand = call.args[2 + position]
                example = value_of(operand)
                base = example if example._base is None else example._base
                # When an exported program runs, any of its inputs may need a gradient.
                may_need_one = exporting or value_of(placeholders[position]).requires_grad
                untracked = base.is_leaf if example.requires_grad else not may_need_one
                untracked &= grad_enabled
                result = take_result(call, index, operand)
                if untracked:
                    graph.call_function(torch._C._set_grad_enabled, (False,))
                _like(graph.call_method("copy_", (operand, result)), operand)
                if untracked:
                    graph.call_function(torch._C._set_grad_enabled, (True,))


def _add_dummy_output(body: GraphModule, calls: Sequence[Node], like: Node, fake_mode: Any) -> None:
    """A higher-order operator must return something."""
    with body.graph.inserting_before(body.graph.output_node()), fake_mode:
        dummy = body.graph.call_method("new_empty", (like, (0,)))
        dummy.meta["example_value"] = value_of(like).new_empty((0,))
    set_outputs(body, calls, [*body.graph.output_node().args[0], dummy])  # type: ignore[misc]

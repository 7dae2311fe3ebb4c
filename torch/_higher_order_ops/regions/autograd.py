"""Steps of ``invoke_subgraph``'s autograd function. See Note [Life of a region]."""

from __future__ import annotations

import functools
import weakref
from typing import Any, TYPE_CHECKING

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule
from torch.fx._analysis.functional import run_with_writes_last
from torch.utils._python_dispatch import (
    is_traceable_wrapper_subclass,
    transform_subclass,
)

from .ambient import AmbientState, autocast_state
from .functional import with_node_meta
from .graphs import calls_by_body
from .info import region_info, settings_in_force, unwrapped_body
from .refusals import CannotKeepRegion, Refusal


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence


# In the identifier of a backward, this comes before the results that it has no gradient for.
WITHOUT = "_without"
_variants: weakref.WeakKeyDictionary[Any, dict[str, dict[object, int]]] = (
    weakref.WeakKeyDictionary()
)


def snapshots(operands: Sequence[Any]) -> list[Any]:
    """Return the operands' present values, which the caller may go on to update in place.

    Backward is traced from all operands, though it may need few of them.
    """

    def snapshot(value: Any) -> Any:
        if is_traceable_wrapper_subclass(value):
            return transform_subclass(value, lambda _, inner: snapshot(inner))
        if isinstance(value, FunctionalTensor):
            torch._sync(value)
            return FunctionalTensor.to_functional(
                torch._from_functional_tensor(value.elem)
            )
        return value

    copies = [snapshot(operand) for operand in operands]
    for operand, copy in zip(operands, copies, strict=True):
        if copy is not operand:
            copy.requires_grad_(operand.requires_grad)
    return copies


def unviewed(outputs: Sequence[Any]) -> tuple[Any, ...]:
    """Detach the outputs that are views, or autograd would refuse to update them in place."""
    return tuple(
        x.detach() if torch.is_tensor(x) and x._is_view() else x for x in outputs
    )


def joint_of(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the function that runs a body's forward and backward, for tracing."""
    body = getattr(forward, "subgraph", forward)

    def decorate(joint: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(joint)
        def run(*args: Any) -> Any:
            with settings_in_force(body):
                return joint(*args)

        # Inner regions need ``snapshots``, which take functionalization.
        is_nested = isinstance(body, GraphModule) and calls_by_body(body)
        return functools.partial(run_with_writes_last, run) if is_nested else run

    return decorate


def dense(tangent: torch.Tensor) -> torch.Tensor:
    """Give every call's tangent the same layout, so that one backward serves them all."""
    # Imported here because it loads sympy, and `import torch` loads this file.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if tangent.is_conj() or tangent.is_neg():
        tangent = tangent.clone()
    layout = suggest_memory_format(tangent)
    if statically_known_true(tangent.storage_offset() == 0):
        return tangent.contiguous(memory_format=layout)
    return tangent.clone(memory_format=layout)


def identifier_for_gradients(identifier: str, operands: Sequence[Any]) -> str:
    """Return an identifier that only calls that need the same gradients share.

    Traced graphs are cached by identifier, and an exported graph has one for all calls of a body.
    """
    context = torch._guards.TracingContext.try_get()
    if context is None:
        return identifier
    needs = tuple(getattr(operand, "requires_grad", False) for operand in operands)
    seen = _variants.setdefault(context, {}).setdefault(identifier, {})
    index = seen.setdefault(needs, len(seen))
    return f"{identifier}_v{index}" if index else identifier


def steps_behind(last: Iterable[Any]) -> set[Any]:
    """Return these nodes of an autograd graph, and all that they pass gradients to."""
    reached = set(filter(None, last))
    pending = list(reached)
    while pending:
        earlier = {step for step, _ in pending.pop().next_functions if step} - reached
        reached |= earlier
        pending += earlier
    return reached


def is_custom_step(step: Any) -> bool:
    """Return whether a node of an autograd graph runs a backward that is not torch's own."""
    if isinstance(step, torch.autograd.function.BackwardCFunction):
        return not hasattr(step, "_output_metadata")  # which a region's has
    return "CppNode" in step.name()


def unused_results(ctx: Any, tangents: Sequence[Any]) -> list[int]:
    """Return the positions of the differentiable results that no gradient reaches.

    A call is one node, so it cannot tell a result that is not used from one whose gradient is None,
    and autograd also runs what only feeds such results. Torch's own nodes do nothing in either
    case. A custom one runs on zeros in the second, so there the difference shows.
    """

    def refuse_if_unused(gradients: Sequence[Any]) -> None:
        if all(gradient is None for gradient in gradients):
            raise CannotKeepRegion(Refusal.UNUSED_RESULT)

    known = ctx._output_metadata
    ignored = known.indexes_with_no_grad | known.indexes_with_symint
    unused = [i for i, x in enumerate(tangents) if x is None and i not in ignored]
    if unused and region_info(unwrapped_body(ctx._subgraph)).has_custom_backward:
        raise CannotKeepRegion(Refusal.UNUSED_RESULT)
    if unused and not ctx.metadata.get("is_watched"):
        for step in steps_behind([ctx]):
            step.metadata["is_watched"] = True
            if is_custom_step(step):
                step.register_prehook(refuse_if_unused)
    return unused


def identifier_without(identifier: str, unused: Sequence[int]) -> str:
    """Return an identifier that only the backwards of calls with these unused results share."""
    return identifier + "".join(f"{WITHOUT}{index}" for index in unused)


def as_in_forward(
    body: Callable[..., Any], state: AmbientState, unused: Sequence[int]
) -> Callable[..., Any]:
    """Wrap the body for tracing its joint graph, whose forward half alone runs under the state."""
    backward = autocast_state()

    def forward(*args: Any) -> Any:
        with state.restored():
            outputs = with_node_meta(body)(*args)
        for device, enabled, _ in backward:
            torch.set_autocast_enabled(device, enabled)
        return tuple(x.detach() if i in unused else x for i, x in enumerate(outputs))

    forward.subgraph = body  # type: ignore[attr-defined]
    return forward

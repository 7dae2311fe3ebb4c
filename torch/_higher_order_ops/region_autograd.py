"""Steps of ``invoke_subgraph``'s autograd function."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from .region_functional import run_with_writes_last, with_node_meta
from .region_graphs import calls_by_body

_variants: weakref.WeakKeyDictionary[Any, dict[str, dict[object, int]]] = (
    weakref.WeakKeyDictionary()
)


def snapshots(operands: Sequence[Any]) -> list[Any]:
    """The operands' present values, which the caller may go on to update in place.

    Backward is traced from all operands, though it may need few of them.
    """

    def snapshot(value: Any) -> Any:
        if is_traceable_wrapper_subclass(value):
            return transform_subclass(value, lambda _, inner: snapshot(inner))
        if isinstance(value, FunctionalTensor):
            torch._sync(value)
            return FunctionalTensor.to_functional(torch._from_functional_tensor(value.elem))
        return value

    copies = [snapshot(operand) for operand in operands]
    for operand, copy in zip(operands, copies, strict=True):
        if copy is not operand:
            copy.requires_grad_(operand.requires_grad)
    return copies


def unviewed(outputs: Sequence[Any]) -> tuple[Any, ...]:
    """Autograd would refuse to update a view in place, though nothing else shares its base."""
    return tuple(x.detach() if torch.is_tensor(x) and x._is_view() else x for x in outputs)


def functional_if_nested(forward: Any) -> Callable[..., Any]:
    """Decorates its joint: inner regions need ``snapshots``, which take functionalization."""
    body = getattr(forward, "subgraph", forward)
    if isinstance(body, GraphModule) and calls_by_body(body):
        return lambda joint: functools.partial(run_with_writes_last, joint)
    return lambda joint: joint


def dense(tangent: torch.Tensor) -> torch.Tensor:
    """One layout for every call's tangent, so that one backward serves them all."""
    # Imported here because it loads sympy, and `import torch` loads this file.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if tangent.is_conj() or tangent.is_neg():
        tangent = tangent.clone()
    layout = suggest_memory_format(tangent)
    if statically_known_true(tangent.storage_offset() == 0):
        return tangent.contiguous(memory_format=layout)
    return tangent.clone(memory_format=layout)


def variant(identifier: str, operands: Sequence[Any]) -> str:
    """The caches of traced graphs go by identifier, but an exported graph has one for calls that
    need different gradients."""
    context = torch._guards.TracingContext.try_get()
    if context is None:
        return identifier
    needs = tuple(getattr(operand, "requires_grad", False) for operand in operands)
    seen = _variants.setdefault(context, {}).setdefault(identifier, {})
    index = seen.setdefault(needs, len(seen))
    return f"{identifier}_v{index}" if index else identifier


def autocast_state() -> tuple[tuple[str, bool, torch.dtype], ...]:
    return tuple(
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in torch._C._autocast_supported_devices()
    )


def ambient_state() -> tuple[Any, ...]:
    """What changes the operators that a body runs, without showing in Dynamo's graph of it."""
    from torch.nn.attention import _cur_sdpa_kernel_backends

    return (
        autocast_state(),
        tuple(backend.name for backend in _cur_sdpa_kernel_backends(with_priority=True)),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_grad_enabled(),
    )


@contextlib.contextmanager
def restored(state: tuple[Any, ...]) -> Iterator[None]:
    """All of an ``ambient_state`` but the grad mode, which is put back after the block."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def enter(autocast: Any, dtype: torch.dtype) -> None:
        torch.set_default_dtype(dtype)
        for device, enabled, low_precision in autocast:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, low_precision)

    autocast, attention, dtype, *_ = state
    before = autocast_state(), torch.get_default_dtype()
    enter(autocast, dtype)
    try:
        with sdpa_kernel([getattr(SDPBackend, name) for name in attention], set_priority=True):
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
    finally:
        enter(*before)


def as_in_forward(body: Any, state: tuple[Any, ...]) -> Callable[..., Any]:
    """The body, for tracing its joint graph: only its forward half runs under that state."""
    backward = autocast_state()

    def forward(*args: Any) -> Any:
        with restored(state):
            outputs = with_node_meta(body)(*args)
        for device, enabled, _ in backward:
            torch.set_autocast_enabled(device, enabled)
        return outputs

    forward.subgraph = body  # type: ignore[attr-defined]
    return forward

"""Tensor subclasses at a region's boundary: below autograd, the tensors that they wrap cross it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._C import DispatchKey
from torch._guards import detect_fake_mode
from torch.fx._analysis.effects import graph_writes
from torch.fx._analysis.functional import run_with_writes_last
from torch.fx._analysis.values import inputs_of, storages, value_of
from torch.utils._python_dispatch import (
    is_traceable_wrapper_subclass,
    transform_subclass,
)

from ..utils import _from_fun, _maybe_reenter_make_fx, materialize_as_graph
from .functional import with_node_meta
from .info import inherit_info, update_info
from .tensor_metadata import subclass_metadata


if TYPE_CHECKING:
    from torch._ops import HigherOrderOperator
    from torch.fx import GraphModule


Rebuild = Callable[[Iterator[Any]], list[Any]]

# For a graph on plain tensors, how to wrap its outputs again.
_rebuilders: weakref.WeakKeyDictionary[GraphModule, Rebuild] = (
    weakref.WeakKeyDictionary()
)
_plain_bodies: weakref.WeakKeyDictionary[Any, GraphModule] = weakref.WeakKeyDictionary()
_metadata_seen: weakref.WeakKeyDictionary[Any, list[object]] = (
    weakref.WeakKeyDictionary()
)


def example(value: Any) -> Any:
    """Return a new fake like the value, outside functionalization."""
    if not is_traceable_wrapper_subclass(value):
        return _from_fun(value)
    copy = transform_subclass(value, lambda _, inner: example(inner))
    return copy.requires_grad_(cast("torch.Tensor", value).requires_grad)


def must_unwrap(operands: Sequence[Any]) -> bool:
    if not any(map(is_traceable_wrapper_subclass, operands)):
        return False
    return (
        not torch.is_grad_enabled()
        or torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradOther)
        or not any(getattr(operand, "requires_grad", False) for operand in operands)
        or detect_fake_mode(operands) is None
    )


def call_unwrapped(
    hop: HigherOrderOperator, body: Any, identifier: str, operands: Sequence[Any]
) -> Any:
    flat, _ = _flatten(operands)
    if detect_fake_mode(flat) is None:
        return body(*operands)
    if body not in _rebuilders:
        if body not in _plain_bodies:
            with torch.no_grad():
                plain = _trace(
                    lambda fn, args: materialize_as_graph(fn, tuple(args)),
                    body,
                    operands,
                )
            inherit_info(plain, body, same_signature=False)
            update_info(plain, mutated_inputs=_written_inputs(plain))
            _plain_bodies[body] = plain
        body = _plain_bodies[body]
    return tuple(_rebuilders[body](iter(hop(body, identifier, *flat))))


def _written_inputs(gm: GraphModule) -> tuple[int, ...]:
    written = graph_writes(gm)
    return (
        *(i for i, x in enumerate(inputs_of(gm)) if storages(value_of(x)) & written),
    )


def tangents_key(subgraph: object, tangents: Sequence[torch.Tensor]) -> int:
    """Return a key that is equal for tangents that wrap alike, and so may share a backward graph.

    It is a number, because what a subclass says about itself need not be hashable.
    """
    metadata, seen = (
        [*map(subclass_metadata, tangents)],
        _metadata_seen.setdefault(subgraph, []),
    )
    if metadata not in seen:
        seen.append(metadata)
    return seen.index(metadata)


def make_fx_unwrapped(
    fn: Callable[..., Any], **options: Any
) -> Callable[..., GraphModule]:
    def trace(fn: Callable[..., Any], args: Sequence[Any]) -> GraphModule:
        return _maybe_reenter_make_fx(fn, **options)(*args)

    def run(*args: Any) -> GraphModule:
        has_subclasses = any(map(is_traceable_wrapper_subclass, args))
        return _trace(trace, fn, args) if has_subclasses else trace(fn, args)

    return run


def _trace(
    trace: Callable[..., GraphModule], fn: Any, operands: Sequence[Any]
) -> GraphModule:
    flat, rebuild_operands = _flatten(operands, track_grad=torch.is_grad_enabled())
    rebuilders = []
    functionalizes = getattr(fn, "func", None) is run_with_writes_last
    if functionalizes:
        # Functionalize the plain tensors, as happens outside a region.
        (fn,) = fn.args

    def on_plain_tensors(*inner: Any) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            # A subclass made from one that needs a gradient would be detached in place.
            inner = tuple(
                x.detach() if getattr(x, "requires_grad", False) else x for x in inner
            )
        outputs, rebuild = _flatten(with_node_meta(fn)(*rebuild_operands(iter(inner))))
        rebuilders.append(rebuild)
        return tuple(outputs)

    functional = functools.partial(run_with_writes_last, on_plain_tensors)
    gm = trace(functional if functionalizes else on_plain_tensors, flat)
    _rebuilders[gm] = rebuilders[0]
    return gm


def _flatten(
    values: Sequence[Any], track_grad: bool = False
) -> tuple[list[Any], Rebuild]:
    flat: list[Any] = []
    builders: list[Callable[[Iterator[Any]], Any]] = []
    for value in values:
        if is_traceable_wrapper_subclass(value):
            inner, build = _unwrap(
                value, track_grad and cast("torch.Tensor", value).requires_grad
            )
            flat.extend(inner)
            builders.append(build)
        else:
            flat.append(value)
            builders.append(next)
    return flat, lambda items: [build(items) for build in builders]


def _unwrap(
    value: Any, needs_grad: bool
) -> tuple[list[Any], Callable[[Iterator[Any]], Any]]:
    """Return a subclass's plain tensors, and a function that wraps others like them.

    AOTAutograd's ``subclass_utils`` would also pass on sizes and, from 2.16 on, opaque
    parts, neither of which a body that was traced already has inputs for.
    """
    names, context = value.__tensor_flatten__()
    others = {name: getattr(value, name) for name in names}
    # Other parts, such as a DTensor's mesh, are the same for all calls of a body.
    tensor_names = [name for name in names if torch.is_tensor(others[name])]
    flat, rebuild = _flatten([others.pop(name) for name in tensor_names])
    cls, size, stride = type(value), value.size(), value.stride()

    def wrap(items: Iterator[Any]) -> torch.Tensor:
        inner = dict(zip(tensor_names, rebuild(items), strict=True), **others)
        return cls.__tensor_unflatten__(inner, context, size, stride).requires_grad_(
            needs_grad
        )

    return flat, wrap

"""Tells quickly whether a model is as it was. See Note [Settled guards]."""

from __future__ import annotations

import copy
import functools
import gc
import weakref
from operator import getitem
from typing import Any, TYPE_CHECKING

import torch
from torch._C._dynamo.guards import dict_version

from ..utils import counters
from .plan import is_module
from .words import reader, REFERENCES, tensor_layout, TYPE, VERSION


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from .plan import Lookup

_MOST_MODELS = 256  # that one graph serves
# Taking a snapshot costs about ten checks, so a model that keeps changing gets few.
_MOST_MISSES, _CALLS_BETWEEN_RETRIES = 4, 256

_UNCHANGING = torch.Tensor, torch.dtype, int, float, str, type(None)

_all: weakref.WeakSet[Snapshots] = weakref.WeakSet()


@functools.cache
def can_take_snapshots() -> bool:
    if is_known := tensor_layout() is not None:
        gc.callbacks.append(_let_go_of_cycles)
    return is_known


def _let_go_of_cycles(phase: str, info: dict[str, int]) -> None:
    """A dict that a snapshot holds may refer to the model, which could then never be collected."""
    if phase == "start" and info["generation"] == 2:
        for snapshots in list(_all):
            snapshots.by_roots.clear()


class _Snapshot:
    """It holds dicts, but no module or tensor, and is dropped when any of the modules goes."""

    def __init__(
        self, steps: list[Lookup], roots: Sequence[Any], drop: Callable[..., None]
    ):
        values: list[Any] = []
        remaining = iter(roots)
        for step in steps:
            if step.owner is None:
                values.append(next(remaining))
            else:
                owner = values[step.owner]
                values.append((owner if type(owner) is dict else vars(owner))[step.key])
            if type(values[-1]) is not step.kind:
                raise LookupError(step.key)
        modules = [x for x in values if is_module(type(x))]
        self._modules = [weakref.ref(module, drop) for module in modules]
        self._dicts = [*map(vars, modules), *(x for x in values if type(x) is dict)]
        stage = [id(x) + VERSION for x in self._dicts] + [id(x) + TYPE for x in modules]
        # A module that gets another __dict__ lets go of this one.
        stage += [id(vars(x)) + REFERENCES for x in modules]
        self._readers: list[Callable[[], object]] = [reader(stage), _dispatch_state]
        self._add_tensors(steps, values)

    def _add_tensors(self, steps: list[Lookup], values: list[Any]) -> None:
        """Add readers, each of memory that lives as long as those before it find no change."""
        layout: Any = tensor_layout()
        found = [
            (values[step.owner], step.key, x)
            for step, x in zip(steps, values, strict=True)
            if step.owner is not None and isinstance(x, torch.Tensor)
        ]
        inner = [x for owner, _, x in found if torch.is_tensor(owner)]
        outer = [entry for entry in found if not torch.is_tensor(entry[0])]
        if any(map(_is_wrapper, inner)):
            raise LookupError("a wrapper holds another")
        self._readers += map(reader, layout.stages([x for *_, x in outer]))
        if wrappers := [entry for entry in outer if _is_wrapper(entry[2])]:
            owners = [x if type(x) is dict else vars(x) for x, *_ in wrappers]
            keys = [key for _, key, _ in wrappers]
            # A list or the like can change without the wrapper's dict noticing.
            held = [x for *_, own in wrappers for x in vars(own).values()]
            held = [x for x in held if not isinstance(x, _UNCHANGING)]
            if held != (copies := copy.deepcopy(held)):
                raise LookupError("an attribute cannot be compared")
            self._readers += [
                lambda: [dict_version(vars(x)) for x in map(getitem, owners, keys)],
                lambda: held == copies,
                *map(reader, layout.stages(inner)),
            ]

    def seal(self) -> None:
        self._expected = [(read, read()) for read in self._readers]

    def holds(self) -> bool:
        return all(read() == expected for read, expected in self._expected)


def _is_wrapper(x: object) -> bool:
    return hasattr(type(x), "__tensor_flatten__")


def _dispatch_state() -> object:
    """Return what changes the keys that a tensor's guard sees."""
    native = torch._C
    return (
        native._dispatch_tls_local_include_set(),
        native._dispatch_tls_local_exclude_set(),
    )


class Snapshots:
    """The snapshots of the models that have passed one graph's guards."""

    def __init__(
        self,
        steps: list[Lookup],
        check_all: Callable[[dict[str, Any]], bool],
        frame_globals: dict[str, Any],
    ) -> None:
        self._steps, self._check_all, self._misses = steps, check_all, 0
        roots = "".join(f"{step.key}," for step in steps if step.owner is None)
        self._roots = eval(f"lambda L: ({roots})", {"G": frame_globals})
        self.by_roots: dict[tuple[int, ...], _Snapshot] = {}
        _all.add(self)

    def check(self, frame_locals: dict[str, Any]) -> bool:
        """An exception counts as False, as it does in any guard."""
        key = (*map(id, roots := self._roots(frame_locals)),)
        try:
            if self.by_roots[key].holds():
                self._misses = 0
                return True
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            pass  # there is none, or an object has changed its kind: the guards decide
        if not self._check_all(frame_locals):
            return False
        self._misses += key in self.by_roots
        if self._misses <= _MOST_MISSES or self._misses % _CALLS_BETWEEN_RETRIES == 0:
            self._take(key, roots)
        return True

    def _take(self, key: tuple[int, ...], roots: Sequence[Any]) -> None:
        owner = weakref.ref(self)

        def drop(_: object) -> None:
            if snapshots := owner():
                snapshots.by_roots.pop(key, None)

        drop(None)
        try:
            if len(self.by_roots) < _MOST_MODELS:
                with torch._C.DisableTorchFunction():
                    snapshot = _Snapshot(self._steps, roots, drop)
                snapshot.seal()
                self.by_roots[key] = snapshot
                counters["guards"]["snapshots"] += 1
        except (LookupError, TypeError, RuntimeError):
            self._misses = _MOST_MISSES + 1

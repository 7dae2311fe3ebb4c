"""Runs the generated code of a training step without its kernels, to see what it allocates.

The wrapper is executed on fake tensors. So buffers are reused and freed just as they will be, in
subgraphs too, and nothing that Inductor decides has to be predicted.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import math
import weakref
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._analysis.errors import report_if_internal
from torch.fx._analysis.values import inputs_of, outputs_of, tensors_in, value_of
from torch.types import py_sym_types
from torch.utils._mode_utils import no_dispatch
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes, TorchDispatchMode

from .allocator import block_on
from .working_memory import working_bytes


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence

    from torch.fx import GraphModule


_NOT_SAVED = "tangents", "bwd_", "backward_state"

# For each op and the number of its call: its working memory, and the elements of its tensors.
Working = dict[tuple[str, int], tuple[int, list[int]]]


class CannotDryRun(Exception):
    """The code is no Python wrapper, or needs real values."""


class OverLimit(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Usage:
    levels: list[int]  # the bytes held after each allocation
    backward_from: int
    # What is held then, and its bytes, from the largest on.
    at_peak: list[tuple[str, int]]
    working: Working | None

    @property
    def peak(self) -> int:
        return max(self.levels)


class _Layout(NamedTuple):
    shape: list[Any]
    strides: list[Any]
    dtype: torch.dtype
    device: torch.device


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A forward or a backward, without any data. Its sizes may be expressions."""

    source: str
    inputs: list[Any]
    constants: dict[str, Any]

    @staticmethod
    def of(code: Any, inputs: Sequence[object], size: Callable[[Any], Any]) -> Compiled:
        def described(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                return _Layout(
                    [*map(size, x.shape)], [*map(size, x.stride())], x.dtype, x.device
                )
            return size(x) if isinstance(x, (*py_sym_types, int, float)) else None

        source = getattr(code, "source_code", None) or ""
        if "async_compile = AsyncCompile()" not in source or "CppWrapper" in source:
            raise CannotDryRun("it is no Python wrapper of Inductor's")
        constants = {name: described(x) for name, x in (code.constants or {}).items()}
        return Compiled(source, [*map(described, inputs)], constants)


def device_of(tensors: Iterable[Any]) -> torch.device:
    """Return the device whose memory counts."""
    return next(
        (x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu")
    )


def saved_positions(forward: GraphModule, backward: GraphModule) -> dict[int, int]:
    """Return, by position, the output of forward that each saved tensor of backward is."""
    taken = [
        (i, n)
        for i, n in enumerate(inputs_of(backward))
        if not n.name.startswith(_NOT_SAVED)
    ]
    tensors = [i for i, node in taken if isinstance(value_of(node), torch.Tensor)]
    outputs = list(enumerate(outputs_of(forward)))
    first = len(outputs) - len(taken)
    given = [
        i for i, node in outputs[first:] if isinstance(value_of(node), torch.Tensor)
    ]
    return dict(zip(tensors, given, strict=True))


@dataclasses.dataclass(frozen=True)
class Program:
    halves: Sequence[Compiled]  # forward, and any backward
    saved: Mapping[int, int]

    def dry_run(
        self,
        resolve: Callable[[Any], Any] = lambda size: size,
        limit: float = math.inf,
        known: Working | None = None,
    ) -> Usage:
        """Return what a step holds beyond its inputs. ``resolve`` gives an expression its value.

        The caller of the step is taken to keep its outputs until backward ends. With ``known``,
        no op is run: its working memory is taken to grow as its tensors do.
        """
        device = device_of(x for x in self.halves[0].inputs if isinstance(x, _Layout))
        fakes = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        tracker = _Tracker(device, limit, fakes, known)

        def like(x: Any) -> Any:
            if not isinstance(x, _Layout):
                return resolve(x)
            shape, strides = [*map(resolve, x.shape)], [*map(resolve, x.strides)]
            return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)

        try:
            with (
                _disable_current_modes(),
                torch._guards.tracing(None),
                fakes,
                torch.no_grad(),
            ):
                runs = [_load(half, like, tracker) for half in self.halves]
                inputs = tracker.ignore([*map(like, self.halves[0].inputs)])
                with tracker:
                    outputs = list(runs[0](inputs.copy()))
                    backward_from = len(tracker.levels)
                    for run_backward in runs[1:]:
                        taken = [
                            outputs[self.saved[index]]
                            if index in self.saved
                            else like(x)
                            for index, x in enumerate(self.halves[1].inputs)
                        ]
                        kept = [
                            x
                            for i, x in enumerate(outputs)
                            if i not in self.saved.values()
                        ]
                        kept += [x for i, x in enumerate(taken) if i not in self.saved]
                        outputs.clear()
                        _accumulate(list(run_backward(taken)), inputs)
        except OverLimit:
            raise
        except Exception as error:
            report_if_internal(error)
            raise CannotDryRun(str(error).partition("\n")[0]) from error
        return Usage(
            tracker.levels,
            backward_from,
            tracker.at_peak.most_common(),
            tracker.working,
        )


def _accumulate(gradients: list[Any], inputs: Sequence[Any]) -> None:
    """Autograd copies a gradient that is shared, or laid out otherwise than its parameter."""
    for index, x in enumerate(inputs[: len(gradients)]):
        if torch.is_tensor(x) and torch.is_tensor(gradients[index]):
            steps = zip(x.shape, x.stride(), gradients[index].stride(), strict=False)
            is_shared = any(
                other is gradients[index] for other in gradients[index + 1 :]
            )
            if is_shared or any(size != 1 and a != b for size, a, b in steps):
                gradients[index] = torch.empty_like(x)


class _Tracker(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        device: torch.device,
        limit: float,
        fakes: FakeTensorMode,
        known: Working | None,
    ) -> None:
        super().__init__()
        self.device, self.limit, self.fakes, self.known = device, limit, fakes, known
        self.block = block_on(device)
        self.working: Working = {}
        self.calls: collections.Counter[object] = collections.Counter()
        self.live: dict[int, tuple[str, int]] = {}
        self.held, self.peak, self.levels = 0, 0, [0]
        self._at_peak: list[tuple[str, int]] = []

    @property
    def at_peak(self) -> collections.Counter[str]:
        totals: collections.Counter[str] = collections.Counter()
        counts = collections.Counter(label for label, _ in self._at_peak)
        for label, size in self._at_peak:
            totals[f"{counts[label]} of {label}" if counts[label] > 1 else label] += (
                size
            )
        del totals[""]
        return +totals

    def ignore(self, inputs: list[Any]) -> list[Any]:
        for x in filter(torch.is_tensor, inputs):
            self.live[x.untyped_storage()._cdata] = "", 0
        return inputs

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            op is torch.ops.aten._local_scalar_dense.default
            and args[0].is_floating_point()
        ):
            return 1.0  # no size depends on a float
        result = kwargs["out"] if "out" in kwargs else op(*args, **kwargs)
        made = sum(map(self._note, filter(torch.is_tensor, pytree.tree_leaves(result))))
        if (extra := self._working_bytes(op, args, kwargs, made)) or made:
            self._add_level(f"working memory of {op}", extra)
        return result

    def _working_bytes(self, op: Any, args: Any, kwargs: Any, made: int) -> int:
        self.calls[op] += 1
        key, counts = (
            (str(op), self.calls[op]),
            [x.numel() for x in tensors_in((args, kwargs))],
        )
        if self.known is None:
            extra = working_bytes(op, args, kwargs, self.device, made)
            self.working[key] = extra, counts
            return extra
        extra, before = self.known.get(key, (made, counts))
        return math.ceil(
            extra
            * max([1, *(a / max(b, 1) for a, b in zip(counts, before, strict=False))])
        )

    # These two are most of a wrapper's calls, so they go around the modes, which are slow.
    def allocate(
        self, device_type: str, shape: Any, strides: Any, dtype: torch.dtype
    ) -> Any:
        device = (
            self.device
            if device_type == self.device.type
            else torch.device(device_type)
        )
        with no_dispatch():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            x = FakeTensor(self.fakes, meta, device)
        if self._note(x):
            self._add_level("", 0)
        return x

    def reinterpret(
        self, x: torch.Tensor, shape: Any, strides: Any, offset: int = 0
    ) -> Any:
        device, start = x.device, x.storage_offset() + offset
        with no_dispatch():
            meta = torch.empty(0, dtype=x.dtype, device="meta")
            return FakeTensor(
                self.fakes,
                meta.set_(x.untyped_storage(), start, shape, strides),
                device,
            )

    def _add_level(self, label: str, extra: int) -> None:
        self.levels.append(self.held + extra)
        if self.levels[-1] > self.limit:
            raise OverLimit
        if self.levels[-1] > self.peak:
            self.peak, self._at_peak = (
                self.levels[-1],
                [*self.live.values(), (label, extra)],
            )

    def _note(self, x: torch.Tensor) -> int:
        storage = x.untyped_storage()
        if x.device != self.device or storage._cdata in self.live:
            return 0
        size = self.block(storage.nbytes())
        self.live[storage._cdata] = (
            f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}",
            size,
        )
        self.held += size
        weakref.finalize(storage, self._free, storage._cdata)
        return size

    def _free(self, key: int) -> None:
        self.held -= self.live.pop(key)[1]


class _Nothing:
    """Stands for the compiler of kernels, for each kernel, and for checks of addresses."""

    def __call__(self, *args: object, **kwargs: object) -> _Nothing:
        return self

    def __getattr__(self, name: str) -> _Nothing:
        return self


def _stand_in(name: str, value: Any, tracker: _Tracker) -> Any:
    if name == "AsyncCompile" or name.startswith("assert_"):
        return _Nothing()
    if name.startswith("empty_strided_") and name != "empty_strided_p2p":
        return functools.partial(tracker.allocate, name.split("_")[2])
    if name == "copy_if_misaligned":
        return lambda x: x
    return tracker.reinterpret if name == "reinterpret_tensor" else value


def _load(
    half: Compiled, like: Callable[[Any], Any], tracker: _Tracker
) -> Callable[[list[Any]], Sequence[Any]]:
    names: dict[str, Any] = {"__name__": "dry_run"}
    for statement in ast.parse(half.source).body:
        if (
            isinstance(statement, ast.FunctionDef) and statement.decorator_list
        ):  # a kernel
            names[statement.name] = _Nothing()
            continue
        before = OrderedSet(names)
        exec(compile(ast.Module([statement], []), "<dry run>", "exec"), names)
        names.update(
            {
                name: _stand_in(name, names[name], tracker)
                for name in names.keys() - before
            }
        )
    constants = tracker.ignore([*map(like, half.constants.values())])
    names.update(zip(half.constants, constants, strict=True))
    return names["call"]

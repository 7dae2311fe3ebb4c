"""Runs the generated code of a training step without its kernels, to see what it allocates.

The wrapper is executed on fake tensors. So buffers are reused and freed just as they will be, in
subgraphs too, and nothing that Inductor decides has to be predicted.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import weakref
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.regions.graphs import inputs_of, outputs_of, value_of
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes, TorchDispatchMode

from .working_memory import working_bytes


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from torch.fx import GraphModule


_NOT_SAVED = "tangents", "bwd_", "backward_state"
_MIB = 2**20


class CannotDryRun(Exception):
    """The code is no Python wrapper, or needs real values."""


@dataclasses.dataclass(frozen=True)
class Usage:
    levels: list[int]  # the bytes held after each allocation
    backward_from: int
    # What is held then, and its bytes, from the largest on.
    at_peak: list[tuple[str, int]]

    @property
    def peak(self) -> int:
        return max(self.levels)


@dataclasses.dataclass(frozen=True)
class Compiled:
    """One half of a step: what the compiler returned, and the example inputs that it was given."""

    code: object
    inputs: Sequence[object]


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


def dry_run(
    forward: Compiled,
    backward: Compiled,
    saved: Mapping[int, int],
    resolve: Callable[[Any], Any],
    give_up_above: float = float("inf"),
) -> Usage:
    """Return what a step holds beyond its inputs. ``resolve`` gives a symbolic size a value.

    The caller of the step is taken to keep its outputs until backward ends.
    """
    devices = [x.device for x in forward.inputs if isinstance(x, torch.Tensor)]
    device = next(
        (device for device in devices if device.type != "cpu"), torch.device("cpu")
    )
    fakes = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    tracker = _Tracker(device, give_up_above, fakes)

    def like(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return resolve(x)
        shape, strides = ([*map(resolve, sizes)] for sizes in (x.shape, x.stride()))
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)

    try:
        with (
            _disable_current_modes(),
            torch._guards.tracing(None),
            fakes,
            torch.no_grad(),
        ):
            run_forward, run_backward = (
                _load(x.code, tracker) for x in (forward, backward)
            )
            inputs = tracker.ignore([*map(like, forward.inputs)])
            with tracker:
                outputs = list(run_forward(inputs.copy()))
                backward_from = len(tracker.levels)
                taken = [
                    outputs[saved[index]] if index in saved else like(x)
                    for index, x in enumerate(backward.inputs)
                ]
                kept = [
                    x for index, x in enumerate(outputs) if index not in saved.values()
                ]
                kept += [x for index, x in enumerate(taken) if index not in saved]
                del outputs
                _accumulate(list(run_backward(taken)), inputs)
    except Exception as error:
        raise CannotDryRun(str(error).partition("\n")[0]) from error
    return Usage(tracker.levels, backward_from, tracker.at_peak.most_common())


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


def _cuda_block(size: int) -> int:
    """Return what the caching allocator counts. It adds a block's rest if that is at most 1 MiB.

    For a new segment that rest is known. For a reused one it is not, so 1% is allowed.
    """
    size += -size % 512
    if size <= _MIB:
        return size
    rest = (
        -size % (2 * _MIB)
        if size >= 10 * _MIB
        else 20 * _MIB % size // (20 * _MIB // size)
    )
    return size + max(rest if rest <= _MIB else 0, min(size // 100, _MIB))


class _Tracker(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, device: torch.device, give_up_above: float, fakes: FakeTensorMode
    ) -> None:
        super().__init__()
        self.device, self.give_up_above, self.fakes = device, give_up_above, fakes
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
        result = kwargs["out"] if "out" in kwargs else op(*args, **kwargs)
        made = sum(map(self._note, filter(torch.is_tensor, pytree.tree_leaves(result))))
        if (extra := working_bytes(op, args, kwargs, self.device, made)) or made:
            self._add_level(f"working memory of {op}", extra)
        return result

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
        if not isinstance(x, FakeTensor):  # a constant
            return x.as_strided(shape, strides, start)
        with no_dispatch():
            meta = torch.empty(0, dtype=x.dtype, device="meta")
            return FakeTensor(
                self.fakes,
                meta.set_(x.untyped_storage(), start, shape, strides),
                device,
            )

    def _add_level(self, label: str, extra: int) -> None:
        self.levels.append(self.held + extra)
        if self.levels[-1] > self.give_up_above:
            raise CannotDryRun("it needs more than the limit")
        if self.levels[-1] > self.peak:
            self.peak, self._at_peak = (
                self.levels[-1],
                [*self.live.values(), (label, extra)],
            )

    def _note(self, x: torch.Tensor) -> int:
        storage = x.untyped_storage()
        if x.device != self.device or storage._cdata in self.live:
            return 0
        size = (
            _cuda_block(storage.nbytes())
            if self.device.type == "cuda"
            else storage.nbytes()
        )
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


def _load(code: Any, tracker: _Tracker) -> Callable[[list[Any]], Sequence[Any]]:
    source = getattr(code, "source_code", None)
    if (
        not source
        or "async_compile = AsyncCompile()" not in source
        or "CppWrapper" in source
    ):
        raise CannotDryRun("it is no Python wrapper of Inductor's")
    names: dict[str, Any] = {"__name__": "dry_run"}
    for statement in ast.parse(source).body:
        before = OrderedSet(names)
        exec(compile(ast.Module([statement], []), "<dry run>", "exec"), names)
        names.update(
            {
                name: _stand_in(name, names[name], tracker)
                for name in names.keys() - before
            }
        )
    names.update(code.constants or {})
    return names["call"]

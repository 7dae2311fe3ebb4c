"""One call's partitions as CUDA graphs. See Note [Direct replay]."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._ordered_set import OrderedSet

from ..utils import clone_preserve_strides
from .replay_pool import release, ReplayPool


Boxed = Callable[[list[Any]], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled graph, as far as replaying it goes."""

    runner: Any  # of a class in the generated code, which calls the partitions that it is given
    # The graph's input behind each partition's arguments.
    sources: Sequence[Sequence[int | None]]
    static: Collection[int]
    mutated: Collection[int]
    capture_sizes: Collection[Any] | None

    def with_partitions(self, wrap: Callable[[int, Boxed], Boxed]) -> Boxed:
        return type(self.runner)(
            [wrap(*entry) for entry in enumerate(self.runner.partitions)]
        ).call


@dataclasses.dataclass
class Use:
    """How much a recording has served. This outlives it."""

    replays: int = 0


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _view(storage: Any, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(0).set_(
        storage, like.storage_offset(), like.shape, like.stride()
    )


def _borrow(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory without owning it, so that later partitions can reuse it."""
    size = tensor.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(
        _address(tensor), tensor.device, size
    )
    return _view(storage, tensor)


class Recording:
    """It holds for one set of sizes, and one address for each static input."""

    def __init__(
        self, pool: ReplayPool, weights: Mapping[int, torch.Tensor], count: int
    ) -> None:
        self.pool, self.use, self.is_stale = pool, Use(), False
        self.addresses = [
            weights[i].data_ptr() if i in weights else None for i in range(count)
        ]
        self._storages = [StorageWeakRef(x.untyped_storage()) for x in weights.values()]
        self._weight_at = {_address(x): position for position, x in weights.items()}
        self._in_pool: OrderedSet[int] = OrderedSet()
        self._results_in_pool: list[list[int]] = []  # grouped by storage
        self._results_in_weights: list[tuple[int, int]] = []
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.skipped: list[str] = []  # why partitions were not captured
        weakref.finalize(self, release, self.graphs).atexit = False

    def has_lost_a_weight(self) -> bool:
        return any(storage.expired() for storage in self._storages)

    def replay(self, inputs: list[Any]) -> Sequence[Any]:
        self.use.replays += 1
        viewed = [inputs[source] for _, source in self._results_in_weights]
        return self._copy_out(list(self._call(inputs)), viewed)

    def record(self, program: Program, inputs: list[Any]) -> Sequence[Any]:
        replays, weights = {}, {i: inputs[i] for i in self._weight_at.values()}

        def recorder(index: int, partition: Boxed) -> Boxed:
            def run(args: list[Any]) -> Sequence[Any]:
                if self._should_capture(program, index, args):
                    replays[index], outputs = self._capture(
                        partition, program, index, args
                    )
                    return outputs
                return partition(args)

            return run

        with self.pool.recording():
            results = list(program.with_partitions(recorder)(inputs))
        groups: dict[int, list[int]] = {}
        for position, result in enumerate(results):
            if not isinstance(result, torch.Tensor):
                continue
            if (address := _address(result)) in self._weight_at:
                self._results_in_weights.append((position, self._weight_at[address]))
            elif address in self._in_pool:
                groups.setdefault(address, []).append(position)
        self._results_in_pool = list(groups.values())
        self._call = program.with_partitions(replays.get)  # type: ignore[arg-type]
        return self._copy_out(
            results, [weights[source] for _, source in self._results_in_weights]
        )

    def _is_fixed(self, tensor: torch.Tensor) -> bool:
        return _address(tensor) in self._in_pool or _address(tensor) in self._weight_at

    def _should_capture(self, program: Program, index: int, args: list[Any]) -> bool:
        sizes = tuple(arg for arg in args if isinstance(arg, int))
        # This is the key by which CUDA graph trees look it up.
        key = sizes[0] if len(sizes) == 1 else sizes or None
        if program.capture_sizes is not None and key not in program.capture_sizes:
            return False
        tensors = {
            i: arg for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)
        }
        copied = (
            program.sources[index][i]
            for i, x in tensors.items()
            if not self._is_fixed(x)
        )
        if len(tensors) + len(sizes) < len(args):
            cause = "takes an argument that is neither a tensor nor a size"
        elif any(tensor.device != self.pool.device for tensor in tensors.values()):
            cause = "reads a tensor on another device"
        elif any(source in program.mutated for source in copied):
            cause = "has mutated inputs that are not static. Use torch._dynamo.mark_static_address"
        else:
            return True
        self.skipped.append(f"partition {index}, which {cause}")
        return False

    def _capture(
        self, partition: Boxed, program: Program, index: int, args: list[Any]
    ) -> tuple[Boxed, Sequence[Any]]:
        tensors = {
            i: arg for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)
        }
        sizes = [(i, arg) for i, arg in enumerate(args) if isinstance(arg, int)]
        # Static inputs are checked once, when the recording is looked up.
        others = {
            i: x
            for i, x in tensors.items()
            if program.sources[index][i] not in program.static
        }
        fixed = [i for i in others if self._is_fixed(others[i])]
        copied = {i: tensor for i, tensor in others.items() if i not in fixed}
        addresses = [
            arg.data_ptr() if i in fixed else None for i, arg in enumerate(args)
        ]
        del tensors, others  # the partition frees its inputs as it goes

        self.graphs.append(graph := torch.cuda.CUDAGraph())
        with self.pool.capture(graph):
            for i, tensor in copied.items():
                args[i] = tensor.new_empty_strided(tensor.shape, tensor.stride())
            buffers = [(i, _borrow(args[i])) for i in copied]
            outputs = partition(args)
        made = OrderedSet(_address(x) for x in outputs if isinstance(x, torch.Tensor))
        self._in_pool |= made - self._weight_at.keys()
        kept = tuple(_borrow(x) if isinstance(x, torch.Tensor) else x for x in outputs)
        same_addresses, launch = (
            torch._C._tensors_data_ptrs_at_indices_equal,
            graph.replay,
        )
        # Without a cycle, it goes as soon as it is dropped.
        recording = weakref.proxy(self)

        def replay(args: list[Any]) -> Sequence[Any]:
            if (
                recording.is_stale
                or not same_addresses(args, addresses, fixed)
                or (sizes and any(args[i] != size for i, size in sizes))
            ):
                recording.is_stale = True
                return partition(args)
            for i, buffer in buffers:
                _copy_into(buffer, args[i])
            launch()
            return kept

        for i, buffer in buffers:
            _copy_into(buffer, copied[i])
        launch()
        return replay, outputs

    def _copy_out(
        self, results: list[Any], viewed: Sequence[torch.Tensor]
    ) -> list[Any]:
        for (position, _), weight in zip(self._results_in_weights, viewed, strict=True):
            results[position] = _view(weight.untyped_storage(), results[position])
        for group in self._results_in_pool:
            first = results[group[0]]
            if len(group) == 1:
                results[group[0]] = (
                    first.clone()
                    if first.is_contiguous()
                    else clone_preserve_strides(first)
                )
                continue
            storage = first.untyped_storage().clone()
            for position in group:
                results[position] = _view(storage, results[position])
        return results


def _copy_into(buffer: torch.Tensor, value: torch.Tensor) -> None:
    if 0 in buffer.stride():  # an expanded tensor cannot be written to as a whole
        once = tuple(
            slice(1) if stride == 0 else slice(None) for stride in buffer.stride()
        )
        buffer, value = buffer[once], value[once]
    buffer.copy_(value)

"""One call's partitions as CUDA graphs. See Note [Direct replay]."""

from __future__ import annotations

import dataclasses
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch._dynamo.utils import counters
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._ordered_set import OrderedSet

from ..runtime.graph_capture import bytes_of
from ..utils import clone_preserve_strides
from .replay_pool import release, ReplayPool


Boxed = Callable[[list[Any]], Sequence[Any]]
MUTATES_INPUTS = (
    "has mutated inputs that are not static. Use torch._dynamo.mark_static_address"
)


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled graph, as far as replaying it goes."""

    runner: Any  # of a class in the generated code, which calls the partitions that it is given
    # The graph's input behind each partition's arguments.
    sources: Sequence[Sequence[int | None]]
    static: Collection[int]
    mutated: Collection[int]
    sizes: Sequence[int]  # the inputs by which a recording is looked up
    capture_sizes: Collection[Any] | None
    is_whole: bool  # whether it is one partition, with nothing outside

    def with_partitions(self, wrap: Callable[[int, Boxed], Boxed]) -> Boxed:
        return type(self.runner)(
            [wrap(*entry) for entry in enumerate(self.runner.partitions)]
        ).call


@dataclasses.dataclass
class ReplayCount:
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


class _Loan:
    """A partition's result, which the ops outside the graphs get on every replay."""

    def __init__(self, owner: torch.Tensor) -> None:
        self.owner = StorageWeakRef(owner.untyped_storage())
        self.tensor = _borrow(owner)
        self.storage = self.tensor.untyped_storage()
        self.own_references = 0

    def references(self) -> int:
        native = torch._C._storage_Use_Count(self.storage._cdata)
        return native + sys.getrefcount(self.tensor) + sys.getrefcount(self.storage)


class Recording:
    """It holds for one set of sizes, and one address for each static input."""

    def __init__(
        self, pool: ReplayPool, weights: Mapping[int, torch.Tensor], count: int
    ) -> None:
        self.pool, self.use, self.last_call, self.bytes = (
            pool,
            ReplayCount(),
            pool.calls,
            0,
        )
        self.is_stale = self.was_kept = False
        self.addresses = [
            weights[i].data_ptr() if i in weights else None for i in range(count)
        ]
        self._storages = {
            i: StorageWeakRef(x.untyped_storage()) for i, x in weights.items()
        }
        self._weight_at = {_address(x): position for position, x in weights.items()}
        self._in_pool: OrderedSet[int] = OrderedSet()
        self._results_in_pool: list[list[int]] = []  # grouped by storage
        self._results_in_weights: list[tuple[int, int]] = []
        self._loans: list[_Loan] = []  # those that last until the end of a call
        self._all_loans: list[_Loan] = []
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.skipped: dict[int, str] = {}  # why partitions were not captured
        weakref.finalize(self, release, self.graphs).atexit = False

    def lost_inputs(self) -> list[int]:
        return [i for i, storage in self._storages.items() if storage.expired()]

    def replay(self, inputs: list[Any]) -> Sequence[Any]:
        self.use.replays += 1
        counters["cudagraphs"]["replays"] += bool(self.graphs)
        self.last_call = self.pool.calls
        viewed = [inputs[source] for _, source in self._results_in_weights]
        results = self._copy_out(list(self._call(inputs)), viewed)
        self._call_in(self._loans)
        return results

    def _call_in(self, loans: Sequence[_Loan]) -> None:
        """Give up the pool if an op has kept one of these, before any graph writes over it."""
        if held := [x.storage for x in loans if x.references() > x.own_references]:
            self.is_stale = self.was_kept = True
            self.pool.start_anew(held)

    def record(self, program: Program, inputs: list[Any]) -> Sequence[Any]:
        results = self._record(program, inputs)
        self.bytes = sum(map(bytes_of, self.graphs))
        for loan in self._all_loans:
            loan.own_references = loan.references()
        if not all(loan.owner.expired() for loan in self._loans):
            self.is_stale = self.was_kept = True
            self.pool.start_anew()
        return results

    def _record(self, program: Program, inputs: list[Any]) -> Sequence[Any]:
        replays, weights = {}, {i: inputs[i] for i in self._weight_at.values()}
        whole: list[Boxed] = []
        # Another size could shape a view of a result.
        is_keyed = all(
            torch.is_tensor(x) or i in program.sizes for i, x in enumerate(inputs)
        )

        def recorder(index: int, partition: Boxed) -> Boxed:
            def run(args: list[Any]) -> Sequence[Any]:
                if not self.is_stale and self._should_capture(program, index, args):
                    try:
                        replays[index], from_inputs, outputs = self._capture(
                            partition, program, index, args
                        )
                        if program.is_whole and is_keyed and from_inputs:
                            whole.append(from_inputs)
                        return outputs
                    except RuntimeError as error:
                        # Another thread may have waited for the device. Nothing has run yet.
                        self.is_stale, cause = True, str(error).partition("\n")[0]
                        self.skipped[index] = f"failed to be captured ({cause})"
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
        if whole:
            self._skip_the_wrapper(whole.pop(), results)
        return self._copy_out(
            results, [weights[source] for _, source in self._results_in_weights]
        )

    def _skip_the_wrapper(self, replay: Boxed, results: Sequence[Any]) -> None:
        """The generated code would only hand hundreds of inputs on, and views of the outputs back."""
        if all(torch.is_tensor(x) and self._is_fixed(x) for x in results):
            views = [*map(_borrow, results)]

            def call(inputs: list[Any]) -> Sequence[Any]:
                replay(inputs)
                return views

            self._call = call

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
            cause = MUTATES_INPUTS
        else:
            return True
        self.skipped[index] = cause
        return False

    def _capture(
        self, partition: Boxed, program: Program, index: int, args: list[Any]
    ) -> tuple[Boxed, Boxed | None, Sequence[Any]]:
        """Return a replay on the partition's arguments, maybe one on the graph's, and its outputs."""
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
        due = [loan for loan in self._loans if loan.owner.expired()]

        def run() -> tuple[list[tuple[int, torch.Tensor]], Sequence[Any]]:
            own = list(args)
            for i, x in copied.items():
                # Under deterministic algorithms, torch.empty would have each replay write NaN.
                own[i] = _empty_strided_cuda(tuple(x.shape), x.stride(), x.dtype)
            return [(i, _borrow(own[i])) for i in copied], partition(own)

        graph, (buffers, outputs) = self.pool.capture(run)
        self.graphs.append(graph)
        args.clear()
        made = OrderedSet(_address(x) for x in outputs if isinstance(x, torch.Tensor))
        self._in_pool |= made - self._weight_at.keys()
        self._loans = [loan for loan in self._loans if loan not in due]
        kept = tuple(self._lend(x) if torch.is_tensor(x) else x for x in outputs)
        same_addresses = torch._C._tensors_data_ptrs_at_indices_equal
        # Without a cycle, it goes as soon as it is dropped.
        recording = weakref.proxy(self)

        copy_in = _copier([buffer for _, buffer in buffers])
        places = [i for i, _ in buffers]
        sources: list[Any] = [program.sources[index][i] for i in places]

        def launch(places: Sequence[int], values: Any) -> Sequence[Any]:
            copy_in([values[i] for i in places])
            graph.replay()
            return kept

        def replay(args: list[Any]) -> Sequence[Any]:
            if due:
                recording._call_in(due)
            if (
                recording.is_stale
                or (fixed and not same_addresses(args, addresses, fixed))
                or (sizes and any(args[i] != size for i, size in sizes))
            ):
                recording.is_stale = True
                return partition(args)
            return launch(places, args)

        launch(places, copied)
        is_direct = not fixed and None not in sources
        return (
            replay,
            functools.partial(launch, sources) if is_direct else None,
            outputs,
        )

    def _lend(self, output: torch.Tensor) -> torch.Tensor:
        loan = _Loan(output)
        if _address(output) in self._in_pool and output.numel():
            self._loans.append(loan)
            self._all_loans.append(loan)
        return loan.tensor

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


def _copier(buffers: list[torch.Tensor]) -> Callable[[list[torch.Tensor]], object]:
    if not buffers:
        return len
    if not any(0 in buffer.stride() for buffer in buffers):
        return functools.partial(torch._foreach_copy_, buffers)
    # An expanded tensor cannot be written to as a whole.
    parts = [
        tuple(slice(None if s else 1) for s in buffer.stride()) for buffer in buffers
    ]

    def once(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [*map(operator.getitem, tensors, parts)]

    targets = once(buffers)
    return lambda values: torch._foreach_copy_(targets, once(values))

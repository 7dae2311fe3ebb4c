"""A short path for replaying an inference graph's partitions: ``triton.cudagraph_direct_replay``.

CUDA graph trees track which outputs are alive around every partition, so that graphs can share
memory in any order. One inference graph always runs its partitions in one order. Here it has a
pool of its own and its results are copied out of it, so there is nothing to track.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import config
from ..cudagraph_utils import log_cudagraph_skip_and_bump_counter
from ..utils import align_inputs_from_check_idxs, clone_preserve_strides

if TYPE_CHECKING:
    from ..output_code import CompiledFxGraph

Boxed = Callable[[list[Any]], Sequence[Any]]

_MAX_RECORDINGS = 4  # for one set of sizes, before giving up on it


def install(compiled: CompiledFxGraph) -> bool:
    """False leaves the graph to CUDA graph trees."""
    if not (config.triton.cudagraph_direct_replay and compiled.fx_kwargs["is_inference"]):
        return False
    compiled.current_callable = align_inputs_from_check_idxs(
        DirectReplay(compiled), compiled.inputs_to_check, compiled.mutated_input_idxs
    )
    return True


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _borrow(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory without owning it, so that later partitions are recorded reusing it."""
    storage = torch._C._construct_storage_from_data_pointer(
        _address(tensor), tensor.device, tensor.untyped_storage().nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class DirectReplay:
    def __init__(self, compiled: CompiledFxGraph) -> None:
        self.runner: Any = compiled.compiled_fn_runner  # of a class in the generated code
        self.maps = compiled.partition_maps or []
        self.static = set(compiled.fx_kwargs["static_input_idxs"] or ())
        self.mutated = set(compiled.mutated_input_idxs)
        self.device = torch.device("cuda", next(iter(compiled.device_idxs)))
        self.stream, self.pool = torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []  # the pool lasts as long as one of them
        self.recordings: dict[tuple[int, ...], _Recording] = {}
        self.sizes: list[int] | None = None
        self.weight: int | None = None
        self.last_stream = torch.cuda.current_stream(self.device)
        self.lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self.sizes is None:
            self.sizes = [i for i, value in enumerate(inputs) if isinstance(value, int)]
            self.weight = next((i for i in sorted(self.static) if torch.is_tensor(inputs[i])), None)
        # One weight tells models apart that share this code; each partition checks the others.
        model = 0 if self.weight is None else inputs[self.weight].data_ptr()
        key = (model, *[inputs[i] for i in self.sizes])
        if not self.lock.acquire(blocking=False):
            return self.runner.call(inputs)  # another thread, or an op of ours, is in the pool
        try:
            if key not in self.recordings:
                self.recordings[key] = _Recording(self)
                return self.runner.call(inputs)  # compiles and tunes the kernels
            self._follow_last_stream()
            # Autograd and version counters have been dealt with for the graph as a whole.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return self.recordings[key].run(inputs)
        finally:
            self.lock.release()

    def _follow_last_stream(self) -> None:
        if torch._C._cuda_getCurrentRawStream(self.device.index) != self.last_stream.cuda_stream:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(self.last_stream)
            self.last_stream = stream


class _Recording:
    """All partitions, for one model and one set of sizes."""

    def __init__(self, owner: DirectReplay) -> None:
        self.owner, self.attempts, self.is_stale = owner, 0, True
        self.in_pool: set[int] = set()
        self.results_in_pool: list[list[int]] = []  # grouped by storage
        self.runner: Any = None

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        if not self.is_stale:
            return self._copy_out(list(self.runner.call(inputs)))
        self.attempts += 1
        if self.attempts > _MAX_RECORDINGS:
            if self.attempts == _MAX_RECORDINGS + 1:
                log_cudagraph_skip_and_bump_counter(
                    "skipping cudagraphs due to static inputs that keep moving, or "
                    "data-dependent sizes, under triton.cudagraph_direct_replay"
                )
            return self.owner.runner.call(inputs)
        return self._record(inputs)

    def _record(self, inputs: list[Any]) -> Sequence[Any]:
        from ..cudagraph_trees import clear_cublas_manager

        owner, replays = self.owner, []
        self.in_pool = set()

        def recorder(partition: Boxed, sources: Sequence[int | None]) -> Boxed:
            def record(args: list[Any]) -> Sequence[Any]:
                replay, outputs = self._capture(partition, sources, args)
                replays.append(replay)
                return outputs

            return record

        sources = [partition_map.input_index_mapping for partition_map in owner.maps]
        recorders = list(map(recorder, owner.runner.partitions, sources))
        # cuBLAS then takes its workspace from the pool, where nobody else can free it.
        with clear_cublas_manager(), torch.cuda.device(owner.device):
            results = list(type(owner.runner)(recorders).call(inputs))
        groups: dict[int, list[int]] = {}
        for position, result in enumerate(results):
            if isinstance(result, torch.Tensor) and _address(result) in self.in_pool:
                groups.setdefault(_address(result), []).append(position)
        self.results_in_pool = list(groups.values())
        self.runner, self.is_stale = type(owner.runner)(replays), False  # type: ignore[call-arg]
        return self._copy_out(results)

    def _capture(
        self, partition: Boxed, sources: Sequence[int | None], args: list[Any]
    ) -> tuple[Boxed, Sequence[Any]]:
        owner = self.owner
        tensors = {i: arg for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
        sizes = {i: arg for i, arg in enumerate(args) if isinstance(arg, int)}
        static = [i for i in tensors if sources[i] in owner.static]
        fixed = [i for i in tensors if i in static or _address(tensors[i]) in self.in_pool]
        copied = {i: tensor for i, tensor in tensors.items() if i not in fixed}
        if (
            len(tensors) + len(sizes) < len(args)
            or any(tensor.device != owner.device for tensor in tensors.values())
            or any(sources[i] in owner.mutated for i in copied)
        ):
            return partition, partition(args)
        addresses = [arg.data_ptr() if i in fixed else None for i, arg in enumerate(args)]
        weights = {_address(tensors[i]) for i in static}
        del tensors  # the partition frees its inputs as it goes

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, owner.pool, owner.stream, capture_error_mode="thread_local"):
            for i, tensor in copied.items():
                args[i] = tensor.new_empty_strided(tensor.shape, tensor.stride())
            buffers = [(i, _borrow(args[i])) for i in copied]
            outputs = partition(args)
        owner.graphs[:] = [graph]
        own = [isinstance(x, torch.Tensor) and _address(x) not in weights for x in outputs]
        self.in_pool.update(_address(x) for x, is_own in zip(outputs, own, strict=True) if is_own)
        kept = tuple(_borrow(x) if is_own else x for x, is_own in zip(outputs, own, strict=True))
        same_addresses, launch = torch._C._tensors_data_ptrs_at_indices_equal, graph.replay

        def replay(args: list[Any]) -> Sequence[Any]:
            if (
                self.is_stale
                or not same_addresses(args, addresses, fixed)
                or (sizes and any(args[i] != size for i, size in sizes.items()))
            ):
                self.is_stale = True
                return partition(args)
            for i, buffer in buffers:
                _copy_into(buffer, args[i])
            launch()
            return kept

        for i, buffer in buffers:
            _copy_into(buffer, copied[i])
        copied.clear()
        launch()
        return replay, outputs

    def _copy_out(self, results: list[Any]) -> list[Any]:
        for group in self.results_in_pool:
            first = results[group[0]]
            if len(group) == 1:
                results[group[0]] = (
                    first.clone() if first.is_contiguous() else clone_preserve_strides(first)
                )
                continue
            storage = first.untyped_storage().clone()
            for position in group:
                x = results[position]
                results[position] = x.new_empty(0).set_(
                    storage, x.storage_offset(), x.shape, x.stride()
                )
        return results


def _copy_into(buffer: torch.Tensor, value: torch.Tensor) -> None:
    if 0 in buffer.stride():  # an expanded tensor cannot be written to as a whole
        once = tuple(slice(1) if stride == 0 else slice(None) for stride in buffer.stride())
        buffer, value = buffer[once], value[once]
    buffer.copy_(value)

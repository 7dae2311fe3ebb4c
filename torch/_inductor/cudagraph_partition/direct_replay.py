"""A short path for replaying an inference graph's partitions: ``triton.cudagraph_direct_replay``.

Note [Direct replay]
CUDA graph trees track which outputs are alive around every partition, so that graphs can share
memory in any order. One inference graph always runs its partitions in one order. If its results are
copied out, nothing in its memory outlives the call. There is then nothing to track, and all graphs
can use the same memory.

This file decides when to record and what to keep. ``recording`` captures and replays one call, and
``replay_pool`` has the memory and lets one call at a time use it.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from typing import Any, TYPE_CHECKING

import sympy

import torch
from torch._higher_order_ops.regions.graphs import storages
from torch.utils._ordered_set import OrderedSet

from .. import compat, config
from ..cudagraph_utils import log_cudagraph_skip_and_bump_counter
from ..utils import align_inputs_from_check_idxs
from ..virtualized import V
from .recording import Boxed, Program, Recording, Use
from .replay_pool import ReplayPool


if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..ir import GraphPartitionSignature
    from ..output_code import CompiledFxGraph

MOST_SIZES = 256  # with recordings, for each graph
MOST_WEIGHT_SETS = 4  # for each of those
_MOST_SIZES_SEEN = 4096
_WORTH_RECORDING = 4  # replays
_LONGEST_PATIENCE = 64  # calls


def note_sizes(signatures: Sequence[GraphPartitionSignature]) -> None:
    """Add to each partition's map the graph's inputs that its sizes come from."""
    inputs = enumerate(V.graph.graph_inputs.values())
    sizes = {
        index: value.free_symbols
        for index, value in inputs
        if isinstance(value, sympy.Expr)
    }
    captured = (signature for signature in signatures if not signature.skip_cudagraph)
    maps: list[Any] = V.graph.partition_maps or []
    for index, signature in enumerate(captured):
        used = tuple(
            i for i in sizes if not sizes[i].isdisjoint(signature.symbol_inputs)
        )
        maps[index] = dataclasses.replace(maps[index], size_inputs=used)


def install(compiled: CompiledFxGraph) -> bool:
    """False leaves the graph to CUDA graph trees. A ``cudagraph_policy`` is served earlier."""
    if not (
        config.triton.cudagraph_direct_replay and compiled.fx_kwargs["is_inference"]
    ):
        return False
    compiled.current_callable = align_inputs_from_check_idxs(
        DirectReplay(compiled), compiled.inputs_to_check, compiled.mutated_input_idxs
    )
    return True


@dataclasses.dataclass
class _History:
    """What has happened at one set of sizes."""

    call_bytes: int  # the sum of a call's allocations
    is_capturable: bool
    # How many calls must see a set of addresses before it is recorded.
    patience: int = 1
    sightings: dict[object, int] = dataclasses.field(default_factory=dict)
    misses: int = 0  # in a row
    last_use: Use = dataclasses.field(default_factory=Use)
    # Libraries set up handles and plans for each thread, which they cannot do during a capture.
    thread: threading.local = dataclasses.field(default_factory=threading.local)
    cold_threads: int = 0


class DirectReplay:
    def __init__(self, compiled: CompiledFxGraph) -> None:
        maps: Any = compiled.partition_maps or []
        self.program = Program(
            compiled.compiled_fn_runner,
            [entry.input_index_mapping for entry in maps],
            OrderedSet(compiled.fx_kwargs["static_input_idxs"] or ()),
            OrderedSet(compiled.mutated_input_idxs),
            config.triton.cudagraph_capture_sizes,
        )
        self.size_limit = compat.recorded_sizes_limit()
        self.sizes = sorted(
            OrderedSet(position for entry in maps for position in entry.size_inputs)
        )
        self.weights: list[int] = []
        self.pool = ReplayPool.of(
            torch.device("cuda", next(iter(compiled.device_idxs)))
        )
        self.pool.users.add(self)
        # Both have the least recently used first, and the lists have it last.
        self.histories = collections.OrderedDict[tuple[int, ...], _History]()
        self.recordings = collections.OrderedDict[tuple[int, ...], list[Recording]]()
        self.logged: OrderedSet[str] = OrderedSet()

    def drop_recordings(self) -> None:
        self.recordings.clear()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if torch._C._cuda_isCurrentStreamCapturing() or not self.pool.acquire():
            return self.program.runner.call(inputs)
        try:
            # Autograd and version counters have been dealt with for the graph as a whole.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                key = tuple([inputs[position] for position in self.sizes])
                if recording := self._find(key, inputs):
                    return recording.replay(inputs)
                return self._run_or_record(key, inputs)
        finally:
            self.pool.release()

    def _find(self, key: tuple[int, ...], inputs: list[Any]) -> Recording | None:
        same_addresses = torch._C._tensors_data_ptrs_at_indices_equal
        for index, recording in enumerate(recordings := self.recordings.get(key, [])):
            if not recording.is_stale and same_addresses(
                inputs, recording.addresses, self.weights
            ):
                self.recordings.move_to_end(key)
                if index:
                    recordings.insert(0, recordings.pop(index))
                return recording
        return None

    def _run_or_record(self, key: tuple[int, ...], inputs: list[Any]) -> Sequence[Any]:
        if (history := self.histories.get(key)) is None:
            self.weights = [
                i for i in sorted(self.program.static) if torch.is_tensor(inputs[i])
            ]
            addresses = self._addresses(inputs)
            results, self.histories[key] = self._warm_up(inputs)
            self.histories[key].sightings[addresses] = 1
            self.histories[key].thread.is_warm = True
            if len(self.histories) > _MOST_SIZES_SEEN:
                self.histories.popitem(last=False)
            return results
        self.histories.move_to_end(key)
        is_full = key not in self.recordings and len(self.recordings) >= self.size_limit
        if history.is_capturable and not is_full and self._has_settled(history, inputs):
            if vars(history.thread).get("is_warm"):
                return self._record(key, history, inputs)
            history.misses, history.cold_threads = 0, history.cold_threads + 1
            if history.cold_threads > _LONGEST_PATIENCE:
                self._log("threads that each make one call. Use a pool of threads")
        history.thread.is_warm = True
        return self.program.runner.call(inputs)

    def _addresses(self, inputs: list[Any]) -> int:
        return hash(tuple([inputs[position].data_ptr() for position in self.weights]))

    def _warm_up(self, inputs: list[Any]) -> tuple[Sequence[Any], _History]:
        """Run without graphs, which compiles and tunes the kernels, and watch what is kept."""
        made: OrderedSet[Any] = OrderedSet()
        given, before = storages(inputs), self._allocated_so_far()

        def watched(_: int, partition: Boxed) -> Boxed:
            def run(args: list[Any]) -> Sequence[Any]:
                made.update(storages(outputs := partition(args)))
                return outputs

            return run

        results = self.program.with_partitions(watched)(inputs)
        is_kept = not all(
            memory.expired() for memory in made - given - storages(results)
        )
        if is_kept:
            self._log(
                "an op outside the graphs that keeps an argument. Have it keep a clone"
            )
        return results, _History(self._allocated_so_far() - before, not is_kept)

    def _allocated_so_far(self) -> int:
        return torch.cuda.memory_stats(self.pool.device)[
            "allocated_bytes.all.allocated"
        ]

    def _has_settled(self, history: _History, inputs: list[Any]) -> bool:
        """Return whether these weights have stayed for long enough to be worth a recording."""
        addresses, sightings = self._addresses(inputs), history.sightings
        sightings[addresses] = count = sightings.pop(addresses, 0) + 1
        if len(sightings) > 2 * MOST_WEIGHT_SETS:
            del sightings[next(iter(sightings))]
        if history.last_use.replays >= _WORTH_RECORDING:
            history.patience, history.misses, history.last_use = 1, 0, Use()
        history.misses += 1
        if history.misses > 8 * MOST_WEIGHT_SETS:
            self._log(
                "static inputs that move, or sizes from data that change, every few calls"
            )
        return count > history.patience

    def _record(
        self, key: tuple[int, ...], history: _History, inputs: list[Any]
    ) -> Sequence[Any]:
        self.pool.make_room(history.call_bytes)
        self._drop_outdated()
        weights = {position: inputs[position] for position in self.weights}
        del history.sightings[self._addresses(inputs)]
        recording = Recording(self.pool, weights, len(inputs))
        results = recording.record(self.program, inputs)
        if recording.graphs:
            others = self.recordings.pop(key, [])
            self.recordings[key] = [recording, *others[: MOST_WEIGHT_SETS - 1]]
            if len(self.recordings) > MOST_SIZES:
                self.recordings.popitem(last=False)
        history.is_capturable = bool(recording.graphs)
        history.patience = min(2 * history.patience, _LONGEST_PATIENCE)
        history.last_use = recording.use
        for cause in recording.skipped:
            self._log(cause)
        return results

    def _drop_outdated(self) -> None:
        for recordings in self.recordings.values():
            recordings[:] = [
                r for r in recordings if not (r.is_stale or r.has_lost_a_weight())
            ]

    def _log(self, cause: str) -> None:
        if cause not in self.logged or config.triton.cudagraph_or_error:
            self.logged.add(cause)
            log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs due to {cause}")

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
import contextlib
import contextvars
import dataclasses
import itertools
import threading
from typing import Any, TYPE_CHECKING

import sympy

import torch
from torch.fx._analysis.values import storages
from torch.utils._ordered_set import OrderedSet

from .. import compat, config, decisions
from ..cudagraph_utils import log_cudagraph_skip_and_bump_counter
from ..utils import _unstable_customized_partition_wrapper, align_inputs_from_check_idxs
from ..virtualized import V
from .recording import Boxed, MUTATES_INPUTS, Program, Recording, ReplayCount
from .replay_pool import ReplayPool


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..ir import GraphPartitionSignature
    from ..output_code import CompiledFxGraph

_MOST_SEEN = 4096  # sets of sizes for a graph, and sets of addresses for each of those
_MOST_FREED_CACHES = 16  # the allocator may hand their addresses out again
_WORTH_RECORDING = 4  # replays
_MOST_WARMUP_CALLS = 64  # calls
# While this many sizes have not been worth recording, another must be seen more often first.
_MOST_UNPROVEN, _MOST_UNPROVEN_WHILE_GROWING, _CALLS_BESIDE_UNPROVEN = 32, 3, 16


Calls = list[tuple[Boxed, list[Any], int]]
_watched = contextvars.ContextVar[Calls | None]("watched_calls", default=None)


@contextlib.contextmanager
def watching_calls() -> Iterator[Calls]:
    """Yield a list of the graphs that this thread calls, with their inputs and numbers of results.

    A caller that knows that no guard can fail may then repeat a call without going through Dynamo.
    """
    token = _watched.set(calls := [])  # type: ignore[var-annotated]
    try:
        yield calls
    finally:
        _watched.reset(token)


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


def amend_records(compiled: CompiledFxGraph) -> None:
    """Take the word "captured" from the partitions that are known by now never to be."""
    if _unstable_customized_partition_wrapper.wrapper:  # an engine decides for itself
        return
    records, info = compiled.decisions, compiled.cudagraph_info  # type: ignore[attr-defined]
    causes = [
        compiled.disabled_cudagraphs_reason,
        *getattr(info, "cudagraph_fail_reasons", ()),
    ]
    if cause := next(filter(None, causes), None):
        decisions.mark_not_captured(records, cause)
    elif config.triton.cudagraph_direct_replay and compiled.fx_kwargs["is_inference"]:
        static = compiled.fx_kwargs["static_input_idxs"] or ()
        moving = OrderedSet(compiled.mutated_input_idxs).difference(static)
        for index, entry in enumerate(compiled.partition_maps or ()):
            if any(source in moving for source in entry.input_index_mapping):
                decisions.mark_not_captured(records, f"it {MUTATES_INPUTS}", index)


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
    is_capturable: bool = True
    # How many calls must see a set of addresses before it is recorded.
    warmup_calls: int = 1
    # For each set of addresses, that count and the pool's number for the last such call.
    call_counts: dict[object, tuple[int, int]] = dataclasses.field(default_factory=dict)
    last_call: int = 0
    misses: int = 0  # in a row
    last_use: ReplayCount = dataclasses.field(default_factory=ReplayCount)
    # Libraries set up handles and plans for each thread, which they cannot do during a capture.
    thread: threading.local = dataclasses.field(default_factory=threading.local)
    cold_threads: int = 0


class DirectReplay:
    def __init__(self, compiled: CompiledFxGraph) -> None:
        maps: Any = compiled.partition_maps or []
        self.records = compiled.decisions  # type: ignore[attr-defined]
        rows = [row for record in self.records for row in record.get("partitions", ())]
        self.program = Program(
            compiled.compiled_fn_runner,
            [entry.input_index_mapping for entry in maps],
            OrderedSet(compiled.fx_kwargs["static_input_idxs"] or ()),
            OrderedSet(compiled.mutated_input_idxs),
            sorted(OrderedSet(i for entry in maps for i in entry.size_inputs)),
            config.triton.cudagraph_capture_sizes,
            is_whole=len(rows) == 1,
        )
        self.size_limit = compat.recorded_sizes_limit()
        self.weights: list[int] = []
        self.pool = ReplayPool.of(
            torch.device("cuda", next(iter(compiled.device_idxs)))
        )
        self.pool.users.add(self)
        # The least recently used come first in this, and last in the lists of recordings.
        self.histories = collections.OrderedDict[tuple[int, ...], _History]()
        self.recordings: dict[tuple[int, ...], list[Recording]] = {}
        self.last_keys = collections.deque[tuple[int, ...]](maxlen=3)
        self.unproven: list[ReplayCount] = []
        self.keeps_arguments = False
        self.logged: OrderedSet[str] = OrderedSet()

    def drop_recordings(self) -> None:
        """They were wanted, so each is made again by its next call."""
        for key in self.recordings:
            self.histories[key].warmup_calls = 0
        self.recordings.clear()
        self.unproven.clear()

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if (calls := _watched.get()) is None:
            return self._run(inputs)
        given, results = inputs.copy(), self._run(inputs)
        calls.append((self, given, len(results)))
        return results

    def _run(self, inputs: list[Any]) -> Sequence[Any]:
        if torch._C._cuda_isCurrentStreamCapturing() or not self.pool.acquire():
            return self.program.runner.call(inputs)
        try:
            # Autograd and version counters have been dealt with for the graph as a whole.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                key = tuple([inputs[position] for position in self.program.sizes])
                self.last_keys.append(key)
                if not (recording := self._find(key, inputs)):
                    return self._run_or_record(key, inputs)
                results = recording.replay(inputs)
                if recording.was_kept:
                    self._stop_for_kept_arguments()
                return results
        finally:
            self.pool.release()

    def _find(self, key: tuple[int, ...], inputs: list[Any]) -> Recording | None:
        same_addresses = torch._C._tensors_data_ptrs_at_indices_equal
        for index, recording in enumerate(recordings := self.recordings.get(key, [])):
            if not recording.is_stale and same_addresses(
                inputs, recording.addresses, self.weights
            ):
                if index:
                    recordings.insert(0, recordings.pop(index))
                return recording
        return None

    def _run_or_record(self, key: tuple[int, ...], inputs: list[Any]) -> Sequence[Any]:
        from torch._dynamo.convert_frame import compile_lock

        if self.keeps_arguments:
            return self.program.runner.call(inputs)
        if (history := self.histories.get(key)) is None:
            self.weights = [
                i for i in sorted(self.program.static) if torch.is_tensor(inputs[i])
            ]
            addresses = self._addresses(inputs)
            results, call_bytes = self._warm_up(inputs)
            history = self.histories[key] = _History(call_bytes)
            history.call_counts[addresses] = 1, self.pool.calls
            history.last_call, history.thread.is_warm = self.pool.calls, True
            if len(self.histories) > _MOST_SEEN:
                self.recordings.pop(self.histories.popitem(last=False)[0], None)
            return results
        self.histories.move_to_end(key)
        is_full = key not in self.recordings and len(self.recordings) >= self.size_limit
        is_new = key != self.last_keys[-2] and key not in self.recordings
        is_wanted = history.is_capturable and not is_full
        if is_wanted and self._has_settled(history, inputs, is_new):
            if not vars(history.thread).get("is_warm"):
                history.misses, history.cold_threads = 0, history.cold_threads + 1
                if history.cold_threads > _MOST_WARMUP_CALLS:
                    self._log("threads that each make one call. Use a pool of threads")
            # A compile in another thread waits for the device, which a capture forbids.
            elif compile_lock.acquire(blocking=False):
                try:
                    return self._record(key, history, inputs, is_new)
                finally:
                    compile_lock.release()
        history.thread.is_warm = True
        return self.program.runner.call(inputs)

    def _addresses(self, inputs: list[Any]) -> int:
        return hash(tuple([inputs[position].data_ptr() for position in self.weights]))

    def _warm_up(self, inputs: list[Any]) -> tuple[Sequence[Any], int]:
        """Run without graphs, which compiles and tunes the kernels, and watch what is kept."""
        made: OrderedSet[Any] = OrderedSet()
        given, before = storages(inputs), self._allocated_so_far()

        def watched(_: int, partition: Boxed) -> Boxed:
            def run(args: list[Any]) -> Sequence[Any]:
                made.update(storages(outputs := partition(args)))
                return outputs

            return run

        results = self.program.with_partitions(watched)(inputs)
        if not all(memory.expired() for memory in made - given - storages(results)):
            self._stop_for_kept_arguments()
        return results, self._allocated_so_far() - before

    def _stop_for_kept_arguments(self) -> None:
        self.keeps_arguments = True
        self.recordings.clear()
        self._log(
            "an op outside the graphs that keeps an argument. Have it keep a clone"
        )

    def _allocated_so_far(self) -> int:
        return torch.cuda.memory_stats(self.pool.device)[
            "allocated_bytes.all.allocated"
        ]

    def _has_settled(self, history: _History, inputs: list[Any], is_new: bool) -> bool:
        """Return whether these sizes and addresses come often enough to be worth a recording."""
        addresses, call_counts = self._addresses(inputs), history.call_counts
        count, last_call = call_counts.pop(addresses, (0, self.pool.calls))
        call_counts[addresses] = count + 1, self.pool.calls
        if len(call_counts) > _MOST_SEEN:
            del call_counts[next(iter(call_counts))]
        # One of several sets that take turns, as the weights of blocks that share a graph do.
        has_returned = last_call < history.last_call
        history.last_call = self.pool.calls
        if (replays := history.last_use.replays) >= _WORTH_RECORDING:
            history.warmup_calls = int(replays < 4 * _WORTH_RECORDING)
            history.misses, history.last_use = 0, ReplayCount()
        history.misses = 0 if has_returned or is_new else history.misses + 1
        if history.misses > (_MOST_WARMUP_CALLS // 2 if count else _MOST_SEEN // 8):
            self._log(
                "static inputs that move, or sizes from data that change, every few calls"
            )
        self.unproven = [x for x in self.unproven if x.replays < _WORTH_RECORDING]
        most = _MOST_UNPROVEN_WHILE_GROWING if self._is_growing() else _MOST_UNPROVEN
        if is_new and len(self.unproven) >= most and count < _CALLS_BESIDE_UNPROVEN:
            return False
        if count < history.warmup_calls and not has_returned:
            return False
        if not (has_room := self.pool.evict(unused_since=last_call)):
            self._log("more recordings in use than direct replay keeps")
        return has_room

    def _is_growing(self) -> bool:
        """Return whether the last call's sizes are one more even step, as a growing cache's are."""
        return len(self.last_keys) == 3 and all(
            c - b == b - a for a, b, c in zip(*self.last_keys, strict=True)
        )

    def _record(
        self, key: tuple[int, ...], history: _History, inputs: list[Any], is_new: bool
    ) -> Sequence[Any]:
        self.pool.make_room(history.call_bytes)
        self._drop_outdated()
        weights = {position: inputs[position] for position in self.weights}
        del history.call_counts[self._addresses(inputs)]
        recording = Recording(self.pool, weights, len(inputs))
        results = recording.record(self.program, inputs)
        if recording.graphs and not recording.is_stale:
            self.recordings.setdefault(key, []).insert(0, recording)
            self.unproven += [recording.use] * (is_new and history.warmup_calls > 0)
        history.is_capturable = bool(recording.graphs) or recording.is_stale
        history.warmup_calls = min(max(2 * history.warmup_calls, 1), _MOST_WARMUP_CALLS)
        history.last_use = recording.use
        if recording.was_kept:
            self._stop_for_kept_arguments()
        for index, cause in recording.skipped.items():
            self._log(f"partition {index}, which {cause}", index)
        return results

    def _drop_outdated(self) -> None:
        freed = itertools.count()

        def may_serve(recording: Recording) -> bool:
            lost = recording.lost_inputs()
            is_cache = all(position in self.program.mutated for position in lost)
            return not lost or (is_cache and next(freed) < _MOST_FREED_CACHES)

        for recordings in self.recordings.values():
            recordings[:] = [r for r in recordings if not r.is_stale and may_serve(r)]

    def _log(self, cause: str, partition: int | None = None) -> None:
        if cause not in self.logged or config.triton.cudagraph_or_error:
            self.logged.add(cause)
            if partition is not None or not self.recordings:
                decisions.mark_not_captured(self.records, cause, partition)
            log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs due to {cause}")

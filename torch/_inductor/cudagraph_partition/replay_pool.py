"""The memory that all direct replays on one device share. See Note [Direct replay]."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from typing import Any, Protocol, TYPE_CHECKING, TypeVar

import torch
from torch.utils._ordered_set import OrderedSet

from ..runtime.graph_capture import capture, private_stream


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

_T = TypeVar("_T")

_LONGEST_WAIT = 1.0  # seconds; the holder may itself be waiting for this thread
GRAPHS_BYTES = 256 << 20  # for the graphs themselves, on each device
_WORTH_A_NEW_POOL = 64 << 20  # bytes allocated in the course of a call

_pools: weakref.WeakValueDictionary[torch.device, ReplayPool] = (
    weakref.WeakValueDictionary()
)
_pools_lock = threading.Lock()
_captures: OrderedSet[object] = OrderedSet()
_retired: list[list[torch.cuda.CUDAGraph]] = []


class PoolUser(Protocol):
    recordings: dict[Any, list[Any]]

    def drop_recordings(self) -> None: ...


def release(graphs: list[torch.cuda.CUDAGraph]) -> None:
    """Destroy graphs, now or else later: that would invalidate a capture that is under way."""
    _retired.append(graphs)
    if not _captures and not torch.cuda.is_current_stream_capturing():
        _retired.clear()


class ReplayPool:
    """It serves one call at a time, and holds nothing from one call to the next."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.users = device, weakref.WeakSet[PoolUser]()
        self._last_stream = torch.cuda.Stream(device)
        self._lock, self._holder = threading.Lock(), 0
        self._largest_call = self.calls = 0
        self._handle = torch.cuda.graph_pool_handle()
        # The pool lasts as long as one of its graphs.
        self._keeper: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, release, self._keeper).atexit = False
        weakref.finalize(self, torch._C._cuda_clearCublasWorkspaces).atexit = False

    @staticmethod
    def of(device: torch.device) -> ReplayPool:
        with _pools_lock:
            return _pools.get(device) or _pools.setdefault(device, ReplayPool(device))

    def acquire(self) -> bool:
        """Return False for a call from within another, and after too long a wait."""
        thread = threading.get_ident()
        if self._holder == thread or not self._lock.acquire(timeout=_LONGEST_WAIT):
            return False
        self._holder, self.calls = thread, self.calls + 1
        if (
            torch._C._cuda_getCurrentRawStream(self.device.index)
            != self._last_stream.cuda_stream
        ):
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(self._last_stream)
            self._last_stream = stream
        return True

    def release(self) -> None:
        self._holder = 0
        self._lock.release()

    def make_room(self, call_bytes: int) -> None:
        """Start anew for the largest call so far, since small calls fit its blocks."""
        if self._keeper and call_bytes > max(self._largest_call, _WORTH_A_NEW_POOL):
            self.start_anew()
            torch.cuda.empty_cache()
        elif call_bytes > torch.cuda.mem_get_info(self.device)[0]:
            torch.cuda.empty_cache()  # which the allocator cannot do during a capture
        self._largest_call = max(self._largest_call, call_bytes)

    def start_anew(self, held: Sequence[torch.UntypedStorage] = ()) -> None:
        """Drop all recordings. The old memory lasts as long as the storages that borrow from it."""
        for user in list(self.users):
            user.drop_recordings()
        for storage in held:
            weakref.finalize(storage, release, [*self._keeper]).atexit = False
        release([*self._keeper])
        self._keeper.clear()

    def evict(self, unused_since: int) -> bool:
        """Get within ``GRAPHS_BYTES``, if dropping the recordings that were idle that long does it."""
        lists = [own for user in self.users for own in user.recordings.values()]
        entries = [(recording, own) for own in lists for recording in own]
        excess = sum(recording.bytes for recording, _ in entries) - GRAPHS_BYTES
        for recording, own in sorted(entries, key=lambda entry: entry[0].last_call):
            if excess < 0 or recording.last_call > unused_since:
                break
            own.remove(recording)
            excess -= recording.bytes
        return excess < 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Surround the captures of one call."""
        was_collecting = gc.isenabled()
        gc.disable()  # garbage may hold other people's graphs
        _captures.add(self)
        try:
            with torch.cuda.device(self.device):
                yield
        finally:
            _captures.remove(self)
            if was_collecting:
                gc.enable()
            release([])

    def capture(self, run: Callable[[], _T]) -> tuple[torch.cuda.CUDAGraph, _T]:
        if not self._keeper:
            self._handle = torch.cuda.graph_pool_handle()
            # cuBLAS then takes its workspace for our stream from this pool, which outlasts any use.
            torch._C._cuda_clearCublasWorkspaces()
        graph, result = capture(run, self._handle, private_stream(self.device))
        self._keeper[:] = self._keeper or [graph]
        return graph, result

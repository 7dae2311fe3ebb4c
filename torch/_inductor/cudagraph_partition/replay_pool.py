"""The memory that all direct replays on one device share. See Note [Direct replay]."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from typing import Protocol, TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet

from .. import compat


if TYPE_CHECKING:
    from collections.abc import Iterator


_LONGEST_WAIT = 1.0  # seconds; the holder may itself be waiting for this thread
_WORTH_A_NEW_POOL = 64 << 20  # bytes allocated in the course of a call

_pools: weakref.WeakValueDictionary[torch.device, ReplayPool] = (
    weakref.WeakValueDictionary()
)
_pools_lock = threading.Lock()
_captures: OrderedSet[object] = OrderedSet()
_retired: list[list[torch.cuda.CUDAGraph]] = []


class PoolUser(Protocol):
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
        self._stream, self._last_stream = (torch.cuda.Stream(device) for _ in range(2))
        self._lock, self._holder = threading.Lock(), 0
        self._largest_call = 0
        self._handle = torch.cuda.graph_pool_handle()
        # The pool lasts as long as one of its graphs.
        self._keeper: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, release, self._keeper).atexit = False

    @staticmethod
    def of(device: torch.device) -> ReplayPool:
        with _pools_lock:
            return _pools.get(device) or _pools.setdefault(device, ReplayPool(device))

    def acquire(self) -> bool:
        """Return False for a call from within another, and after too long a wait."""
        thread = threading.get_ident()
        if self._holder == thread or not self._lock.acquire(timeout=_LONGEST_WAIT):
            return False
        self._holder = thread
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
            for user in list(self.users):
                user.drop_recordings()
            release([self._keeper.pop()])
            self._handle = torch.cuda.graph_pool_handle()
        self._largest_call = max(self._largest_call, call_bytes)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Surround the captures of one call."""
        was_collecting = gc.isenabled()
        gc.disable()  # garbage may hold other people's graphs
        _captures.add(self)
        try:
            # cuBLAS then takes its workspace from the pool, where nobody else can free it.
            with compat.fresh_cublas_workspaces(), torch.cuda.device(self.device):
                yield
        finally:
            _captures.remove(self)
            if was_collecting:
                gc.enable()
            release([])

    @contextlib.contextmanager
    def capture(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        how = self._handle, self._stream, "thread_local"
        try:
            with torch.cuda.graph(graph, *how):
                self._keeper[:] = self._keeper or [graph]
                compat.announce_current_stream()
                yield
        finally:
            compat.announce_current_stream()

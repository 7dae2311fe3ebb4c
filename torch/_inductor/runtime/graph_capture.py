"""Captures a CUDA graph beside other threads.

``torch.cuda.graph`` waits for the whole device, which breaks another thread's capture. In some
releases ``CUDAGraph.capture_begin`` also puts the default generator into capture mode, so that a
random draw in any other thread raises. There, work that draws nothing is captured through the driver.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, TYPE_CHECKING, TypeVar

import torch

from .. import compat


if TYPE_CHECKING:
    from collections.abc import Callable

_T = TypeVar("_T")
PoolHandle = Any

# What the driver keeps for a graph and for each of its kernels, on the host and on the device.
_GRAPH_BYTES, _NODE_BYTES = 128 << 10, 8 << 10
_USUAL_NODES = 100


@functools.cache
def _binding(name: str) -> Any:
    from cuda.bindings import driver

    return getattr(driver, name)


def _driver(name: str, *args: object) -> Any:
    status, *results = _binding(name)(*args)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[-1] if results else None


class _ThroughDriver(torch._C._CUDAGraph):
    """Takes the place of the native methods that ``CUDAGraph`` calls."""

    nodes, _executable, _pool = 0, None, None

    def capture_begin(
        self, pool: PoolHandle = None, capture_error_mode: str = ""
    ) -> None:
        from cuda.bindings.driver import CUstreamCaptureMode

        stream = self._stream = torch.cuda.current_stream()
        torch._C._cuda_beginAllocateCurrentThreadToPool(stream.device_index, pool)
        self._pool, mode = pool, CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._context = _driver("cuCtxGetCurrent")
        _driver("cuStreamBeginCapture", stream.cuda_stream, mode)

    def capture_end(self) -> None:
        try:
            graph = _driver("cuStreamEndCapture", self._stream.cuda_stream)
        finally:
            torch._C._cuda_endAllocateToPool(self._stream.device_index, self.pool())
        try:
            self.nodes = _driver("cuGraphGetNodes", graph)
            frees_on_launch = 1  # as torch's graphs do, for cudaMallocAsync
            self._executable = _driver("cuGraphInstantiate", graph, frees_on_launch)
        finally:
            _driver("cuGraphDestroy", graph)

    def replay(self) -> None:
        with torch.cuda._DeviceGuard(index := self._stream.device_index):
            _driver("cuCtxSetCurrent", self._context)  # a new thread has none
            stream = torch._C._cuda_getCurrentRawStream(index)
            _driver("cuGraphLaunch", self._executable, stream)

    def pool(self) -> PoolHandle:
        return self._pool

    def __del__(self) -> None:
        with contextlib.suppress(RuntimeError, ImportError, AttributeError):  # at exit
            if self._executable is not None:
                _driver("cuGraphExecDestroy", self._executable)
            if self._pool is not None:
                torch._C._cuda_releasePool(self._stream.device_index, self._pool)


class GraphWithoutDraws(torch.cuda.CUDAGraph, _ThroughDriver):  # type: ignore[misc]
    """A graph in whose capture a random draw raises, and in no other thread."""


@functools.cache
def private_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream that no other thread gets, as it may one from torch's pool of 32."""
    if torch.version.hip:
        return torch.cuda.Stream(device)
    with torch.cuda.device(device):
        does_not_block = 1
        handle = _driver("cuStreamCreate", does_not_block)
    return torch.cuda.ExternalStream(int(handle), device)


def bytes_of(graph: torch.cuda.CUDAGraph) -> int:
    """Estimate the memory that the graph itself takes, without its tensors."""
    return _GRAPH_BYTES + _NODE_BYTES * getattr(graph, "nodes", _USUAL_NODES)


def capture(
    run: Callable[[], _T], pool: PoolHandle, stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, _T]:
    """Return a graph of what ``run`` launches, and its result. It may be called twice."""
    if compat.CAPTURE_STOPS_ALL_DRAWS and not torch.version.hip:
        attempt = GraphWithoutDraws()  # if it fails, it keeps the pool for the next
        try:
            return _capture(attempt, run, pool, stream)
        except RuntimeError as error:
            if "generator not in capture mode" not in str(error):
                raise
    try:
        return _capture(torch.cuda.CUDAGraph(), run, pool, stream)
    except RuntimeError:
        # A capture that ends badly leaves the allocator and the generator in capture mode.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            torch.zeros(1, device=stream.device)
        raise


def _capture(
    graph: torch.cuda.CUDAGraph,
    run: Callable[[], _T],
    pool: PoolHandle,
    stream: torch.cuda.Stream,
) -> tuple[torch.cuda.CUDAGraph, _T]:
    try:
        with torch.cuda.stream(stream):
            compat.announce_current_stream()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return graph, run()
            finally:
                graph.capture_end()
    finally:
        compat.announce_current_stream()

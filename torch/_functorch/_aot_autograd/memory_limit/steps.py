"""Keeps the sum of a step's graphs within the limit, as they run.

Note [The graphs of a step]
~~~~~~~~~~~~~~~~~~~~~~~~~~~
No graph can see the others, nor how often it will be called. So each call asks for its room just before
its forward and its backward. What the step holds beside it is known from the storages that earlier calls
made, and on CUDA also from the allocator, which shows eager work.

If there is too little room, the earliest calls that still wait for their backward are *evicted*: what
they saved is dropped, and their forward runs again when it is needed, as a checkpoint's does. That holds
from the first step on and at any sizes, and costs nothing while there is room.

Eviction cannot shrink a call's own peak, and recomputes more than a plan does. So each graph also learns
how much to leave to the others, and ``_dynamo/memory_limit.py`` has it planned again if it does not.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, ClassVar, TYPE_CHECKING

import torch
from torch._guards import active_fake_mode
from torch._inductor.memory_trace.allocator import block_on
from torch.utils.checkpoint import get_device_states, set_device_states

from .limit import MemoryLimitError


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from .needs import Need

# Of the limit. A graph leaves more only for what cannot be evicted.
FAIR_SHARE = 0.5
_SLACK = 0.01  # of a peak, which a dry run has allowed for blocks that are not split


class Graph:
    """A compiled plan, and what its calls have seen."""

    def __init__(self, need: Need, compiled: Callable[[list[Any]], Any]) -> None:
        self.need, self.compiled = need, compiled
        # Bytes to leave to the rest of the step. They change between steps only, since a
        # checkpoint must find the same plan twice.
        self.beside = self.seen = 0
        self.meanwhile = 0.0  # the most that the others have needed while a call waited
        self.has_finished = False
        self.block = block_on(need.device)

    def __call__(self, args: list[Any], limit: int) -> Any:
        # DDP's optimizer runs each bucket's graph on fake tensors while it compiles the next.
        if not (self.need.trains or Step.is_under_way()) or active_fake_mode():
            return self.compiled(args)
        step, call = Step.at_forward(self, limit), Call(self, args)
        if step.calls:
            step.track(x for x in args if getattr(x, "grad_fn", None))
        step.make_room(call)
        call.keep_random_state()
        results = self.compiled(args)
        call.made = step.track(results)
        if self.need.trains and (node := _backward_of(results)):
            call.wait_for(node, step)
        return results

    def size_of(self, storages: Iterable[torch.UntypedStorage]) -> int:
        return sum(self.block(x.nbytes()) for x in storages)


def _backward_of(results: Iterable[Any]) -> Any:
    nodes = (getattr(x, "grad_fn", None) for x in results)
    return next(
        (x for x in nodes if isinstance(x, torch.autograd.function.BackwardCFunction)),
        None,
    )


def _storages(
    values: Iterable[Any], device: torch.device
) -> Iterator[torch.UntypedStorage]:
    for x in values:
        if hasattr(x, "__tensor_flatten__"):
            yield from _storages(
                (getattr(x, name) for name in x.__tensor_flatten__()[0]), device
            )
        elif (
            isinstance(x, torch.Tensor)
            and x.device == device
            and x.layout == torch.strided
        ):
            yield x.untyped_storage()


class Call:
    def __init__(self, graph: Graph, args: list[Any]) -> None:
        self.graph, self.point = graph, graph.need.point_of(args)
        self.args = list(args)
        is_captured = (
            graph.need.device.type == "cuda"
            and torch.cuda.is_current_stream_capturing()
        )
        self.repeats = graph.need.repeats and not is_captured
        self.versions = _versions(args) if self.repeats else []
        self.least = _converted_gradients(args) if graph.need.trains else 0
        self.made: weakref.WeakSet[Any] = (
            weakref.WeakSet()
        )  # the storages of its results
        self.saved: weakref.WeakSet[Any] = (
            weakref.WeakSet()
        )  # those of neither results nor inputs
        self.dropped: list[int] = []
        self.restored: dict[int, torch.Tensor] = {}

    def peak(self, room: float, exactly: bool) -> float:
        return max(self.graph.need.at(self.point, room, exactly), self.least)

    def keep_random_state(self) -> None:
        need = self.graph.need
        if self.repeats and need.draws:
            self.random = (
                torch.get_rng_state(),
                *get_device_states(torch.empty(0, device=need.device)),
            )

    def wait_for(self, node: Any, step: Step) -> None:
        """The node owns this call from now on."""
        self.node, device = weakref.ref(node), step.device
        saved = set(_storages((x.data for x in node._raw_saved_tensors), device))
        self.saved.update(saved.difference(_storages(self.args, device), self.made))
        if not self.repeats:
            self.args.clear()
        step.storages |= self.saved
        self.bytes = self.graph.size_of([*self.saved, *self.made])
        step.calls[id(self)] = self
        node.register_prehook(_outside_compiles(self._before_backward))
        node.register_hook(_outside_compiles(self._after_backward))

    @torch._disable_dynamo
    def _before_backward(self, gradients: Any) -> None:
        step = Step.current[self.graph.need.device]
        step.calls.pop(id(self), None)
        torch.autograd.Variable._execution_engine.queue_callback(step.end)
        step.make_room(self, [*self.made, *self.saved, *step.track(gradients)])

    @torch._disable_dynamo
    def _after_backward(self, gradients: Any, _: Any) -> None:
        step = Step.current[self.graph.need.device]
        step.track(gradients)
        if torch._C._autograd._get_current_graph_task_keep_graph():
            step.calls[id(self)] = self
        else:
            self.args.clear()

    def evict(self) -> bool:
        if self.dropped or not self.args or not self._has_same_inputs():
            return False
        for index, saved in enumerate(self.node()._raw_saved_tensors):  # type: ignore[union-attr]
            # A tensor that has hooks is the user's checkpoint's, or is offloaded.
            if saved.unpack_hook is None and type(saved.data) is torch.Tensor:
                if any(
                    x in self.saved
                    for x in _storages([saved.data], self.graph.need.device)
                ):
                    saved.register_hooks(lambda _, index=index: index, self._restore)
                    self.dropped.append(index)
        return bool(self.dropped)

    def _has_same_inputs(self) -> bool:
        return self.versions == _versions(self.args)

    @torch._disable_dynamo
    def _restore(self, index: int) -> torch.Tensor:
        if index not in self.restored:
            if not self._has_same_inputs():
                raise RuntimeError(
                    "An input of a compiled graph was modified by an inplace operation after its "
                    "forward, which memory_limit has to run again. Modify a copy, or raise the limit."
                )
            with contextlib.ExitStack() as stack:
                if self.graph.need.draws:
                    kind, (host, devices, states) = (
                        self.graph.need.device.type,
                        self.random,
                    )
                    stack.enter_context(
                        torch.random.fork_rng(devices, device_type=kind)
                    )
                    torch.set_rng_state(host)
                    set_device_states(devices, states, device_type=kind)
                as_they_are = torch.autograd.graph.saved_tensors_hooks(
                    torch.detach, lambda x: x
                )
                with torch.enable_grad(), torch._C._DisableAutocast(), as_they_are:
                    results = self.graph.compiled(list(self.args))
            saved = _backward_of(results)._raw_saved_tensors
            self.restored = {i: saved[i].data for i in self.dropped}
        return self.restored.pop(index)


def _versions(args: list[Any]) -> list[int]:
    return [x._version for x in args if torch.is_tensor(x) and not x.is_inference()]


def _outside_compiles(hook: Callable[..., None]) -> Callable[..., None]:
    """Compiled autograd traces hooks, and makes a backward of its own."""
    return lambda *args: None if torch.compiler.is_compiling() else hook(*args)


def _converted_gradients(args: list[Any]) -> int:
    """Return what the gradients take while autograd converts them to their ``grad_dtype``."""
    leaves = [x for x in args if type(x) is torch.nn.Parameter and x.requires_grad]
    if not (
        converted := [x.nbytes for x in leaves if x.grad_dtype not in (x.dtype, None)]
    ):
        return 0
    return max(converted) + sum(
        x.numel() * (x.grad_dtype or x.dtype).itemsize for x in leaves
    )


class Step:
    current: ClassVar[dict[torch.device, Step]] = {}

    def __init__(self, first: Graph, limit: int, earlier: Step | None) -> None:
        self.device, self.limit, self.has_ended = first.need.device, limit, False
        # Those that wait for their backward, from the earliest on. Some may be an earlier step's.
        self.calls: weakref.WeakValueDictionary[int, Call] = (
            weakref.WeakValueDictionary(earlier.calls if earlier else {})
        )
        self.storages = weakref.WeakSet(
            x for call in self.calls.values() for x in call.saved
        )
        self.start = self._allocated() - first.size_of(self.storages)
        self.graphs: set[Graph] = set()

    @classmethod
    def is_under_way(cls) -> bool:
        return any(step.calls and not step.has_ended for step in cls.current.values())

    @classmethod
    def at_forward(cls, graph: Graph, limit: int) -> Step:
        step = cls.current.get(device := graph.need.device)
        is_in_backward = torch._C._current_graph_task_id() != -1
        if step is None or not (is_in_backward or (step.calls and not step.has_ended)):
            step = cls.current[device] = Step(graph, limit, step)
        step.limit = limit
        return step

    def end(self) -> None:
        for graph in self.graphs:
            graph.beside, graph.has_finished = graph.seen, True
        self.graphs.clear()
        self.has_ended = True

    def track(self, values: Iterable[Any]) -> weakref.WeakSet[Any]:
        found = weakref.WeakSet(_storages(values, self.device))
        self.storages |= found
        return found

    def _allocated(self) -> int:
        if self.device.type != "cuda":
            return 0
        return torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"][
            "all"
        ]["current"]

    def make_room(self, call: Call, own: Iterable[Any] = ()) -> None:
        """``own`` are the storages that the call's peak includes."""
        graph, limit = call.graph, self.limit
        own_bytes = graph.size_of(set(own))
        self.graphs.add(graph)

        def others() -> tuple[int, int]:
            """Return what graphs hold beside this call, and that along with eager work."""
            tracked = graph.size_of(self.storages) - own_bytes
            slack = int(_SLACK * graph.need.record["peak"])
            return tracked, max(
                tracked, self._allocated() - self.start - own_bytes - slack
            )

        tracked, held = others()
        graph.seen = max(graph.seen, min(held, int(FAIR_SHARE * limit)))
        for earlier in list(self.calls.values()):
            if held + (peak := call.peak(limit - held, exactly=False)) <= limit:
                break
            if earlier.evict():
                tracked, held = others()
                wanted = int(min(held + peak, FAIR_SHARE * limit))
                earlier.graph.seen = max(earlier.graph.seen, wanted)
        graph.seen = max(graph.seen, held)
        total = held + call.peak(limit - held, exactly=False)
        for other in self.calls.values():
            other.graph.meanwhile = max(other.graph.meanwhile, total - other.bytes)
        # The first step shows what eager work holds, and has the libraries' lasting allocations.
        counted = held if graph.has_finished else tracked
        if counted + (peak := call.peak(limit - counted, exactly=True)) > limit:
            self.end()
            raise _too_little_room(limit, counted, peak)


def _too_little_room(limit: int, held: int, peak: float) -> MemoryLimitError:
    if peak == float("inf"):
        return MemoryLimitError(
            f"memory_limit is {limit:,} bytes, and a graph needs more at these sizes. Without its "
            "guards it cannot be planned again. Give the largest sizes with mark_dynamic."
        )
    smallest = held + int(peak)
    reserve = f" To plan for less, set torch._functorch.config.memory_limit_reserve to {held:,}."
    return MemoryLimitError(
        f"memory_limit is {limit:,} bytes, and the smallest limit that this step can meet as it was "
        f"planned is {smallest:,} bytes: {int(peak):,} for one graph with its gradients, and {held:,} "
        "that the rest of the step holds meanwhile. Raise it, or use a smaller batch."
        + reserve
        * (held > 0),
        smallest,
    )

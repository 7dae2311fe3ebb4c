"""What an op allocates and frees again while it runs, which no graph shows."""

from __future__ import annotations

import itertools
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._C._profiler import ProfilerConfig, ProfilerState
from torch._ops import OpOverload
from torch._prims_common import compute_required_storage_length
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes

from .op_tuning.inputs import private_random_state


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence


aten = torch.ops.aten

# Made-up integers could trip a device-side assert in any other op. These are valid with zeros.
_TAKE_ZEROS = frozenset(
    [
        aten.index_put_,
        aten.index_put,
        aten.embedding_dense_backward,
        aten.randint,
    ]
)

_measured: dict[str, int] = {}
_measurable: OrderedSet[OpOverload] = OrderedSet()


def allow_measuring(op: OpOverload) -> None:
    """Declare that a custom op has no effects, and takes any floats and integers that are zero."""
    _measurable.add(op)


def is_measurable(op: object) -> bool:
    return op in _measurable


def working_bytes(
    op: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device: torch.device,
    made: int,
) -> int:
    """Return the op's peak beyond its results, which take ``made`` bytes. Arguments are fake.

    PyTorch's own ops are run once on made-up values. Any other is given as much again as it makes.
    """
    if not isinstance(op, OpOverload) or not (
        op.namespace == "aten" or op in _measurable
    ):
        return made
    tensors = [
        x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)
    ]
    if op.is_view or not op._schema.returns or all(x.device != device for x in tensors):
        return 0
    takes_integers = any(
        not x.is_floating_point() and x.dtype != torch.bool for x in tensors
    )
    takes_zeros = (
        "attention" in op.name()
        or op.overloadpacket in _TAKE_ZEROS
        or op in _measurable
    )
    if takes_integers and not takes_zeros:
        return made
    layouts = pytree.tree_map_only(
        torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype, x.device), (args, kwargs)
    )
    key = repr((op, layouts, torch.get_num_threads()))
    if key not in _measured:
        try:
            _measured[key] = max(_peak_of(op, args, kwargs, device) - made, 0)
        except RuntimeError:
            # Memory ran out, the op refuses the values, or a profiler is running.
            return made
    return _measured[key]


def _peak_of(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> int:
    def real(x: torch.Tensor) -> torch.Tensor:
        length = compute_required_storage_length(x.shape, x.stride(), 0)
        value = 0.5 if x.is_floating_point() else 0
        flat = torch.full([length], value, dtype=x.dtype, device=x.device)
        return flat.as_strided(x.shape, x.stride())

    with (
        _disable_current_modes(),
        torch._C._DisablePythonDispatcher(),
        private_random_state(device),
    ):
        args, kwargs = pytree.tree_map_only(torch.Tensor, real, (args, kwargs))
        measure = _peak_on_host if device.type == "cpu" else _allocated_on_device
        return measure(lambda: op(*args, **kwargs), device)


def _allocated_on_device(run: Callable[[], object], device: torch.device) -> int:
    """The sum of all allocations bounds the peak, and the user's record of peaks is not reset."""

    def total() -> int:
        return torch.accelerator.memory_stats(device)["allocated_bytes.all.allocated"]

    run()  # libraries allocate for good at their first call
    before = total()
    run()
    return total() - before


def _peak_on_host(run: Callable[[], object], device: torch.device) -> int:
    """The legacy profiler serves, since it neither starts Kineto nor logs."""
    no_options = torch._C._profiler._ExperimentalConfig()
    settings = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, no_options
    )
    torch.autograd._enable_profiler_legacy(settings)
    try:
        run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    changes = ([event.cpu_memory_usage() for event in events] for events in threads)
    return sum(max(itertools.accumulate(own, initial=0)) for own in changes)

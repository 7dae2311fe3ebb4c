"""What an op allocates and frees again while it runs, which no graph shows."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._C._profiler import ProfilerConfig, ProfilerState
from torch._ops import OpOverload
from torch._prims_common import compute_required_storage_length
from torch.fx._analysis.arguments import bind
from torch.fx._analysis.errors import report_if_internal
from torch.fx._analysis.made_up_inputs import is_measurable, private_random_state
from torch.utils._python_dispatch import _disable_current_modes


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence


aten = torch.ops.aten

# These sort their indices, and work on dense copies.
_SORTING = frozenset([aten.index_put_, aten.index_put, aten.embedding_dense_backward])
_SORTED_BYTES_AN_INDEX = 64
# What attention's backward takes from its forward, and its position among forward's results.
_FLASH_STATE = {"cum_seq_q": 2, "cum_seq_k": 3, "philox_seed": 6, "philox_offset": 7}
_FORWARD_STATE = {
    "_scaled_dot_product_efficient_attention": {"philox_seed": 2, "philox_offset": 3},
    "_scaled_dot_product_flash_attention": _FLASH_STATE,
    "_scaled_dot_product_cudnn_attention": _FLASH_STATE,
}

_measured: dict[str, int] = {}


def working_bytes(
    op: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device: torch.device,
    made: int,
) -> int:
    """Return the op's peak beyond its results, which take ``made`` bytes. Arguments are fake.

    PyTorch's own ops are run once on made-up floats. Any other is given as much again as it makes,
    and so is one that takes integers: a made-up seed or index can kill the process.
    """
    if not isinstance(op, OpOverload) or not (
        op.namespace == "aten" or is_measurable(op)
    ):
        return made
    tensors = [
        x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)
    ]
    if op.is_view or not op._schema.returns or all(x.device != device for x in tensors):
        return 0
    integers = [x for x in tensors if not (x.is_floating_point() or x.is_complex())]
    if op.overloadpacket in _SORTING:
        values = (
            args[0] if op.overloadpacket is aten.embedding_dense_backward else args[2]
        )
        indices = sum(
            x.numel() for x in integers if x is not args[0] and x is not values
        )
        copies = sum(
            x.numel() * x.itemsize for x in (args[0], values) if not x.is_contiguous()
        )
        return made + copies + _SORTED_BYTES_AN_INDEX * indices
    if any(x.dtype != torch.bool for x in integers) and not (
        is_measurable(op) or _forward_of(op) in _FORWARD_STATE
    ):
        return made
    layouts = pytree.tree_map_only(
        torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype, x.device), (args, kwargs)
    )
    key = repr((op, layouts, torch.get_num_threads()))
    if key not in _measured:
        try:
            _measured[key] = max(_peak_of(op, args, kwargs, device) - made, 0)
        except Exception as error:
            report_if_internal(error)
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
        if _forward_of(op) in _FORWARD_STATE:
            args, kwargs = (), _with_forward_state(op, bind(op, args, kwargs))
        run = functools.partial(op, *args, **kwargs)
        if device.type != "cpu":
            run()  # libraries allocate for good at their first call
        return _peak_during(run, device)


def _forward_of(op: OpOverload) -> str | None:
    name, is_backward, _ = op._opname.partition("_backward")
    return name if is_backward else None


def _with_forward_state(op: OpOverload, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of attention's backward, with the seeds that its forward makes."""
    forward = getattr(aten, name := str(_forward_of(op))).default
    known = given | {"compute_log_sumexp": True}
    names = (argument.name for argument in forward._schema.arguments)
    results = forward(**{key: known[key] for key in names if key in known})
    return given | {key: results[at] for key, at in _FORWARD_STATE[name].items()}


def _peak_during(run: Callable[[], object], device: torch.device) -> int:
    """The legacy profiler neither starts Kineto nor logs, and the user's record of peaks stays."""
    if device.type != "cpu" and (
        device.type != "cuda" or torch.autograd._profiler_enabled()
    ):
        # The sum of all allocations bounds the peak.
        before = _allocated_so_far(device)
        run()
        return _allocated_so_far(device) - before
    no_options = torch._C._profiler._ExperimentalConfig()
    settings = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, no_options
    )
    torch.autograd._enable_profiler_legacy(settings)
    try:
        run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    change = operator.methodcaller(f"{device.type}_memory_usage")
    changes = (map(change, events) for events in threads)
    return sum(max(itertools.accumulate(own, initial=0)) for own in changes)


def _allocated_so_far(device: torch.device) -> int:
    return torch.accelerator.memory_stats(device)["allocated_bytes.all.allocated"]

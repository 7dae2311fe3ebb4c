"""Makes a smaller call to check and time, in place of one on a pool such as a KV cache."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch.fx._analysis.values import tensors_in

from ...virtualized import V
from ..errors import Rejected
from .integer_ranges import is_integer


if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..call import Call
    from ..options import InputGenerator
    from .inputs import Resolve


_POOL_BYTES = 64 << 20
# The made-up inputs, the op's result, a candidate's, and their temporaries.
_COPIES_HELD = 6


def smaller_call(call: Call, resolve: Resolve) -> tuple[Call, int] | None:
    """Return the call with its largest dimension cut, and that dimension's new size.

    That is for a large tensor that is written to by index, and for one that leaves no room to tune.
    """
    bytes_of = functools.partial(_bytes_of, resolve=resolve)
    tensors = tensors_in(call.inputs)
    if not tensors or bytes_of(pool := max(tensors, key=bytes_of)) <= _POOL_BYTES:
        return None
    is_written = any(call.inputs[position] is pool for position in call.mutated)
    needed = _COPIES_HELD * sum(map(bytes_of, tensors))
    if not (is_written and any(map(is_integer, tensors))) and needed <= _free_bytes(
        call.device
    ):
        return None
    old = max(map(resolve, pool.shape))
    new = max(old * _POOL_BYTES // bytes_of(pool), 2)

    def cut(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _cut_tensor(value, resolve, old, new)
        is_size = type(value) is int or isinstance(value, torch.SymInt)
        return new if is_size and resolve(value) == old else value

    with V.fake_mode:
        arguments = pytree.tree_map(cut, call.arguments)
        result = pytree.tree_map(cut, call.result)
    smaller = dataclasses.replace(call, arguments=arguments, result=result)
    # A size that was an input must stay one, since the candidates take the inputs by position.
    return (smaller, new) if smaller.input_names == call.input_names else None


def with_indices_below(
    size: int, generators: Mapping[str, InputGenerator]
) -> dict[str, Any]:
    """Return the user's generators, with the indices that they make for the whole pool wrapped."""

    def wrapped(generate: InputGenerator) -> InputGenerator:
        def within(template: torch.Tensor) -> torch.Tensor:
            values = generate(template)
            if not is_integer(values) or size > torch.iinfo(values.dtype).max:
                return values
            return values.where(values < size, values % size)

        return within

    return {name: wrapped(generate) for name, generate in generators.items()}


def check_room(call: Call, resolve: Resolve) -> None:
    """Raise ``Rejected`` if the inputs and three sets of results cannot fit.

    Trying would raise the recorded peak, up to which Inductor then copies tensors that it benchmarks.
    """
    results = [*call.outputs, *(call.inputs[position] for position in call.mutated)]
    needed = sum(_bytes_of(x, resolve) for x in tensors_in([call.inputs, results * 3]))
    if needed > _free_bytes(call.device):
        raise Rejected("out of memory", f"checking it needs {needed >> 20} MiB")


def _bytes_of(x: torch.Tensor, resolve: Resolve) -> int:
    lengths = (
        resolve(n) * resolve(s) for n, s in zip(x.shape, x.stride(), strict=True)
    )
    return max(lengths, default=1) * x.dtype.itemsize


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return reachable - torch.cuda.memory_allocated(device)


def _cut_tensor(x: torch.Tensor, resolve: Resolve, old: int, new: int) -> torch.Tensor:
    """Keep the order of the strides, and the gaps that a view of a larger tensor has."""
    shape, strides = list(x.shape), list(x.stride())
    for dim in range(x.ndim):
        if resolve(shape[dim]) == old:
            span, shape[dim] = old * resolve(strides[dim]), new
            strides = [
                resolve(s) * new // old if 0 < span <= resolve(s) else s
                for s in strides
            ]
    return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)

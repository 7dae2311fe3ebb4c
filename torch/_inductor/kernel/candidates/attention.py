"""The candidates for what ``attention_pattern`` matches: launches of ``attention_kernel``."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import triton

from ...op_tuning.options import CustomOpConfig, Unsupported
from ...op_tuning.patterns.skeleton import same_size
from ...op_tuning.sizes import Point
from . import attention_kernel
from .support import card_limits, runs_on


if TYPE_CHECKING:
    from torch import Tensor


_MAX_HEAD_SIZE, _MAX_GROUP, _MAX_BATCH = 256, 64, 65535


def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float = 1.0,
    rotary: int = 0,
    **rest: Any,
) -> Tensor:
    """Call the kernel on what the pattern captured, each tensor in whatever shape it has."""
    batch, _, length, size = keys.shape
    heads, tables, weights = [batch, -1, size], [-1, rotary], [size]
    shapes = {"key": heads, "value": heads, "cos": tables, "sin": tables}
    shapes |= {"query_weight": weights, "key_weight": weights}
    for name in sorted(shapes.keys() & rest.keys()):  # the trace keys the stored result
        rest[name] = rest[name].reshape(shapes[name])
    if (mask := rest.get("mask")) is not None:
        mask = mask[(None,) * (4 - mask.ndim)].squeeze(2)
        rest["mask"] = (
            mask.expand(-1, -1, length) if same_size(mask.shape[-1], 1) else mask
        )
    op = (
        attention_kernel.write_and_attend
        if "position" in rest
        else attention_kernel.attend
    )
    return op(query.reshape(heads), keys, values, scale, **rest)


def _supports(
    query: Tensor, keys: Tensor, values: Tensor, **_: Any
) -> bool | Unsupported:
    batch, _kv_heads, _length, size = map(Point(), keys.shape)
    if size > _MAX_HEAD_SIZE or batch > _MAX_BATCH:
        return Unsupported(
            f"it takes heads of up to {_MAX_HEAD_SIZE}, and batches of up to {_MAX_BATCH}"
        )
    if not (runs := runs_on(keys)):
        return runs
    if values.dtype != keys.dtype or not all(
        same_size(x.stride(3), 1) for x in (keys, values)
    ):
        return Unsupported("it needs caches of one dtype, with dense heads")
    return True


def configs(tensors: dict[str, Tensor]) -> list[CustomOpConfig]:
    """Return the few launch configurations that can win at these sizes."""
    keys = tensors["keys"]
    if not runs_on(keys):
        return [CustomOpConfig(decode_attention, supports=_supports)]
    batch, kv_heads, length, size = map(Point(), keys.shape)
    heads = Point()(tensors["query"].numel()) // (batch * size)
    processors, _ = card_limits(keys.device)
    # As many positions as have keys that fit in registers.
    tile = max(16, 16384 // triton.next_power_of_2(size))

    def launch(grouped: bool, block_t: int, may_split: bool) -> dict[str, Any]:
        programs = batch * (kv_heads if grouped else heads)
        wanted = min(2 * processors // programs, triton.cdiv(length, block_t), 64)
        splits = triton.next_power_of_2(max(wanted, 1) + 1) // 2 if may_split else 1
        return {"grouped": grouped, "block_t": block_t, "splits": splits, "warps": 8}

    options, is_short = [], length <= 16 * tile
    if is_short and batch * heads <= 2 * processors:
        options += [launch(False, tile, False), launch(False, tile // 2, True)]
    if heads <= _MAX_GROUP * kv_heads:
        options += [
            launch(True, min(tile, 256), True),
            launch(True, max(tile // 2, 16), True),
        ]
        options += [launch(True, min(tile, 256), False)] * is_short
    else:
        options.append(launch(False, tile, True))
    distinct = {str(option): option for option in options}.values()
    return [
        CustomOpConfig(decode_attention, supports=_supports, **option)
        for option in distinct
    ]

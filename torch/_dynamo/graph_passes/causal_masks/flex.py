"""Runs masked attention as flex attention, which skips hidden blocks. See Note [Causal masks]."""

from __future__ import annotations

import ast
import math
import operator
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx._analysis.layouts import same_shape, same_size, shape_of
from torch.fx._analysis.values import graphs_in, value_of
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import flex_attention as public
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .formulas import evaluate, formula_of
from .recipes import Unknown


if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from torch.fx import GraphModule

    from .recipes import Recipes


_BLOCK = 128
_TABLES = 8
# By the largest head: rows, columns, stages and warps, for forward and for backward.
_HOPPER_TILES: Any = [
    (64, (64, 64, 3, 4), (32, 64, 4, 4)),
    (128, (64, 64, 3, 4), (64, 64, 2, 4)),
    (256, (128, 64, 2, 8), (64, 64, 2, 8)),
]


class BlockMask(NamedTuple):
    """What takes a mask's place. The nodes are the tables of blocks, and then the formula's leaves."""

    formula: str
    nodes: tuple[Node, ...]


def check_supported(
    attention: Node, arguments: Mapping[str, Any], gm: GraphModule
) -> None:
    """Raise ``Unknown`` unless flex attention computes the same, and is likely to gain."""
    nodes = [arguments[name] for name in ("query", "key", "value", "attn_mask")]
    query, key, value, mask = values = [*map(value_of, nodes)]
    if not _runs_on(query.device, value_of(attention).dtype):
        raise Unknown("flex attention needs 16 bits and compute capability 8.0")
    if mask.dtype != torch.bool or arguments.get("dropout_p", 0) != 0:
        raise Unknown("flex attention takes neither an added mask nor dropout")
    if _may_need_the_backend(gm):
        raise Unknown("the graph chooses the backend of attention, or differentiates")
    if statically_known_true(query.shape[-2] <= 2 * _BLOCK):
        raise Unknown("it is too short to skip blocks")
    counts = [size for x in nodes[:3] for size in shape_of(x)[1::2]]
    if not (
        all(type(x) is FakeTensor for x in values)
        and query.ndim == key.ndim == value.ndim == 4 >= mask.ndim
        and same_shape(key.shape, value.shape)
        and same_size(query.shape[0], key.shape[0])
        and all(type(size) is int for size in counts)  # of heads and their elements
        and query.shape[1] % key.shape[1] == 0
        and 16 <= query.shape[3] <= 256
        and type(arguments.get("scale")) in (float, int, type(None))
    ):
        raise Unknown("flex attention does not take tensors of these kinds or shapes")


def _runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and not torch.version.hip
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and dtype in (torch.bfloat16, torch.float16)
    )


def _may_need_the_backend(gm: GraphModule) -> bool:
    """Return whether the program may count on one, as for second or forward-mode derivatives."""
    targets = {x.target for graph in graphs_in(gm) for x in graph.graph.nodes}
    signs = (
        torch.nn.attention._sdpa_kernel,
        torch.autograd.grad,
        torch._C._enter_dual_level,
    )
    cuda = torch.backends.cuda
    is_default = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
    return not (is_default and targets.isdisjoint(signs))


def empty_rows_see_all(attention: Node, arguments: Mapping[str, Any]) -> bool:
    """Return whether eager hides by a finite number, as cuDNN's kernel does on some releases."""
    numbers: list[object] = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op is torch.ops.aten.scalar_tensor.default:
                numbers.append(args[0])
            return op(*args, **kwargs or {})

    result, values = value_of(attention), tree_map_only(Node, value_of, dict(arguments))
    with result.fake_mode, torch.enable_grad():
        values |= {x: values[x].to(result.dtype) for x in ("query", "key", "value")}
        with Watch():
            torch.nn.functional.scaled_dot_product_attention(**values)
    return -math.inf not in numbers


def block_mask_for(mask: Node, recipes: Recipes, fills_empty_rows: bool) -> BlockMask:
    """Add the nodes for a mask that ``recipes`` has repeated."""
    formula, found = formula_of(mask)
    leaves = [recipes.add(torch.squeeze, x, _ones_in(x)) for x in found]
    size = [recipes.size(mask, dim) for dim in range(-value_of(mask).ndim, 0)]
    if fills_empty_rows:
        empty = recipes.add(torch.ops.inductor.empty_rows, leaves, repr(formula), size)
        axes = [axis for axis in (-4, -3, -2) if axis + 4 not in _ones_in(empty)]
        formula = "or", formula, ("read", len(leaves), *axes)
        leaves = [*leaves, recipes.add(torch.squeeze, empty, _ones_in(empty))]
    tables = recipes.add(torch.ops.inductor.mask_blocks, leaves, repr(formula), size)
    items = [recipes.add(operator.getitem, tables, i) for i in range(_TABLES)]
    return BlockMask(repr(formula), (*items, *leaves))


def _ones_in(node: Node) -> list[int]:
    return [dim for dim, size in enumerate(shape_of(node)) if same_size(size, 1)]


def replace(attention: Node, arguments: Mapping[str, Any], mask: BlockMask) -> None:
    attention.target = torch.ops.inductor.attention_in_blocks
    attention.kwargs = {}
    attention.args = (
        *(arguments[name] for name in ("query", "key", "value")),
        [*mask.nodes],
        mask.formula,
        arguments.get("scale"),
        value_of(attention).dtype,
    )


def _mask_blocks(
    leaves: list[Tensor], formula: str, size: Sequence[int]
) -> list[Tensor]:
    """``create_block_mask`` would fix a dynamic number of blocks to its present value."""
    shown = _in_blocks(leaves, formula, size).sum((-2, -1))
    whole = shown == _BLOCK**2
    partly = (shown > 0) & ~whole
    return [table for x in (partly, whole, partly.mT, whole.mT) for table in _listed(x)]


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's number of blocks, and their places. A sort takes Triton minutes to build."""
    last = blocks.shape[-1] - 1
    ranks = torch.arange(last + 1, device=blocks.device)[:, None]
    places = (blocks.cumsum(-1)[..., None, :] <= ranks).sum(-1).clamp(max=last)
    return blocks.sum(-1).int().contiguous(), places.int().contiguous()


def _empty_rows(leaves: list[Tensor], formula: str, size: Sequence[int]) -> Tensor:
    is_shown = _in_blocks(leaves, formula, size).any(5).any(3)
    rows = torch.arange(size[-1], device=is_shown.device)
    return ~is_shown[:, :, rows // _BLOCK, rows % _BLOCK]


def _in_blocks(leaves: list[Tensor], formula: str, size: Sequence[int]) -> Tensor:
    """Return the mask by batch, head, a block's row and column, and those within the block."""
    *_, batch, heads, _, length = 1, 1, *size
    # One more than is needed, since a dynamic size that may be 1 would get a guard.
    count = (length - 1) // _BLOCK + 2
    grid = batch, heads, count, count, _BLOCK, _BLOCK
    index = [
        torch.arange(n, device=leaves[0].device).view(n, *[1] * (5 - dim))
        for dim, n in enumerate(grid)
    ]
    row, column = index[2] * _BLOCK + index[4], index[3] * _BLOCK + index[5]
    inside = *index[:2], row.clamp(max=length - 1), column.clamp(max=length - 1)
    shows = evaluate(ast.literal_eval(formula), leaves, inside)
    return (shows & (row < length) & (column < length)).expand(grid)


def _attention_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: list[Tensor],
    formula: str,
    scale: float | None,
    dtype: torch.dtype,
) -> Tensor:
    length, leaves = query.shape[-2], mask[_TABLES:]
    query, key, value = (x.to(dtype) for x in (query, key, value))  # as autocast would
    # Checking for the end of the sequence makes the kernels take half as long again.
    if is_padded := not statically_known_true(length % _BLOCK == 0):
        padded = ((length - 1) // _BLOCK + 1) * _BLOCK
        query, key, value = (_Resize.apply(x, padded) for x in (query, key, value))
        leaves = [*leaves, query.new_full([], length - 1, dtype=torch.int32)]

    def shows(*arguments: Tensor) -> Tensor:
        own = ast.literal_eval(formula)
        if not is_padded:
            return evaluate(own, arguments[4:], arguments[:4])
        batch, head, row, column, *given, last = arguments
        inside = batch, head, row.minimum(last), column.minimum(last)
        return evaluate(own, given, inside) & (column <= last)

    parts: Any = (query.shape[-2],) * 2, *mask[:_TABLES]
    blocks = public.BlockMask(*parts, BLOCK_SIZE=(_BLOCK, _BLOCK), mask_mod=shows)  # type: ignore[misc]
    options: Any = {"BACKEND": "TRITON", "IS_DIVISIBLE": True, **_tiles(query)}
    result = flex_attention(
        query,
        key,
        value,
        lambda score, *_: score,
        blocks.as_tuple(),
        query.shape[-1] ** -0.5 if scale is None else scale,
        public._apply_kernel_options(query, key, value, True, options),
        (),
        tuple(leaves),
    )[0]
    return _Resize.apply(result, length) if is_padded else result


class _Resize(torch.autograd.Function):
    """Cuts a sequence or pads it with zeros. ``pad`` and slices would guard on which it is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, length: int) -> Tensor:
        ctx.length = x.shape[-2]
        rows = torch.arange(length, device=x.device)
        taken = x[:, :, rows.clamp(max=ctx.length - 1)]
        return taken.masked_fill((rows >= ctx.length)[:, None], 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _Resize.apply(gradient, ctx.length), None


def _tiles(query: Tensor) -> dict[str, int]:
    """Replace Inductor's tiles where they would spill registers, or not fit in shared memory."""
    size = query.shape[-1]
    kib = 0 if size <= 64 else 160 if size <= 128 else 200 if size == 256 else math.inf
    if _shared_memory(query.device) < kib * 1024:
        wide = 64 if size <= 128 else 32
        forward, backward = (64, wide, 2, 4), (32, wide, 2, 4)
    elif torch.cuda.get_device_capability(query.device) == (9, 0):
        forward, backward = next(x for most, *x in _HOPPER_TILES if size <= most)
    else:
        return {}
    names = [f"fwd_{x}" for x in ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps")]
    names += [f"bwd_{x}" for x in ("BLOCK_M1", "BLOCK_N1", "num_stages", "num_warps")]
    # The queries' gradient goes the other way.
    names += ["bwd_BLOCK_N2", "bwd_BLOCK_M2"]
    return dict(zip(names, (*forward, *backward, *backward[:2]), strict=True))


def _shared_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


# These are ops so that AOTAutograd can cache a graph that calls them.
_library = torch.library.Library("inductor", "FRAGMENT")
_library.define("mask_blocks(Tensor[] leaves, str formula, SymInt[] size) -> Tensor[]")
_library.define(
    "attention_in_blocks(Tensor query, Tensor key, Tensor value, Tensor[] mask, "
    "str formula, float? scale, ScalarType dtype) -> Tensor"
)
_library.define("empty_rows(Tensor[] leaves, str formula, SymInt[] size) -> Tensor")
_library.impl("empty_rows", _empty_rows, "CompositeImplicitAutograd")
_library.impl("mask_blocks", _mask_blocks, "CompositeImplicitAutograd")
_library.impl("attention_in_blocks", _attention_in_blocks, "CompositeImplicitAutograd")

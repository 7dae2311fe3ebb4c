"""Defines, in the caller, the sizes that a region computes from data.

The body and its caller have different symbols for such a size. The caller reads its own off the
results, as it does after ``nonzero`` itself.
"""

from __future__ import annotations

from typing import Any, cast, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch.fx._analysis.values import index_of, unbacked_symbols, value_of
from torch.fx.experimental.symbolic_shapes import CallMethodKey

from .. import ir
from ..utils import sympy_subs


if TYPE_CHECKING:
    from collections.abc import Sequence

    import sympy

    from torch.fx import Node
    from torch.utils._pytree import KeyPath


def bind_sizes_from_data(
    call: ir.InvokeSubgraph, node: Node, results: Sequence[Any]
) -> list[Any]:
    """Have the call define the new sizes, and return its results in terms of those."""
    known = unbacked_symbols([*map(value_of, node.all_input_nodes)])
    # with_effects returns a token first.
    shift = int(node.target is torch.ops.higher_order.with_effects)
    # Partitioning leaves the call's values with other symbols than those that its users read.
    values = [*enumerate(value_of(node) or (), -shift)]
    values += [(index_of(user) - shift, value_of(user)) for user in node.users]
    bindings: dict[sympy.Symbol, KeyPath] = {}
    in_caller: dict[sympy.Expr, sympy.Expr] = {}
    for index, value in values:
        if index >= 0 and (new := unbacked_symbols(value) - known):
            for path, symbol, own in _sizes(value, results[index]):
                if symbol in new:
                    bindings.setdefault(symbol, (pytree.SequenceKey(index), *path))
                    in_caller[own] = symbol
    if not bindings:
        return list(results)
    call.unbacked_bindings = bindings
    return [_substituted(result, in_caller) for result in results]


def _sizes(
    value: Any, result: Any
) -> list[tuple[tuple[Any, ...], sympy.Expr, sympy.Expr]]:
    """Return each size's path from the result, with the caller's and the body's expression."""
    if isinstance(value, torch.SymInt):
        return [((), value.node.expr, result.expr)]
    if not isinstance(value, torch.Tensor):
        return []
    return [
        (
            (CallMethodKey("size"), pytree.SequenceKey(dim)),
            size.node.expr,
            result.get_size()[dim],
        )
        for dim, size in enumerate(cast("Sequence[int | torch.SymInt]", value.shape))
        if isinstance(size, torch.SymInt)
    ]


def _substituted(result: Any, in_caller: dict[sympy.Expr, sympy.Expr]) -> Any:
    if isinstance(result, ir.ShapeAsConstantBuffer):
        return ir.ShapeAsConstantBuffer(expr=sympy_subs(result.expr, in_caller))
    if isinstance(result, ir.MultiOutput):
        old = result.get_layout()
        size, stride = (
            [sympy_subs(x, in_caller) for x in part] for part in (old.size, old.stride)
        )
        result.layout = ir.FixedLayout(old.device, old.dtype, size, stride, old.offset)
    return result

"""The uses of a counter under which a symbol acts as the int does, and saves compiles.

Under CUDA graphs they are only those that ``_inductor/regions/host_counters.py`` can feed from a
tensor. Any other would have the graph recorded again for each value.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch.fx import GraphModule, Node
from torch.fx._analysis.values import inputs_of, source_line, unbacked_symbols, value_of
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..regions.backend_settings import backend_setting


if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..output_graph import OutputGraph

_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool
_ARITHMETIC = {"add", "sub", "mul", "truediv", "iadd", "isub", "imul", "itruediv"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_DIVISIONS = {"truediv", "itruediv", "floordiv", "ifloordiv", "mod", "imod"}
_ON_FLOATS = {*_ARITHMETIC, "neg", "sym_min", "sym_max", "sym_float"}
_ON_INTS = {*_ON_FLOATS, *_COMPARISONS, *_DIVISIONS, "sym_not", "and", "or", "check"}
_FILLS = {"arange", "full", "full_like", "new_full", "scalar_tensor", "tensor", "fill"}
_INDEXING = {"getitem", "setitem", "narrow", "select", "view", "reshape", "expand"}
_CALLS = {"invoke_subgraph", "tag_activation_checkpoint", "output"}
# A narrower type would wrap or overflow. Kernels compute a fraction in float32.
_BESIDE_FLOATS = torch.float32, torch.bfloat16
_BESIDE_INTS = (*_BESIDE_FLOATS, torch.float64, torch.int64)
_LARGEST = 2**31  # kernels may compute it as they do an index


def refused_use(output: OutputGraph, counters: Sequence[torch.SymInt]) -> str | None:
    """Return why the counters must not be symbols, if so. This adds guards on their ranges."""
    if not all(map(free_symbols, counters)):
        return "the code needs its value"
    symbols = set(free_symbols(counters))
    is_captured = backend_setting(output, "triton.cudagraphs")

    def counts(x: object) -> bool:
        return isinstance(x, _NUMBERS) and not symbols.isdisjoint(free_symbols(x))

    # Bodies are registered after the bodies that they call.
    bodies = {k: x for k, x in output.nn_modules.items() if isinstance(x, GraphModule)}
    for graph in output.graph, *(body.graph for body in reversed(bodies.values())):
        for node in graph.nodes:
            if not (used := [*filter(counts, map(value_of, node.all_input_nodes))]):
                continue
            if (name := _name(node)) == "invoke_subgraph":
                # A body that is shared has the symbols of its first call.
                inputs = inputs_of(bodies[node.all_input_nodes[0].target])  # type: ignore[index]
                for own, operand in zip(inputs, node.args[2:], strict=True):
                    if counts(value_of(operand)):
                        symbols.update(free_symbols(value_of(own)))
            where = f"{getattr(node.target, '__name__', node.target)} at {source_line(node)}"
            if name not in _CALLS and not _is_safe(node, used):
                return f"{where} is not known to take a symbol as it takes the number"
            result = value_of(node)
            sizes = result.shape if isinstance(result, torch.Tensor) else ()
            if is_captured and (name in _INDEXING or any(map(counts, sizes))):
                return f"{where} would record a CUDA graph for each value"
    return None


def _name(node: Node) -> str:
    """Return one name for the forms of an op of Python's or torch's, and none for any other."""
    if isinstance(node.target, str):
        return node.target.strip("_")
    is_known = isinstance(node.target, torch._ops.HigherOrderOperator) or (
        getattr(node.target, "__module__", "") in ("_operator", "torch", "torch._refs")
    )
    return node.target.__name__.strip("_") if is_known else ""


def _is_safe(node: Node, used: Sequence[Any]) -> bool:
    name, result = _name(node), value_of(node)
    args: Any = [*map(value_of, node.args)]
    if unbacked_symbols([args, result]):
        return False
    if not any(map(torch.is_tensor, (*args, result))):
        has_float = any(isinstance(x, (float, torch.SymFloat)) for x in args)
        if name not in (_ON_FLOATS if has_float else _ON_INTS):
            return False
        if name in _DIVISIONS:
            # Python, C++ and Triton round a negative quotient differently.
            return bool(args[1] > 0 and ("true" in name or args[0] >= 0))
        return "mul" not in name or has_float or bool(-_LARGEST < result < _LARGEST)
    if not all(
        isinstance(x, torch.SymFloat)
        or (isinstance(x, torch.SymInt) and -_LARGEST < x < _LARGEST)
        for x in used
    ):
        return False
    has_float = any(isinstance(x, torch.SymFloat) for x in used)
    if name in (*_ARITHMETIC, "div", *_COMPARISONS) and not node.kwargs:
        if has_float and name in _COMPARISONS:
            return False
        dtype = next(filter(torch.is_tensor, args)).dtype
        return dtype in (_BESIDE_FLOATS if has_float else _BESIDE_INTS)
    if has_float:
        return False
    return name in _INDEXING or (name in _FILLS and result.dtype in _BESIDE_INTS)

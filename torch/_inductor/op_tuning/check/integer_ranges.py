"""Which values to make up for an integer input: valid as an index, and varied enough to check.

An index out of range is fatal on a GPU, so this is read from traces and never found by trying.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any, TYPE_CHECKING

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx._analysis.arguments import bind
from torch.fx._analysis.values import tensors_in
from torch.utils._ordered_set import OrderedSet


if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..call import Call
    from .inputs import Resolve


aten, prims = torch.ops.aten, torch.ops.prims
_COPIES = frozenset(
    [aten.clone, aten._to_copy, aten._unsafe_view, prims.convert_element_type]
)
_BITWISE = frozenset(
    [
        *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.__and__),
        *(aten.bitwise_right_shift, aten.__rshift__),
    ]
)
_ARITHMETIC = frozenset(
    [
        aten.cat,
        aten.sum,
        aten.amax,
        aten.amin,
        aten.mm,
        aten.bmm,
        aten._int_mm,
        prims.rev,
    ]
)


def is_integer(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not (value.is_floating_point() or value.is_complex())
        and value.dtype != torch.bool
    )


@dataclass
class _IntegerUse:
    """What one graph does with one input."""

    # The sizes of the dimensions that it indexes.
    indexed: list[Any] = field(default_factory=list)
    is_unpacked: bool = False
    is_opaque: bool = False  # it reaches a kernel that the trace does not show
    is_unclear: bool = False  # an index may be computed from it


def integer_ranges(
    call: Call,
    body: GraphModule | None,
    candidates: Sequence[GraphModule],
    resolve: Resolve,
) -> tuple[dict[int, range], list[str]]:
    """Return the range of each integer input, by position.

    The second result names the inputs that stay all zero, because their use is not
    understood.
    """
    ranges, blind = {}, []
    for position, fake in enumerate(call.inputs):
        if not is_integer(fake):
            continue
        others = [x for x in tensors_in(call.inputs) if x is not fake] or [fake]
        sizes = [max(resolve(n), 1) for x in others for n in x.shape] or [1]
        limits = torch.iinfo(fake.dtype)
        own, theirs = (
            _uses([body] if body else [], position),
            _uses(candidates, position),
        )
        # A candidate may be wrong, so the body comes first.
        uses = _clear(own) or _clear(theirs)
        if not uses:
            values = range(min(sizes))  # indexes any dimension of any other tensor
            if len(values) == 1 and max(sizes) > 1:
                blind.append(call.input_names[position])
        elif indexed := [resolve(size) for use in own + theirs for size in use.indexed]:
            values = range(max(min(indexed), 1))
        elif limits.bits == 8 or any(use.is_unpacked for use in uses):
            values = range(limits.min, limits.max)  # quantized or packed
        else:
            values = range(max(sizes))  # positions or lengths
        ranges[position] = range(values.start, min(values.stop, limits.max))
    return ranges, blind


def _uses(graphs: Sequence[GraphModule], position: int) -> list[_IntegerUse]:
    inputs = [gm.graph.find_nodes(op="placeholder")[position] for gm in graphs]
    return [_follow(node) for node in inputs if node.users]


def _clear(uses: Sequence[_IntegerUse]) -> list[_IntegerUse]:
    """Return the uses that can be trusted.

    An input counts as mere data only if no graph casts doubt on that.
    """
    clear = [use for use in uses if not (use.is_opaque or use.is_unclear)]
    return [
        use
        for use in clear
        if use.indexed or not any(other.is_unclear for other in uses)
    ]


def _follow(placeholder: Node) -> _IntegerUse:
    use = _IntegerUse()
    reached = {placeholder: True}  # with whether it holds the input's own values
    for node in placeholder.graph.nodes:
        op, sources = (
            node.target,
            [source for source in node.all_input_nodes if source in reached],
        )
        if not sources or node.op == "output" or op is aten.sym_size.int:
            continue
        integers = [source for source in sources if is_integer(source.meta.get("val"))]
        if op is operator.getitem:
            reached[node] = reached[sources[0]]
        elif not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims"):
            use.is_opaque |= bool(integers)
        elif op.overloadpacket in _COPIES or op.is_view:
            reached[node] = reached[sources[0]] and op is not aten.view.dtype
        elif indices := _indices(node):
            for source in filter(indices.__contains__, sources):
                use.indexed.append(indices[source])
                use.is_unclear |= not reached[source]
            if not indices.keys() >= OrderedSet(sources):
                reached[node] = False
        elif torch.Tag.pointwise in op.tags or op.overloadpacket in _ARITHMETIC:
            reached[node] = False
            use.is_unpacked |= bool(integers) and op.overloadpacket in _BITWISE
            # one_hot comes down to such a comparison.
            use.is_unclear |= bool(integers) and op.overloadpacket is aten.eq
        else:
            use.is_unclear |= bool(integers)
    return use


def _indices(node: Node) -> dict[Node, Any]:
    """Return an indexing op's indices, each with the size of its dimension."""
    op: Any = node.target
    arguments = bind(op, node.args, node.kwargs)
    if op.overloadpacket is aten.embedding:
        return {arguments["indices"]: arguments["weight"].meta["val"].shape[0]}
    source = arguments.get("self")
    if not isinstance(source, Node) or not (shape := source.meta["val"].shape):
        return {}
    if isinstance(arguments.get("index"), Node) and "dim" in arguments:
        return {arguments["index"]: shape[arguments["dim"]]}
    if not isinstance(indices := arguments.get("indices"), list):
        return {}
    used = [index for index in indices if index is not None]
    has_mask = any(index.meta["val"].dtype.itemsize == 1 for index in used)
    if has_mask or len(OrderedSet(used)) < len(used):
        return {}
    return {
        index: size
        for index, size in zip(indices, shape, strict=False)
        if index is not None
    }

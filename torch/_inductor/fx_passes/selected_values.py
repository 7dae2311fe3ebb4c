"""Makes a maximum equal the element that it was taken from.

The backward of ``amax`` and its relatives finds that element with ``x == result``. Inductor may
compute ``x`` once for each reader, and round it for only one of them. No element is then equal, and
the gradient is divided by a count of zero. So both read one copy of ``x``, from memory.
"""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch
from torch.utils.checkpoint import CheckpointPolicy

from .. import lowering
from ..virtualized import V


if TYPE_CHECKING:
    from torch.fx import Graph, Node

aten = torch.ops.aten

_SELECTIONS = (
    *(aten.amax, aten.amin, aten.aminmax, aten.max, aten.min, aten.median),
    *(aten.nanmedian, aten.scatter_reduce, aten.index_reduce),
)
_EXACT = (aten.abs, torch.ops.prims.convert_element_type)
_REARRANGING = (operator.getitem, aten.gather, aten.index, aten.index_select)

_library = torch.library.Library("inductor", "FRAGMENT")
_library.define("stored_copy(Tensor x) -> Tensor")
_library.impl("stored_copy", torch.clone, "CompositeExplicitAutograd")
STORED_COPY = torch.ops.inductor.stored_copy.default


@lowering.register_lowering(STORED_COPY, type_promotion_kind=None)
def _lower_stored_copy(x: Any) -> Any:
    # A reader in the same kernel would get the value from before it is rounded.
    if name := (copy := lowering.clone(x)).realize():
        V.graph.no_fuse_buffer_names.add(name)
    return copy


def store_selected_values(graph: Graph) -> int:
    """Rewrite each comparison of a tensor with what was selected from it, and count them."""
    found = [
        (x, selection, (reader, other))
        for equal in graph.find_nodes(op="call_function", target=aten.eq.Tensor)
        if len(equal.all_input_nodes) == 2
        for result, compared in (equal.all_input_nodes, equal.all_input_nodes[::-1])
        if _op(selection := _selection(result)) in _SELECTIONS
        for argument in selection.all_input_nodes
        for x, reader in [_origin(argument, selection)]
        for y, other in [_origin(compared, equal)]
        if x is y and x.meta["val"].is_floating_point()
    ]
    copies: dict[Node, Node] = {}
    for x, selection, readers in sorted(found, key=lambda entry: min(entry[2])):
        if x not in copies:
            with graph.inserting_before(min(readers)):
                copies[x] = copy = graph.call_function(STORED_COPY, (x,))
            # Under a checkpoint both are recomputed. Otherwise the copy must not be.
            copy.meta = {"recompute": CheckpointPolicy.MUST_SAVE, **selection.meta}
            copy.meta.pop("tensor_meta", None)
            with x.meta["val"].fake_mode:
                copy.meta["val"] = x.meta["val"].clone()
        for reader in readers:
            reader.replace_input_with(x, copies[x])
    return len(found)


def _op(node: Node) -> object:
    return getattr(node.target, "overloadpacket", node.target)


def _selection(node: Node) -> Node:
    while _op(node) in (*_EXACT, *_REARRANGING) or getattr(
        node.target, "is_view", False
    ):
        node = node.all_input_nodes[0]
    return node


def _origin(node: Node, reader: Node) -> tuple[Node, Node]:
    """Look through ops that all kernels compute alike, and return the source and its reader."""
    while _op(node) in _EXACT and (
        node.meta["val"].itemsize
        >= (source := node.all_input_nodes[0]).meta["val"].itemsize
    ):
        node, reader = source, node
    return node, reader

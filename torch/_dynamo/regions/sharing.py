"""Decides when two of Dynamo's bodies are the same, and merges those that are."""

from __future__ import annotations

import contextlib
import hashlib
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.regions.graphs import identifier_of
from torch._higher_order_ops.regions.info import region_info
from torch._higher_order_ops.regions.surgery import retarget
from torch._higher_order_ops.regions.tensor_metadata import subclass_metadata
from torch.fx._analysis.values import graphs_in, inputs_of, unbacked_symbols, value_of
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    is_concrete_int,
    statically_known_true,
)
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .traced_values import traced_input_metadata


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx import GraphModule, Node


def same_details(a: GraphModule, b: GraphModule) -> bool:
    """Compare what Dynamo's own comparison, which pairs the nodes' arguments, does not see."""
    return (
        _context(a) == _context(b)
        and not exposes_size_from_data(a)
        and len(a.graph.nodes) == len(b.graph.nodes)
        and all(
            _details(x) == _details(y)
            for x, y in zip(a.graph.nodes, b.graph.nodes, strict=True)
        )
    )


def exposes_size_from_data(body: GraphModule) -> bool:
    """Return whether such a size reaches the caller, where each call needs a symbol of its own."""
    if (state := region_info(body).state) is None:
        return False
    inputs = [*map(value_of, inputs_of(body))]
    # Under autograd, intermediates leave the region too, to be saved.
    trains = state.grad_enabled and any(
        getattr(x, "requires_grad", False) for x in inputs
    )
    leaving = body.graph.nodes if trains else body.graph.output_node().all_input_nodes
    return bool(unbacked_symbols([*map(value_of, leaving)]) - unbacked_symbols(inputs))


def _context(body: GraphModule) -> object:
    info = region_info(body)
    return info.state, info.options, info.enclosing_options, traced_input_metadata(body)


def _details(node: Node) -> object:
    if node.op == "placeholder":
        return subclass_metadata(value_of(node))
    leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    numbers = [repr(leaf) for leaf in leaves if isinstance(leaf, (int, float, complex))]
    return structure, numbers, node.meta.get("custom")


class SharedBodies:
    """The distinct bodies of one graph. Normalizing can make equal what was traced otherwise."""

    def __init__(
        self, fake_mode: FakeTensorMode, exporting: bool, strict_export: bool
    ) -> None:
        self._fake_mode, self._exporting = fake_mode, exporting
        # Non-strict export has each call compiled on its own, and all would be "subgraph_0".
        self._names_by_content = exporting and not strict_export
        self._identifiers: dict[GraphModule, str] = {}

    def add(self, body: GraphModule, calls: Sequence[Node]) -> None:
        """Keep the body, or have its calls run an equivalent one that was added before."""
        equivalent = next(
            (known for known in self._identifiers if self._same(known, body)), body
        )
        identifier = self._identifiers.setdefault(equivalent, identifier_of(calls[0]))
        if self._names_by_content and len(calls) == 1:
            identifier = f"subgraph_{_digest(equivalent)}"
        if identifier != identifier_of(calls[0]):
            for call in calls:
                retarget(call, equivalent, identifier)

    def _same(self, a: GraphModule, b: GraphModule) -> bool:
        from ..variables.higher_order_ops import are_same_graph_modules

        # Any equal graph would do. Other names are kept apart only so that reports are true.
        if (name := region_info(a).name) != region_info(b).name:
            return False
        equations = []
        sizes = free_symbols(
            [x for x in map(value_of, inputs_of(a)) if torch.is_tensor(x)]
        )
        with contextlib.ExitStack() as stack:
            for x, y in zip(inputs_of(a), inputs_of(b), strict=False):
                (x_metadata, x_sizes), (y_metadata, y_sizes) = map(
                    self._split_sizes, (x, y)
                )
                pairs = list(zip(x_sizes, y_sizes, strict=False))
                if x_metadata == y_metadata and all(
                    self._may_equate(*pair, sizes) for pair in pairs
                ):
                    equations += pairs
                    stack.callback(y.meta.update, example_value=value_of(y))
                    y.meta["example_value"] = value_of(x)
            same = are_same_graph_modules(name, a, b, self._fake_mode)
        # Guards, so that caches that grow in step, each with a symbol of its own, share a body.
        return same and all(bool(left == right) for left, right in equations)

    def _split_sizes(self, placeholder: Node) -> tuple[object, list[Any]]:
        """Return what must be equal for two inputs to be interchangeable: the rest, and sizes."""
        value = value_of(placeholder)
        if isinstance(value, torch.SymInt):
            return torch.SymInt, [value]
        is_plain = isinstance(
            value, torch.Tensor
        ) and not is_traceable_wrapper_subclass(value)
        if not is_plain or value.layout != torch.strided:
            return id(value), []
        # An exported program does not say which gradients are wanted.
        flags = (
            value.requires_grad and not self._exporting,
            value.is_conj(),
            value.is_neg(),
        )
        sizes = [*value.shape, *value.stride(), value.storage_offset()]
        return (
            value.dtype,
            value.device,
            value.ndim,
            value.is_inference(),
            flags,
        ), sizes

    def _may_equate(self, a: Any, b: Any, sizes: Any) -> bool:
        if statically_known_true(a == b):
            return True
        # Two numbers that are no sizes may only happen to be equal.
        if free_symbols(a) - sizes:
            return False
        if self._exporting or is_concrete_int(a) or is_concrete_int(b):
            return False
        return a.node.hint is not None and a.node.hint == b.node.hint


def _digest(body: GraphModule) -> str:
    inputs = [x for x in map(value_of, inputs_of(body)) if torch.is_tensor(x)]
    layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in inputs]
    code = [graph.code for graph in graphs_in(body)]
    return hashlib.sha256(repr((code, layouts, body.meta)).encode()).hexdigest()[:8]

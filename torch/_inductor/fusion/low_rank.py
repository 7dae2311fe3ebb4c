"""Spares the passes over memory that a low-rank update, ``x @ w + s * (x @ a) @ b``, adds to training.

Inductor would write out both products for a later kernel to add, and in backward a scaled copy of each
gradient. Here a scale moves to the small results, and a matmul adds to the thin product in place, which
costs it next to nothing. This runs on the post-grad graph, since its result is not functional.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._dynamo.utils import counters
from torch._higher_order_ops.regions.graphs import calls_in
from torch._higher_order_ops.regions.info import settings_in_force
from torch.fx import Node
from torch.fx._analysis.effects import graph_writes, reads
from torch.fx._analysis.layouts import same_shape, shape_of
from torch.fx._analysis.values import nodes_in, value_of

from .. import config, ir
from ..lowering import register_lowering
from ..select_algorithm import realize_inputs
from ..virtualized import V


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch.fx import GraphModule
    from torch.fx._analysis.effects import Memory

aten = torch.ops.aten
_RESHAPE = aten.reshape.default
_MATMUL, _ADD_MATMUL = aten.mm.default, aten.addmm_.default
# In float16, a scale may be what keeps a product in range.
_DTYPES = torch.bfloat16, torch.float32
# A matmul's other sizes are dynamic, or at least this many times a rank.
_THIN = 8


class _AddMatmul(ir.ExternKernel):
    """A fallback would return an alias, and Inductor then reuses the memory under both names."""

    def __init__(self, operands: list[Any], beta: float, alpha: float) -> None:
        nothing = ir.NoneLayout(device=operands[0].get_device())
        super().__init__(
            None,
            nothing,
            self.unwrap_storage(operands),
            (beta, alpha),
            op_overload=_ADD_MATMUL,
        )
        V.graph.mark_buffer_mutated(self.input_name(0))
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def get_mutation_names(self) -> list[str]:
        return [self.input_name(0)]

    def codegen(self, wrapper: Any) -> None:
        operands: Any = self.inputs
        texts = *(x.codegen_reference() for x in operands), *self.constant_args
        wrapper.writeline("{}.addmm_({}, {}, beta={}, alpha={})".format(*texts))


@register_lowering(_ADD_MATMUL, type_promotion_kind=None)
def _lower(total: Any, left: Any, right: Any, *, beta: float, alpha: float) -> Any:
    _AddMatmul(realize_inputs(total, left, right), beta, alpha)
    return total


def fuse_low_rank_updates(gm: GraphModule) -> None:
    """Rewrite the graph and its regions."""
    for body in dict.fromkeys(body for _, body in calls_in(gm)):
        with settings_in_force(body):
            fuse_low_rank_updates(body)
    if not _applies_to(gm):
        return
    written = graph_writes(gm)
    for node in gm.graph.nodes:  # which reaches the scales that this moves
        if _factor(node) is not None:
            _move_scale(node, written)
    for node in gm.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        _accumulate(node, written)
    gm.recompile()


def _applies_to(gm: GraphModule) -> bool:
    has_epilogues = config.max_autotune or config.max_autotune_gemm
    return (
        config.builtin_candidates
        and not (has_epilogues or config.emulate_precision_casts or config.fx_wrapper)
        and any(map(_rank_in, gm.graph.nodes))
        and not any("stream" in x.meta.get("custom", ()) for x in gm.graph.nodes)
    )


def _rank_in(node: Any) -> str | None:
    """Return which size of a matmul is a rank."""
    if node.target is not _MATMUL or value_of(node).dtype not in _DTYPES:
        return None
    sizes = [*shape_of(node), shape_of(node.args[0])[1]]
    for name, size in zip(("rows", "columns", "inner"), sizes, strict=True):
        if (
            type(size) is int
            and sum(type(x) is not int or x >= _THIN * size for x in sizes) == 2
        ):
            return name
    return None


def _factor(node: Node) -> float | None:
    """Return the constant that a node multiplies by. With 0, ``addmm`` would drop a NaN."""
    factor: Any = node.args[1] if node.target is aten.mul.Tensor else None
    return (
        factor
        if type(factor) in (int, float) and 2**-10 <= abs(factor) <= 2**10
        else None
    )


def _uses(node: Node) -> Iterator[Node]:
    """Yield each user as often as it takes the node."""
    for user in node.users:
        yield from (user for x in nodes_in((user.args, user.kwargs)) if x is node)


def _readers(node: Node) -> Iterator[Node]:
    for user in _uses(node):
        is_view = user.target in (_RESHAPE, aten.permute.default)
        yield from _readers(user) if is_view else [user]


def _move_scale(scaled: Node, written: Memory) -> None:
    source: Any = scaled.args[0]
    matmuls, before, after = [*_readers(scaled)], value_of(source), value_of(scaled)

    def scales_cheaply(matmul: Node) -> bool:
        if (thin := _rank_in(matmul)) != "inner":
            return thin is not None
        return all(
            torch.Tag.pointwise in getattr(x.target, "tags", ())
            for x in _readers(matmul)
        )

    if (
        matmuls
        and all(map(scales_cheaply, matmuls))
        and before.dtype == after.dtype
        and same_shape(before.stride(), after.stride())
        and not reads(scaled) & written
    ):
        for matmul in matmuls:
            with matmul.graph.inserting_after(matmul):
                moved = _call(matmul, aten.mul.Tensor)
            matmul.replace_all_uses_with(moved)
            moved.args = matmul, scaled.args[1]
        scaled.replace_all_uses_with(source)
        scaled.graph.erase_node(scaled)
        counters["inductor"]["low_rank_scales_moved"] += 1


def _term(node: Any, total: Node) -> tuple[list[Node], float] | None:
    """Return a summand's nodes, from its product on, and its factor, if nothing else uses them."""
    nodes: list[Node] = []
    factor = 1.0
    while isinstance(node, Node) and [*_uses(node)] == (nodes[:1] or [total]):
        nodes.insert(0, node)
        if node.target in (_MATMUL, _ADD_MATMUL):
            own, whole = value_of(nodes[-1]), value_of(total)
            fits = own.dtype == whole.dtype and same_shape(own.shape, whole.shape)
            return (nodes, factor) if fits else None
        if node.target is not _RESHAPE and _factor(node) is None:
            break
        node, factor = node.args[0], factor * (_factor(node) or 1)
    return None


def _accumulate(total: Node, written: Memory) -> None:
    first, second = (_term(x, total) for x in total.args[:2])
    if total.kwargs or not (first and second):
        return
    for (old, beta), (new, alpha) in ((first, second), (second, first)):
        if (
            (old[0].target is _ADD_MATMUL or _rank_in(old[0]) == "inner")
            and new[0].target is _MATMUL
            and same_shape(shape_of(old[0]), shape_of(new[0]))
            and not reads(new[0]) & written
        ):
            with total.graph.inserting_before(total):
                result = _call(
                    old[0], _ADD_MATMUL, old[0], *new[0].args, beta=beta, alpha=alpha
                )
                if views := [x for x in old if x.target is _RESHAPE]:
                    result = _call(views[-1], _RESHAPE, result, views[-1].args[1])
            total.replace_all_uses_with(result)
            for node in reversed([*old[1:], *new, total]):
                total.graph.erase_node(node)
            return


def _call(like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    node = like.graph.call_function(op, args, kwargs)
    node.meta = like.meta.copy()
    return node

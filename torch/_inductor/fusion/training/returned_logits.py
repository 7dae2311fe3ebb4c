"""Lets a graph that returns its logits beside their loss have the loss in chunks.

Note [Returned logits]
~~~~~~~~~~~~~~~~~~~~~~
A compiled backward takes a gradient for each result, and gets zeros where there is none. For logits
that is a second copy of them and two more matmuls, though few callers differentiate them. So the graph
returns them detached, along with the matmul's operands:

    loss, logits = graph(...)    becomes    loss, detached, x, weight = graph(...)
                                            logits = attach(detached, x, weight)

``attach`` runs in eager and does no work in forward. Only if the logits do get a gradient does its
backward run the matmul again, and hand gradients to the operands.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._analysis import effects
from torch.fx._analysis.values import storages, value_of
from torch.fx.node import map_arg

from ...pattern_matcher import Match
from ..idioms.losses import loss_of_logits, STEPS
from ..site import Site
from ..skeleton import keeps_order, original, Skeleton
from ..spelling import spelling_of
from .running import as_function, States


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch.fx import Graph, Node

    Finish = Callable[[Sequence[Any]], Sequence[Any]]

_DETACH = torch.ops.aten.detach.default
_LOSS = loss_of_logits()


def detach_returned_logits(
    graph: Graph, states: States, may_attach: bool
) -> list[Finish]:
    """Change the graph. Return the functions that its results must then go through, the last first."""
    finishes = []
    skeleton = Skeleton(graph)
    for root in skeleton.graph.nodes:
        if not isinstance(match := _LOSS.match(root), Match) or "total" in match.kwargs:
            continue
        matmul, loss, result = (
            match.kwargs["matmul"],
            original(root),
            graph.output_node(),
        )
        ways = [way for x in result.all_input_nodes if (way := _way_from(matmul, x))]
        if len(ways) != 1 or not _is_private(
            matmul, ways[0], loss, match.kwargs["targets"]
        ):
            continue
        way, operands = ways[0], matmul.all_input_nodes
        attaches = value_of(way[-1]).requires_grad
        if attaches and not may_attach:
            continue
        if attaches:
            places = [i for i, x in enumerate(result.args[0]) if x is way[-1]]  # type: ignore[arg-type]
            recompute = as_function(way, operands, way[-1:], states)
            finishes.append(_attaching(recompute, places, len(operands)))
        result.replace_input_with(way[-1], _detached(way, loss, states))
        result.args = ((*result.args[0], *operands * attaches),)  # type: ignore[misc]
        for node in reversed(way):
            if not node.users:
                graph.erase_node(node)
    return finishes


def _way_from(matmul: Node, node: Node) -> list[Node]:
    """Return the nodes from the matmul to this one, if each is a simple step on the last alone."""
    way = [node]
    while (node := way[0]) is not matmul:
        is_step = spelling_of(node).target in (*STEPS, _DETACH) or keeps_order(node)
        if not is_step or len(node.all_input_nodes) != 1:
            return []
        way.insert(0, node.all_input_nodes[0])
    return way


def _is_private(matmul: Node, way: list[Node], loss: Node, targets: Node) -> bool:
    """Return whether the logits go nowhere else, and their operands stay as they are."""
    operands = matmul.all_input_nodes
    inside = {*way, *Site({"given": [*operands, targets]}, [loss]).nodes}  # noqa: set_linter
    for node in inside - {loss}:  # noqa: set_linter
        if any(
            x not in inside and (x.op, node) != ("output", way[-1]) for x in node.users
        ):
            return False
    values = [*map(value_of, operands)]
    later = (node for node in matmul.graph.nodes if node > matmul)
    return all(type(x) is FakeTensor for x in values) and not any(
        effects.reads(node) & storages(values)
        and effects.writes(node) & storages(values)
        for node in later
    )


def _detached(way: list[Node], loss: Node, states: Any) -> Node:
    """Repeat the way on a detached result, just before the loss or, if it computes, just after."""
    matmul, *steps = way
    graph = matmul.graph
    with graph.inserting_before(loss):
        last = graph.call_method("detach", (matmul,))
    last.meta["example_value"], states[last] = value_of(matmul).detach(), states[loss]
    for step in steps:
        with graph.inserting_after(last if last > loss or keeps_order(step) else loss):
            last = graph.node_copy(step, lambda _: last)
        args, kwargs = map_arg((last.args, last.kwargs), value_of)
        run = (
            last.target if callable(last.target) else getattr(torch.Tensor, last.target)
        )
        last.meta["example_value"], states[last] = run(*args, **kwargs), states[loss]
    return last


def _attaching(recompute: Any, places: list[int], count: int) -> Finish:
    def finish(results: Sequence[Any]) -> Sequence[Any]:
        logits = _Attach.apply(recompute, [results[places[0]]], *results[-count:])
        return tuple(
            logits if i in places else x for i, x in enumerate(results[:-count])
        )

    return finish


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recompute: Any, logits: list[Any], *operands: Any) -> Any:
        ctx.recompute = recompute
        ctx.save_for_backward(*operands)
        return logits[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        has_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views end the walk here, also where one operand was computed from another.
            operands = [x.view_as(x) for x in ctx.saved_tensors]
            wanted = [x for x in operands if x.requires_grad]
            logits = ctx.recompute(operands)
        found = iter(
            torch.autograd.grad(logits, wanted, gradient, create_graph=has_graph)
        )
        return None, None, *(next(found) if x.requires_grad else None for x in operands)

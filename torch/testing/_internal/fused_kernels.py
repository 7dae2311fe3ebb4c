"""Matches and runs the built-in kernels on a traced function, which takes no compile."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fusion import registry
from torch._inductor.fusion.site import largest, Site
from torch._inductor.fusion.skeleton import merge_equal_slices, rearranges, Skeleton
from torch._inductor.kernel import fused
from torch.fx import GraphModule, Interpreter, Node
from torch.fx._analysis.values import value_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg


if TYPE_CHECKING:
    from collections.abc import Callable


def _traced(fn: Callable[..., Any], *args: Any) -> tuple[Interpreter, Skeleton]:
    """Return the graph's skeleton, and an interpreter that holds the value of each of its nodes."""
    fused.declare_all()

    def trace(function: Callable[..., Any]) -> GraphModule:
        table = select_decomp_table()
        return make_fx(function, table, "fake", _allow_non_fake_inputs=True)(*args)

    plain = trace(lambda *own: fn(*own))
    gm = trace(torch.func.functionalize(lambda *own: plain(*own)))
    merge_equal_slices(gm.graph)
    gm.graph.eliminate_dead_code()
    interpreter = Interpreter(gm, garbage_collect_values=False)
    interpreter.run(*(x.clone() for x in args))
    # The graph may have written to those copies.
    interpreter.env |= zip(gm.graph.find_nodes(op="placeholder"), args, strict=True)
    return interpreter, Skeleton(gm.graph)


def find_sites(
    name: str, fn: Callable[..., Any], *args: Any, reasons: list[str] | None = None
) -> list[dict[str, Any]]:
    """Return the operands of each match of a kernel, and add the near misses to ``reasons``."""
    interpreter, skeleton = _traced(fn, *args)
    sites, misses = registry.builtins[name].find(skeleton)
    if reasons is not None:
        reasons += [reason for _, reason in misses]
    return [
        dict(map_arg(site.arguments, interpreter.env.__getitem__)) for site in sites
    ]


def run_with_kernels(
    fn: Callable[..., Any], *args: Any, **configs: dict[str, Any]
) -> tuple[Any, list[dict[str, Any]], set[str]]:
    """Run the function with a kernel for each match, in the configuration under the kernel's name.

    Returns the result, the operands of each launch, and the ops that are left to compute anything.
    """
    interpreter, skeleton = _traced(fn, *args)
    graph, env = interpreter.graph, interpreter.env
    kernels: dict[Site, Any] = {}
    for builtin in registry.builtins.values():
        if not builtin.kernel.has_backward:
            kernels |= dict.fromkeys(builtin.find(skeleton)[0], builtin)
    site_of = {x: site for site in largest(kernels) for x in site.results}
    known = {x: env[x] for x in graph.nodes if x.op in ("placeholder", "get_attr")}
    launched, left = [], set()

    def evaluate(node: Node) -> Any:
        if node in known:
            return known[node]
        if (site := site_of.get(node)) is None:
            own, named = map_arg((node.args, node.kwargs), evaluate)
            known[node] = getattr(interpreter, node.op)(node.target, own, named)
            is_free = getattr(node.target, "is_view", True) or rearranges(node)
            if not is_free and node.target is not torch.ops.aten.copy_.default:
                left.add(str(node.target).rpartition(".")[0])
            return known[node]
        builtin, operands = kernels[site], dict(map_arg(site.arguments, evaluate))
        if cause := site.obstacle() or getattr(
            builtin.kernel(**operands).supports(), "reason", None
        ):
            raise AssertionError(cause)
        launched.append(operands)
        outputs = builtin.call(**operands, **configs.get(builtin.name, {}))
        outputs = outputs if isinstance(outputs, list) else [outputs]
        for result, x in zip(
            site.results,
            [*outputs, *(operands[name] for name in site.writes)],
            strict=True,
        ):
            like = value_of(result)
            known[result] = (
                x
                if result in site.writes.values()
                else env[result]
                .new_empty_strided(like.shape, like.stride())
                .copy_(x.reshape(like.shape))
            )
        return known[node]

    result = evaluate(graph.output_node())
    for node in graph.find_nodes(
        op="call_function", target=torch.ops.aten.copy_.default
    ):
        evaluate(node)
    return graph.process_outputs(result), launched, left

"""Compiles each ``INDUCTOR`` region for ``regional_inductor``: alone, once for all its calls."""

from __future__ import annotations

import operator
from typing import Any, cast, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.regions.graphs import body_of
from torch._higher_order_ops.regions.info import region_info, settings_in_force
from torch._higher_order_ops.regions.options import NestedCompileBackend, OPTIONS
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen
from torch.fx.node import map_arg


if TYPE_CHECKING:
    from collections.abc import Callable


def compile_regions(gm: GraphModule) -> None:
    if _compile_calls(gm, {}):
        gm.graph.set_codegen(_BoxedCodeGen())
        gm.recompile()


def _is_for_inductor(options: object) -> bool:
    return getattr(options, "backend", None) is NestedCompileBackend.INDUCTOR


def _compile_calls(gm: GraphModule, compiled: dict[object, Callable[..., Any]]) -> bool:
    found = False
    for node in list(gm.graph.nodes):
        custom = node.meta.get("custom") or {}
        body = body_of(gm, node)
        if body is not None and _is_for_inductor(region_info(body).options):
            _replace_call(gm, node, body, compiled)
            found = True
        elif _is_for_inductor(custom.get(OPTIONS)):
            # Tracing copies a call's annotation to the glue around it, which is not the region.
            node.meta["custom"] = {
                k: v for k, v in custom.items() if k != "compile_with_inductor"
            }
    for node in gm.graph.find_nodes(op="get_attr"):
        if isinstance(child := getattr(gm, node.target, None), GraphModule):
            _compile_calls(child, compiled)
    if found:
        gm.recompile()
    return found


def _replace_call(
    gm: GraphModule,
    call: Node,
    body: GraphModule,
    compiled: dict[object, Callable[..., Any]],
) -> None:
    from .regional_inductor import _dummy_wrapper

    alone, operands = _call_alone(gm, call)
    examples = [operand.meta["val"] for operand in operands]
    key = body, alone.code, repr([_layout(example) for example in examples])
    if key not in compiled:
        with (
            settings_in_force(body),
            # The whole graph has been partitioned, so its recomputation is settled.
            torch._functorch.config.patch(
                remat_using_tags_for_fwd_loss_bwd_graph=False
            ),
        ):
            compiled[key] = _dummy_wrapper(
                torch._inductor.standalone_compile(
                    alone, examples, dynamic_shapes="from_tracing_context", aot=True
                )
            )
    sources = call.all_input_nodes
    call.target, call.args, call.kwargs = compiled[key], tuple(operands), {}
    call.meta.pop("custom", None)
    for source in sources:
        if source.op == "get_attr" and not source.users:
            gm.graph.erase_node(source)


def _call_alone(gm: GraphModule, call: Node) -> tuple[GraphModule, list[Node]]:
    """A graph that makes only this call, and the nodes that are its inputs."""
    graph, modules, env = Graph(), {}, {}
    operands: list[Any] = []
    for source in call.all_input_nodes:
        if source.op == "get_attr" and isinstance(
            getattr(gm, str(source.target)), GraphModule
        ):
            modules[str(source.target)] = getattr(gm, str(source.target))
        else:
            env[source] = graph.placeholder(f"operand{len(operands)}")
            operands.append(source)
    args, kwargs = map_arg(
        (call.args, call.kwargs),
        lambda n: env[n] if n in env else graph.get_attr(str(n.target)),
    )
    results = graph.call_function(cast("Callable[..., Any]", call.target), args, kwargs)
    outputs = range(len(call.meta["val"]))
    graph.output(
        tuple(graph.call_function(operator.getitem, (results, i)) for i in outputs)
    )
    return GraphModule(modules, graph), operands


def _layout(example: object) -> object:
    return pytree.tree_map_only(
        torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype, t.device), example
    )

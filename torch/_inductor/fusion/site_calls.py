"""Presents a site of an ATen graph to the tuner. See Note [Pattern autotuning]."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import re
from typing import Any, TYPE_CHECKING

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._analysis.layouts import same_shape, same_size
from torch.fx._analysis.splicing import copy_node
from torch.fx._analysis.values import inputs_of, storages, tensors_in, value_of
from torch.fx.node import map_arg

from ..cudagraph_partition import splits
from ..op_tuning import candidates
from ..op_tuning.call import Call, why_not_tunable
from ..op_tuning.candidates import Candidate, THE_OP
from ..op_tuning.marks import CHOSEN, SETTINGS
from ..op_tuning.problem import Problem
from ..op_tuning.timing import launch_configs
from ..op_tuning.tracing import Implementation
from ..pattern_matcher import stable_topological_sort
from ..virtualized import V
from . import padding
from .driver import Declined
from .ops.inlining import READS_STORAGE
from .ops.lowering import offered_for_op


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch._ops import OpOverload

    from ..op_tuning.options import Registration
    from .site import Site


_library = torch.library.Library("pattern", "FRAGMENT")
_SCHEMA_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}


@functools.cache
def define_op(name: str, signature: str) -> OpOverload:
    """Return an op that has a schema and no kernel. It never runs."""
    # With the prefix, it is never a keyword.
    stem = "match_" + re.sub(r"\W", "", name, flags=re.ASCII)
    overload = "s" + hashlib.sha256((name + signature).encode()).hexdigest()[:8]
    _library.define(f"{stem}.{overload}{signature}")
    packet = getattr(torch.ops.pattern, stem)
    torch._ops._refresh_packet(packet)
    return getattr(packet, overload)


class OpCall:
    """The site is one call of a tuned op. If it is declined, it is tuned when it is lowered."""

    def __init__(self, options: Registration, site: Site) -> None:
        (self.node,) = site.outputs
        op: Any = self.node.target
        found = Call(op, dict(map_arg(site.arguments, value_of)), value_of(self.node))
        call = _with_own_tensors(found, self.node.all_input_nodes, site)
        self.inputs = call.select_inputs(site.arguments)

        def offer(stored_name: str | None) -> list[Candidate]:
            return _adapted(
                offered_for_op(options, call, stored_name), call, lambda inputs: inputs
            )

        is_captured = splits.is_captured(self.node)
        self.problem = Problem(
            options, call, offer, context=lambda: self.node, in_cuda_graph=is_captured
        )

    def replacement(
        self, winner: Implementation, inputs: Sequence[Node]
    ) -> GraphModule | None:
        if winner.name == THE_OP:
            self.node.meta[CHOSEN] = None
            return None
        if winner.is_opaque:
            raise Declined("the winner is the op with other arguments")
        return _graph_of(winner, inputs)


class PatternCall:
    """The site is matched code. Its inputs are the distinct tensors, and then the sizes that it reads."""

    def __init__(self, options: Registration, site: Site, name: str) -> None:
        self.site = site
        sizes = [node for node in site.sizes if not isinstance(value_of(node), int)]
        # A tensor that is passed twice is one input, under its first name or the written one.
        self.name_of: dict[Node, str] = {}
        for key in sorted(site.arguments, key=lambda key: key not in site.writes):
            if isinstance(site.arguments[key], Node):
                self.name_of.setdefault(site.arguments[key], key)
        arguments = {
            key: None
            if isinstance(value, Node) and self.name_of[value] != key
            else value
            for key, value in site.arguments.items()
        }
        arguments |= {f"matched_size{index}": size for index, size in enumerate(sizes)}
        self.inputs = [value for value in arguments.values() if isinstance(value, Node)]
        results = [*map(value_of, site.outputs)]
        found = Call(
            define_op(name, self._signature(len(sizes))),
            {key: value_of(value) for key, value in arguments.items()},
            results[0] if len(results) == 1 else tuple(results) or None,
        )
        self.call = call = _with_own_tensors(found, self.inputs, site)
        whole = dataclasses.replace(call, arguments=self._named(call.inputs))

        def offer(stored_name: str | None) -> list[Candidate]:
            offered = candidates.offered(options, whole, stored_name, trace_body=False)
            return _adapted(
                offered, call, lambda x: whole.select_inputs(self._named(x))
            )

        self.problem = Problem(
            options,
            call,
            offer,
            self._matched_code(),
            # The code around a call would compute other inputs than those that a built-in prepares.
            functools.cache(lambda: None if options.builtin else self._as_one_call()),
            self._named,
            in_cuda_graph=splits.is_captured(site.nodes[0]),
        )

    def replacement(
        self, winner: Implementation, inputs: Sequence[Node]
    ) -> GraphModule | None:
        is_unpadded = any(padding.POSTPONED in node.meta for node in self.site.work)
        return (
            _graph_of(winner, inputs) if winner.name != THE_OP or is_unpadded else None
        )

    def _signature(self, size_count: int) -> str:
        parameters = [
            f"Tensor(a{index}!) {key}"
            if key in self.site.writes
            else f"{_SCHEMA_TYPES.get(type(value), 'Tensor?')} {key}"
            for index, (key, value) in enumerate(self.site.arguments.items())
        ]
        if size_count:
            parameters += ["*", *(f"SymInt matched_size{i}" for i in range(size_count))]
        return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(self.site.outputs))})"

    def _matched_code(self) -> Implementation:
        graph = Graph()
        env: dict[Node, Any] = {
            n: graph.placeholder(f"arg{i}") for i, n in enumerate(self.inputs)
        }
        for placeholder, value in zip(env.values(), self.call.inputs, strict=True):
            placeholder.meta["val"] = value
        for node in self.site.nodes:
            env[node] = copy_node(node, graph, lambda n: env.get(n, value_of(n)))
        for key, value in self.site.writes.items():
            target = env[self.site.arguments[key]]
            copy = graph.call_function(
                torch.ops.aten.copy_.default, (target, env[value])
            )
            copy.meta["val"] = target.meta["val"]
        graph.output(tuple(env[node] for node in self.site.outputs))
        return Implementation(THE_OP, self.call, GraphModule({}, graph))

    def _named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Return all of the pattern's arguments, given values for the call's inputs."""
        values = self.call.with_inputs(inputs)
        return {
            key: values[self.name_of[value]] if isinstance(value, Node) else value
            for key, value in self.site.arguments.items()
        }

    def _as_one_call(self) -> Node:
        """Return the site's call in a copy of its graph, to show the tuner what is around it."""
        site, graph, env = self.site, Graph(), {}  # type: ignore[var-annotated]
        graph.output(graph.graph_copy(site.results[0].graph, env))
        outline = self.call.as_graph()
        inputs = dict(zip(inputs_of(outline), map(env.get, self.inputs), strict=True))
        with graph.inserting_before(env[site.nodes[-1]].next):
            outputs = graph.graph_copy(outline.graph, inputs)  # type: ignore[arg-type]
        written = [env[site.arguments[name]] for name in site.writes]
        for old, new in zip(site.results, [*outputs, *written], strict=True):  # type: ignore[misc]
            env[old].replace_all_uses_with(new)
        for node in reversed(site.nodes):
            if not env[node].users:
                graph.erase_node(env[node])
        stable_topological_sort(graph)
        return graph.find_nodes(op="call_function", target=self.call.op)[0]


def _with_own_tensors(found: Call, inputs: Sequence[Node], site: Site) -> Call:
    if cause := why_not_tunable(found, inputs, site.nodes):
        raise Declined(cause)
    with V.fake_mode:
        return found.with_layouts_of(found.inputs)


def _adapted(
    offered: Sequence[Candidate],
    call: Call,
    select: Callable[[Sequence[Any]], Sequence[Any]],
) -> list[Candidate]:
    """Make the candidates take the call's inputs, and return results with its layouts."""

    def run(own: Callable[[Sequence[Any]], Any], inputs: Sequence[Any]) -> list[Any]:
        if len(outputs := tensors_in(own(select(inputs)))) != len(call.outputs):
            return outputs  # which tracing reports
        return [
            as_matched(x, y, inputs) for x, y in zip(outputs, call.outputs, strict=True)
        ]

    return [
        dataclasses.replace(x, run=x.run and functools.partial(run, x.run))
        for x in offered
    ]


def as_matched(
    output: torch.Tensor, matched: torch.Tensor, inputs: Sequence[Any]
) -> torch.Tensor:
    """Give a result the shape and strides that it has in the graph, which may have reshaped it."""
    if not same_shape(output.shape, matched.shape) and same_size(
        output.numel(), matched.numel()
    ):
        output = output.reshape(matched.shape)
    if not same_shape(output.shape, matched.shape):
        return output
    strides = zip(matched.shape, output.stride(), matched.stride(), strict=True)
    if not all(same_size(size, 1) or same_size(a, b) for size, a, b in strides):
        return output.new_empty_strided(matched.shape, matched.stride()).copy_(output)
    return output.clone() if storages(output) & storages(inputs) else output


def _graph_of(winner: Implementation, inputs: Sequence[Node]) -> GraphModule:
    """Return the winner's graph, with the marks that lowering goes by."""
    nodes = [x for x in winner.simplified.graph.nodes if x.op == "call_function"]
    # A candidate is traced on tensors that start their storage, which a slice may not.
    has_offset = not all(
        same_size(x.storage_offset(), 0) for x in tensors_in([*map(value_of, inputs)])
    )
    if has_offset and any(
        getattr(node.target, "overloadpacket", None) in READS_STORAGE
        or any(key.endswith("_storage_offset") for key in node.kwargs)
        for node in nodes
    ):
        raise Declined("the winner reads the storage of an argument that has an offset")
    launch_configs.mark(nodes)
    for node in nodes if winner.config_patches else ():
        node.meta[SETTINGS] = winner.config_patches
    return winner.simplified

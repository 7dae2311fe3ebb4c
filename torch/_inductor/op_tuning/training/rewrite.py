"""The pass over Dynamo's graph. See Note [Tuning with gradients]."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import operator
import weakref
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._higher_order_ops.regions.ambient import AmbientState, autocast_state
from torch._higher_order_ops.regions.graphs import attribute_of, value_of
from torch._higher_order_ops.regions.surgery import replace_node
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx.node import map_arg
from torch.utils._ordered_set import OrderedSet

from ... import config, decisions
from ...debug import DebugContext
from ...virtualized import V
from ..call import tensors_in
from ..candidates import THE_OP
from ..errors import Rejected
from ..lowering import record_choice
from ..patterns.rewrite import host_graph
from ..patterns.tuning import gain
from ..sizes import Point
from .finders import op_sites, pattern_sites
from .joint import Joint, Run
from .sites import running_in, Site, States


if TYPE_CHECKING:
    import contextlib
    from collections.abc import Iterator, Sequence

    from torch.fx import GraphModule, Node

    from ..tuner import Choice


log = logging.getLogger(__name__)

_SWITCHES = (
    *(torch.amp._enter_autocast, torch.amp._exit_autocast),
    *(torch.set_autocast_enabled, torch.set_autocast_dtype, torch._C._set_grad_enabled),
)
# Each lives as long as the nodes that call it.
_winners: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()


def _run_winner(tensors: list[Tensor], sizes: list[Any], key: str) -> list[Tensor]:
    return _winners[key]((tensors, sizes))


# The key stands for what the winner computes, so AOTAutograd can cache a graph with this call.
_library = torch.library.Library("inductor", "FRAGMENT")
_library.define(
    "tuned_with_backward(Tensor[] tensors, SymInt[] sizes, str key) -> Tensor[]"
)
_library.impl("tuned_with_backward", _run_winner, "CompositeImplicitAutograd")


@dataclasses.dataclass(frozen=True)
class _Tuned:
    joint: Joint
    choice: Choice
    record: decisions.Record


def tune_with_gradients(gm: GraphModule) -> None:
    """Replace each site that needs gradients by its winner.

    Inductor's settings, Dynamo's fake mode and the state at the graph's start are in
    force.
    """
    if gm.graph.find_nodes(op="call_function", target=torch._C._enter_dual_level):
        return  # a candidate's own backward has no forward-mode rule
    states: dict[GraphModule, States] = {}
    with AmbientState.current().restored():
        _follow_states(gm, states)
    host, chosen = host_graph(is_inference=False), {}  # type: ignore[var-annotated]
    with V.set_graph_handler(host), DebugContext(), _without_autocast():
        for graph, own in states.items():
            joints = [Joint(site, own) for site in _sites(graph, own)]
            _replace_winners(
                graph, [t for joint in joints if (t := _tune(joint, chosen))]
            )
    decisions.publish_for(host)


def _follow_states(gm: GraphModule, states: dict[GraphModule, States]) -> None:
    """Run the nodes that switch autocast and the grad mode, and note the state at each node."""
    own: dict[Node, AmbientState] = {}
    states[gm], state = own, AmbientState.current()
    switches: dict[Node, Any] = {}
    for node in gm.graph.nodes:
        own[node] = state
        if node.target in (
            torch.ops.higher_order.invoke_subgraph,
            tag_activation_checkpoint,
        ):
            if (body := attribute_of(node.all_input_nodes[0])) not in states:
                _follow_states(body, states)
        elif node.target in _SWITCHES:
            switches[node] = node.target(
                *map_arg(node.args, switches.get), **node.kwargs
            )
            state = AmbientState.current()


def _without_autocast() -> contextlib.AbstractContextManager[None]:
    """Turn autocast off, since the traces that the tuner runs have their casts."""
    state = AmbientState.current()
    off = tuple((device, False, dtype) for device, _, dtype in state.autocast)
    return running_in(state._replace(autocast=off))


def _sites(gm: GraphModule, states: States) -> Iterator[Site]:
    found: list[Site] = []
    if config.builtin_candidates:
        from ...kernel.candidates import training_sites

        found += training_sites(gm)
    if config.tune_with_gradients:
        found += [*op_sites(gm), *pattern_sites(gm, states)]
    for site in found:
        if any(x.requires_grad for x in tensors_in([*map(value_of, site.results)])):
            if cause := site.obstacle():
                log.info(
                    "Not tuning %s with backward, because %s", site.options.name, cause
                )
            else:
                yield site


def _tune(joint: Joint, chosen: dict[object, Any]) -> _Tuned | None:
    """Choose a winner for one site.

    ``chosen`` has the choices for this graph so far, so that equal sites are tuned
    once.
    """
    if isinstance(joint.matched_code, Rejected):
        log.info(
            "Not tuning %s with backward: %s",
            joint.site.options.name,
            joint.matched_code,
        )
        return None
    sizes = repr([getattr(x, "shape", x) for x in joint.call.inputs])
    key = (
        id(joint.site.options),
        Point().describe(joint.call),
        sizes,
        joint.matched_code.digest,
    )
    if key not in chosen:
        chosen[key] = None
        if tuner := joint.tuner():
            choice = joint.choose(tuner)
            chosen[key] = choice, record_choice(tuner, Point(), choice)
    return chosen[key] and _Tuned(joint, *chosen[key])


def _replace_winners(gm: GraphModule, tuned: list[_Tuned]) -> None:
    tuned.sort(key=lambda t: -gain(t.choice.outcomes, t.choice.implementation.name))
    taken: OrderedSet[Node] = OrderedSet()
    replaced: dict[Node, Any] = {}
    for entry in tuned:
        site = entry.joint.site
        if taken.isdisjoint(site.nodes):
            entry.record["calls"] += 1
            if entry.choice.implementation.name != THE_OP:
                _replace(site, *_register(entry.joint, entry.choice), replaced)
                taken.update(site.nodes)
    for node in sorted(taken - replaced.keys(), reverse=True):
        if not node.users:
            gm.graph.erase_node(node)
    if taken:
        gm.recompile()


def _register(joint: Joint, choice: Choice) -> tuple[str, Run]:
    winner = choice.implementation
    run = joint.function_of(next(x for x in joint.entrants if x.name == winner.name))
    is_tensor = [torch.is_tensor(x) for x in joint.examples.values()]
    original, trained, autocast = joint.original, joint.trained, joint.state.autocast

    def run_if_checked(arguments: Sequence[Any]) -> list[Tensor]:
        """Run the winner if it was checked for these gradients, or else the old code.

        The calls of a region share its body, and may differ in what needs a gradient.
        """
        tensors, sizes = map(iter, arguments)
        inputs = [next(tensors if kind else sizes) for kind in is_tensor]
        needs = [getattr(x, "requires_grad", False) for x in inputs]
        is_checked = (
            all(map(operator.le, needs, trained)) and autocast_state() == autocast
        )
        return run(inputs) if is_checked else tensors_in(original(inputs))

    content = (
        Point().describe(joint.call),
        winner.digest,
        joint.matched_code.digest,  # type: ignore[union-attr]
        autocast,
    )
    key = hashlib.sha256(repr(content).encode()).hexdigest()[:32]
    return key, _winners.setdefault(key, run_if_checked)


def _replace(site: Site, key: str, winner: Run, replaced: dict[Node, Any]) -> None:
    last = site.nodes[-1]
    kept = "stack_trace", "nn_module_stack", "source_fn_stack", "custom"

    def add(target: Any, args: tuple[Any, ...], value: Any) -> Node:
        node = last.graph.call_function(target, args)
        node.meta |= {name: last.meta[name] for name in kept if name in last.meta}
        node.meta["example_value"] = value
        return node

    inputs = [replaced.get(node, node) for node in site.inputs]
    tensors = [node for node in inputs if torch.is_tensor(value_of(node))]
    values, structure = pytree.tree_flatten([*map(value_of, site.results)])
    with last.graph.inserting_before(last):
        arguments = tensors, [node for node in inputs if node not in tensors], key
        call = add(torch.ops.inductor.tuned_with_backward.default, arguments, values)
        call.meta["tuned_winner"] = winner
        items = [
            add(operator.getitem, (call, index), x) for index, x in enumerate(values)
        ]
    for old, new in zip(
        site.results, pytree.tree_unflatten(items, structure), strict=True
    ):
        replace_node(old, new)
        replaced[old] = new

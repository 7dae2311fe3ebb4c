"""Runs nodes of Dynamo's graph again, each under the autocast state and grad mode that it has there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops.regions.ambient import AmbientState
from torch.fx import GraphModule, Node
from torch.fx._analysis.effects import subgraph_inputs
from torch.fx._analysis.values import attribute_of
from torch.fx.experimental.proxy_tensor import disable_autocast_cache
from torch.fx.node import map_arg


States = Mapping[Node, AmbientState]

_SWITCHES = (
    *(torch.amp._enter_autocast, torch.amp._exit_autocast),
    *(torch.set_autocast_enabled, torch.set_autocast_dtype, torch._C._set_grad_enabled),
)


def follow_states(gm: GraphModule, states: dict[GraphModule, States]) -> None:
    """Run the nodes that switch autocast and the grad mode, and note the state at each node."""
    own: dict[Node, AmbientState] = {}
    states[gm], state = own, AmbientState.current()
    switches: dict[Node, Any] = {}
    for node in gm.graph.nodes:
        own[node] = state
        if subgraph_inputs(node) is not None:
            if (body := attribute_of(node.all_input_nodes[0])) not in states:
                follow_states(body, states)
        elif node.target in _SWITCHES:
            switches[node] = node.target(
                *map_arg(node.args, switches.get), **node.kwargs
            )
            state = AmbientState.current()


def without_autocast() -> contextlib.AbstractContextManager[None]:
    """Turn autocast off, since the traces that the tuner runs have their casts."""
    state = AmbientState.current()
    off = tuple((device, False, dtype) for device, _, dtype in state.autocast)
    return running_in(state._replace(autocast=off))


@contextlib.contextmanager
def running_in(state: AmbientState) -> Iterator[None]:
    with state.restored(), disable_autocast_cache():
        with torch.set_grad_enabled(state.grad_enabled and torch.is_grad_enabled()):
            yield


def as_function(
    nodes: Sequence[Node],
    inputs: Sequence[Node],
    results: Sequence[Node],
    states: States,
) -> Callable[[Sequence[Any]], list[Any]]:
    """Return a function that runs the nodes as they are now."""
    calls = [(node, node.target, node.args, node.kwargs) for node in nodes]

    def run(values: Sequence[Any]) -> list[Any]:
        env = dict(zip(inputs, values, strict=True))
        for node, target, *arguments in calls:
            args, kwargs = map_arg(arguments, env.__getitem__)  # type: ignore[type-var]
            if isinstance(target, str):
                target, args = getattr(args[0], target), args[1:]  # type: ignore[index]
            with running_in(states[node]):
                env[node] = target(*args, **kwargs)  # type: ignore[arg-type, operator]
        return [env[node] for node in results]

    return run

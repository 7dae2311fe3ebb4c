"""Describes a graph's regions for the record of decisions."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.graphs import calls_in
from torch._higher_order_ops.regions.info import region_info
from torch._higher_order_ops.regions.options import settings_of
from torch.fx import GraphModule, Node
from torch.fx._analysis.values import outputs_of, source_line, value_of


if TYPE_CHECKING:
    from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions


def count_calls(gm: GraphModule) -> Counter[GraphModule]:
    """Return how often each body runs, at any depth."""
    direct = Counter(body for _, body in calls_in(gm))
    total = direct.copy()
    for body, count in direct.items():
        total.update({inner: count * n for inner, n in count_calls(body).items()})
    return total


def describe_regions(calls: Counter[GraphModule]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, Any], list[GraphModule]] = {}
    for body in calls:
        info = region_info(body)
        groups.setdefault((info.name, tuple(_shown(info.options).items())), []).append(
            body
        )
    return [
        {
            "name": name,
            "settings": dict(settings),
            "calls": sum(calls[body] for body in bodies),
            "bodies": len(bodies),
            "differences": [_difference(bodies[0], body) for body in bodies[1:]],
            "saved_bytes": sum(
                calls[body] * region_info(body).saved_bytes for body in bodies
            ),
        }
        for (name, settings), bodies in groups.items()
    ]


def _shown(options: NestedCompileRegionOptions | None) -> dict[str, str]:
    settings = dict(settings_of(options))
    if (budget := getattr(options, "activation_memory_budget", None)) is not None:
        settings["activation_memory_budget"] = budget
    if decompositions := getattr(options, "decompositions", None):
        settings["decompositions"] = sorted(map(str, decompositions))
    return {
        key: getattr(v, "__qualname__", None) or repr(v) for key, v in settings.items()
    }


def _difference(first: GraphModule, other: GraphModule) -> str:
    inputs = [
        [*map(_layout, gm.graph.find_nodes(op="placeholder"))] for gm in (first, other)
    ]
    if len(inputs[0]) != len(inputs[1]):
        return f"takes {len(inputs[1])} inputs, not {len(inputs[0])}"
    for was, now in zip(*inputs, strict=True):
        if was != now:
            return f"takes {now}, not {was}"
    steps = [
        [n for n in gm.graph.nodes if n.op == "call_function"] for gm in (first, other)
    ]
    for old, new in itertools.zip_longest(*steps):
        if old and new and _step(old) != _step(new):
            return f"runs {_step(new)}, not {_step(old)}, at {source_line(new) or 'some point'}"
        if not (old and new):
            return f"runs {len(steps[1])} operations, not {len(steps[0])}"
    before, after = (region_info(gm).saved_bytes for gm in (first, other))
    if before != after:
        return f"saves {after:,} bytes for backward, not {before:,}"
    before, after = (len(outputs_of(gm)) for gm in (first, other))
    if before != after:
        return f"has {after} results, not {before}"
    return "needs other gradients, takes a view at another offset, or was traced under another mode"


def _layout(node: Node) -> str:
    value = value_of(node)
    if not isinstance(value, torch.Tensor):
        return str(value)
    dtype = str(value.dtype).removeprefix("torch.")
    return f"{dtype}{list(value.shape)} with strides {list(value.stride())} on {value.device}"


def _step(node: Node) -> str:
    constants = [
        repr(x) for x in (*node.args, *node.kwargs.values()) if not isinstance(x, Node)
    ]
    return f"{getattr(node.target, '__name__', node.target)}({', '.join(constants)})"

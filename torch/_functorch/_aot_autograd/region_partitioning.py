"""Splits a region's joint graph into forward and backward, as its options say."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.region_options import (
    NAME,
    OPTIONS,
    SAVED_BYTES,
    body_of,
    derive,
    settings_of,
)
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.fx import GraphModule, Node

from .region_saved_values import recompute_scalars, relabel_calls, saved_bytes

Partitioner = Callable[..., tuple[GraphModule, GraphModule]]

# The key, in a joint graph's meta, of the positions of its static inputs.
STATIC_INPUTS = "nested_region_static_inputs"


class _RegionPartitioner(CustomPartitionerFn):
    """The user's partitioner, in the form in which Inductor runs one after its joint passes."""

    def __init__(self, partitioner: Partitioner | str) -> None:
        from torch._functorch import partitioners

        named = isinstance(partitioner, str)
        self.partitioner = getattr(partitioners, partitioner) if named else partitioner

    def __call__(self, gm: GraphModule, joint_inputs: Any, **kwargs: Any) -> Any:
        kwargs.pop("compiler", None)  # not in default_partition's signature
        return self.partitioner(gm, joint_inputs, **kwargs)  # type: ignore[operator]

    def uuid(self) -> None:
        return None  # the cache keys hold the region's options instead


def partitioner_for(
    call: Node, outer: Partitioner, partition_inner_regions: Callable[[GraphModule], GraphModule]
) -> tuple[bool, Partitioner]:
    """Whether the region that ``call`` runs has its own partitioner, and the function to use."""
    body = body_of(call.graph.owning_module, call)
    assert body is not None
    options = body.meta.get(OPTIONS)
    own = getattr(options, "partitioner", None)

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        from torch._inductor.compile_fx import partition_fn

        chosen = outer
        with contextlib.ExitStack() as stack:
            stack.enter_context(config.patch(settings_of(options)))
            # A saved view would have to be made again outside the region, for every call.
            stack.enter_context(torch._functorch.config.patch(recompute_views=True))
            if (budget := getattr(options, "activation_memory_budget", None)) is not None:
                stack.enter_context(torch._functorch.config.patch(activation_memory_budget=budget))
            static = kwargs["static_lifetime_input_indices"] = _static_operands(call)
            joint.meta[STATIC_INPUTS] = static
            relabel_calls(joint)
            joint = partition_inner_regions(joint)
            if own is not None:
                chosen = _RegionPartitioner(own)
                if getattr(outer, "func", outer) is partition_fn or options.fw_compiler:
                    stack.enter_context(config.patch(custom_partitioner_fn=chosen))
                    chosen = partition_fn
            forward, backward = chosen(joint, *args, **kwargs)
        recompute_scalars(forward, backward)
        for half in (forward, backward):
            half.meta[NAME] = body.meta.get(NAME)
        forward.meta[SAVED_BYTES] = saved_bytes(forward, kwargs["num_fwd_outputs"])
        if options is not None:
            # Its work is done, and a lambda would keep these graphs out of the caches.
            forward.meta[OPTIONS] = done = derive(options, partitioner=None)
            backward.meta[OPTIONS] = _for_backward(done)
        return forward, backward

    return own is not None, partition


def _static_operands(call: Node) -> list[int]:
    """The positions that get a weight or a buffer in every call of the body."""
    gm = call.graph.owning_module
    positions = set(gm.meta.get(STATIC_INPUTS, ()))
    static = {x for i, x in enumerate(gm.graph.find_nodes(op="placeholder")) if i in positions}
    twins = gm.graph.find_nodes(op="call_function", target=call.target)
    operands = zip(*(twin.args[2:] for twin in twins if twin.args[1] == call.args[1]), strict=True)
    return [position for position, column in enumerate(operands) if static.issuperset(column)]


def _for_backward(options: Any) -> Any:
    patches = settings_of(options)
    if (replacement := getattr(options, "bw_inductor_config_patches", None)) is not None:
        patches = {**replacement, **(options.inductor_configs or {})}
    patches = {**patches, **(options.backward_inductor_configs or {})}
    if patches == settings_of(options):
        return options
    return derive(options, inductor_config_patches=patches, bw_inductor_config_patches=None)

"""Keeps a tuple of results inside the CUDA graph that makes it.

CUDA graphs follow only the tensors that enter and leave a partition. One that crossed in a tuple
would have its memory handed out again while it is still in use.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from .. import config, ir
from ..utils import _unstable_customized_partition_wrapper


if TYPE_CHECKING:
    from ..scheduler import BaseSchedulerNode, Scheduler


def unpack_before_splits(scheduler: Scheduler) -> list[BaseSchedulerNode]:
    """Return the nodes in order, with each result taken from its tuple before the next split."""
    wrapper = _unstable_customized_partition_wrapper.wrapper
    is_captured = config.triton.cudagraphs or wrapper is not None
    tuples = (isinstance(node.node, ir.MultiOutput) for node in scheduler.nodes)
    if not (config.graph_partition and is_captured and any(tuples)):
        return scheduler.nodes
    runs: list[list[BaseSchedulerNode]] = []
    captured_in: dict[str, list[BaseSchedulerNode]] = {}
    by_kind = itertools.groupby(
        scheduler.nodes, lambda node: not scheduler.should_partition(node)
    )
    for is_captured, nodes in by_kind:
        runs.append([])
        for node in nodes:
            run = runs[-1]
            if is_captured:
                if isinstance(node.node, ir.MultiOutput):
                    run = captured_in.get(node.node.input_name(0), run)
                captured_in.update(dict.fromkeys(node.get_buffer_names(), run))
            run.append(node)
    return list(itertools.chain.from_iterable(runs))

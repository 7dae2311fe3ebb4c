"""Keeps the ranks in step while candidates with collectives are tried."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from ..op_arguments import bind

_T = TypeVar("_T")


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def group_of(node: Node) -> str | None:
    """The name of the process group, if the node starts a collective."""
    if isinstance(node.target, OpOverload) and node.target.namespace.startswith("_c10d"):
        group = bind(node.target, node.args, node.kwargs).get("group_name")
        if isinstance(group, Node):
            group = group.meta["val"]
        group = getattr(group, "real_obj", group)
        return getattr(group, "group_name", group)
    return None


@dataclass(frozen=True)
class Ranks:
    """Without groups, this process alone. Every rank must make the same calls in the same order."""

    groups: tuple[str, ...] = ()

    @staticmethod
    def taking_part_in(graphs: Iterable[GraphModule]) -> Ranks:
        groups = {group_of(node) for gm in graphs for node in gm.graph.nodes}
        return Ranks(tuple(sorted(filter(None, groups))))

    def gather(self, value: _T) -> list[_T]:
        values = [value]
        for name in self.groups:
            group = dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
            gathered: list[Any] = [None] * group.size()
            # The Python dispatcher would hold the GIL while this is queued. That is a deadlock:
            # gloo's worker locks the queue, and needs the GIL, to let go of the last exchange.
            with no_python_dispatcher():
                dist.all_gather_object(gathered, values, group)
            values = [item for items in gathered for item in items]
        return values

    def slowest(self, seconds: Sequence[float]) -> list[float]:
        return [max(column) for column in zip(*self.gather(seconds), strict=True)]


ALONE = Ranks()

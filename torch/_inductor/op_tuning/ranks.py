"""Keeps the ranks in step while candidates with collectives are tried."""

from __future__ import annotations

import math
import uuid
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING, TypeVar

import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx._analysis.arguments import bind


if TYPE_CHECKING:
    from collections.abc import Sequence


_T = TypeVar("_T")


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def group_of(node: Node) -> str | None:
    """Return the name of the process group, if the node starts a collective."""
    return group_among(node.target, node.args, node.kwargs)


def group_among(op: object, args: Any, kwargs: Any) -> str | None:
    if isinstance(op, OpOverload) and op.namespace.startswith("_c10d"):
        group = bind(op, args, kwargs).get("group_name")
        if isinstance(group, Node):
            group = group.meta["val"]
        group = getattr(group, "real_obj", group)
        return getattr(group, "group_name", group)
    return None


@dataclass(frozen=True)
class Ranks:
    """Without groups, this process alone. Every rank must make the same calls in the same order."""

    groups: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(group.size() for group in self._resolved())

    def _resolved(self) -> list[Any]:
        return [dist.distributed_c10d._resolve_process_group(x) for x in self.groups]  # type: ignore[arg-type]

    def gather(self, value: _T) -> list[_T]:
        """Return each rank's value, in an order that is the same on all."""
        values = [(uuid.uuid4().hex, value)]
        # Ranks of a mesh may meet their groups in other orders, so one round need not reach all.
        for group in self._resolved() * len(self.groups):
            gathered: list[Any] = [None] * group.size()
            # The Python dispatcher would hold the GIL while this is queued. That is a deadlock:
            # gloo's worker locks the queue, and needs the GIL, to let go of the last exchange.
            with no_python_dispatcher():
                dist.all_gather_object(gathered, values, group)
            values = [item for items in gathered for item in items]
            if len(self.groups) > 1:
                values = sorted(dict(values).items())
        return [value for _, value in values]

    def slowest(self, seconds: Sequence[float]) -> list[float]:
        return [max(column) for column in zip(*self.gather(seconds), strict=True)]


ALONE = Ranks()

"""Cuts a forward without regions into segments that backward can recompute one at a time.

With a low budget and no such cuts, backward starts by running all of forward again, and then holds
as much as it would have saved.
"""

from __future__ import annotations

import itertools
import math
import statistics
from typing import TYPE_CHECKING

from torch.fx._analysis.values import value_of

from ..random_ops import never_recompute


if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch.fx import Node

    from .sizes import Sizes


def save_segment_borders(
    forward: Sequence[Node], saved: set[str], sizes: Sizes
) -> None:
    """Mark the values to save where little crosses from the ops before to those after.

    ``saved`` names what a budget of 1 saves. Segments of equal shares of that need least when
    there are as many as the square root of the total over one border.
    """

    def size_of(node: Node) -> int:
        return sizes.bytes_of(value_of(node)) if node.op == "call_function" else 0

    position = {node: index for index, node in enumerate(forward)}
    last_use = {
        n: max(position.get(user, 0) for user in [n, *n.users]) for n in forward
    }
    changes = [0.0] * len(forward)
    for node in forward:
        # Several results of one op can only be saved one by one.
        size = 2.0**50 if isinstance(value_of(node), (tuple, list)) else size_of(node)
        changes[position[node]] += size
        changes[last_use[node]] -= size
    crossing = list(itertools.accumulate(changes))
    weights = list(
        itertools.accumulate(size_of(n) * (n.name in saved) for n in forward)
    )

    def narrowest(count: int) -> list[int]:
        windows = itertools.groupby(
            range(len(forward)), lambda i: weights[i] * count // weights[-1]
        )
        return [min(window, key=crossing.__getitem__) for _, window in windows][1:-1]

    if not (weights and weights[-1] and (sample := narrowest(4))):
        return
    border = max(statistics.median(crossing[index] for index in sample), 1)
    for index in narrowest(math.ceil(math.sqrt(weights[-1] / border))):
        if crossing[index] <= 2 * border:
            for node in forward[: index + 1]:
                is_free = "recompute" not in node.meta  # or a checkpoint has decided
                if is_free and last_use[node] > index and size_of(node):
                    never_recompute(node)

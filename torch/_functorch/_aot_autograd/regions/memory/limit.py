"""What the user sees of ``memory_limit``: its syntax, its error, its warning and its record."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

from torch._functorch import config


if TYPE_CHECKING:
    from ...schemas import ViewAndMutationMeta

_PREFIXES = "kmgt"
_SIZE = re.compile(
    rf"\s*(\d[\d_]*\.?\d*(?:e\d+)?|\.\d+)\s*(?:([{_PREFIXES}])(i?)b|b?)\s*",
    re.IGNORECASE,
)


class MemoryLimitError(RuntimeError):
    """No plan keeps the step within ``memory_limit``. ``smallest`` is the least that one needs."""

    def __init__(self, message: str, smallest: int | None = None) -> None:
        super().__init__(message)
        self.smallest = smallest


def limit_in_bytes() -> int | None:
    value = size = config.memory_limit  # type: ignore[attr-defined]
    if value is None:
        return None
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, is_binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1024 if is_binary else 1000) ** power
    if (
        isinstance(size, bool)
        or not isinstance(size, (int, float))
        or not 1 <= size < math.inf
    ):
        raise ValueError(
            f"memory_limit={value!r} is no size. Give a number of bytes, or a text such as "
            '"8GiB" or "500MB". For a share of the activations, use activation_memory_budget.'
        )
    return int(size)


def announce_plan(metadata: ViewAndMutationMeta) -> None:
    """Publish the plan of a graph that was just compiled, or loaded from the cache."""
    if (record := metadata.memory_plan) is None:  # type: ignore[attr-defined]
        return
    from torch._dynamo.symbolic_convert import tls
    from torch._dynamo.utils import warn_once
    from torch._inductor import decisions

    decisions.publish([record])
    translator = getattr(tls, "current_tx", None)
    is_cut_short = translator and translator.output.compile_subgraph_reason.graph_break
    if is_cut_short or any(
        x.requires_grad and not x.is_leaf for x in metadata.input_info
    ):
        warn_once(
            "This step is not one graph, so memory_limit holds for each of its graphs and not for "
            "their sum. Compile the whole step with fullgraph=True, or lower the limit."
        )

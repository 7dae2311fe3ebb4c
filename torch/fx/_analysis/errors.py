"""Tells our own bugs from the failures of code that we only run."""

from __future__ import annotations

import contextlib
import logging
import traceback
from typing import TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Iterator


log = logging.getLogger(__name__)

_PACKAGES = (
    *(
        "torch.compiler._cache_keys",
        "torch.fx._analysis",
        "torch._higher_order_ops.regions",
    ),
    *(
        "torch._dynamo.graph_passes",
        "torch._dynamo.regions",
        "torch._dynamo.stored_frames",
        "torch._dynamo.settled_guards",
    ),
    *(
        "torch._inductor.fusion",
        "torch._inductor.kernel.fused",
        "torch._inductor.op_tuning",
    ),
    *("torch._inductor.cudagraph_partition", "torch._inductor.memory_trace"),
)
# An op or a user's function that refuses our call raises other kinds in our frame.
_SLIPS = AssertionError, AttributeError, ImportError, KeyError, NameError


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def report_if_internal(error: Exception) -> None:
    """Call this where any exception of other people's code is caught, so that ours is not hidden.

    Ours is raised under ``verify_compile_regions``, as in the tests. Otherwise it is logged with its
    traceback, and the caller still takes its slow path.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    if isinstance(error, _SLIPS) and module.startswith(_PACKAGES):
        if getattr(torch._dynamo.config, "verify_compile_regions", True):
            raise error
        log.warning(
            "An optimization is skipped after an internal error. Please report it.",
            exc_info=error,
        )


@contextlib.contextmanager
def ignoring_foreign_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report_if_internal(error)

"""The built-in patterns and their Triton kernels, which the ``regional-autotune`` modes turn on."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from torch.utils._triton import has_triton_package


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import Tensor
    from torch.fx import GraphModule

    from ...op_tuning.training.sites import Site


def define_ops() -> None:
    """Define the kernels' ops, which a graph that is loaded from a cache may call."""
    from . import loss  # noqa: F401

    if has_triton_package():
        from . import attention_kernel, linear_kernel  # noqa: F401


def training_sites(gm: GraphModule) -> list[Site]:
    """Return the matches of the patterns for training in one of Dynamo's graphs."""
    from . import embedding, loss_pattern

    return [*embedding.find(gm), *loss_pattern.find(gm)]


def takes_rows_of(x: Tensor) -> bool:
    """Return whether a matmul with this left operand is one for the kernels."""
    if not has_triton_package():
        return False
    from .linear_kernel import MAX_ROWS
    from .support import runs_on

    rows = size if isinstance(size := x.shape[-2], int) else size.node.hint
    return bool(runs_on(x)) and rows is not None and rows <= MAX_ROWS


@contextlib.contextmanager
def builtin_patterns() -> Iterator[None]:
    """Keep the built-in patterns registered for the length of the block."""
    with contextlib.ExitStack() as registrations:
        if has_triton_package():
            from ..custom_op import register_pattern_autotuning
            from . import attention, attention_pattern, linear, linear_pattern

            for pattern, configs in [
                (linear_pattern.PATTERN, linear.configs),
                (attention_pattern.PATTERN, attention.configs),
            ]:
                handle = register_pattern_autotuning(
                    pattern, config_generator=configs, name=pattern.name
                )
                registrations.enter_context(handle)
        yield

"""Makes one module instance a region, for ``torch.compiler.mark_region``."""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING, TypeVar

from torch import nn

from .options import finalized, pick_options


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..invoke_subgraph import NestedCompileRegionOptions

Module = TypeVar("Module", bound=nn.Module)


def mark_region(
    module: Module, backend_options: NestedCompileRegionOptions | None
) -> Module:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"mark_region takes a module instance, got {module!r}. "
            "For a function or a class's forward, use torch.compiler.nested_compile_region."
        )
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise TypeError(
            f"{type(module).__name__} has no forward. Mark the modules in it instead."
        )
    module.forward = MarkedForward(module.forward, backend_options)
    return module


class MarkedForward:
    """An instance's ``forward`` as a region. Pickles name this class, so it must stay here.

    Dynamo guards on an instance's own ``forward``, so code that was compiled before the mark is
    not used after it. A bound method would do that too, but is pickled as the class's ``forward``.
    """

    __wrapped__: Callable[..., Any]

    def __init__(
        self, forward: Callable[..., Any], options: NestedCompileRegionOptions | None
    ) -> None:
        from ..invoke_subgraph import mark_compile_region

        forward = forward.__wrapped__ if isinstance(forward, MarkedForward) else forward
        functools.update_wrapper(self, forward, updated=())
        options = pick_options(None, options)
        self.options = options and finalized(options)
        self.region = mark_compile_region(forward, self.options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.region(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return MarkedForward, (self.__wrapped__, self.options)

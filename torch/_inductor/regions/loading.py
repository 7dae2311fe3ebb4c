"""Carries a region's C++ flags to where its kernels are built: the loading of the generated module.

They travel as a comment in the kernel's source, so they hold on a cache hit too, and kernels that
differ only in their flags are not merged.
"""

from __future__ import annotations

import functools
import json
import re
from typing import Any, TYPE_CHECKING
from urllib.parse import quote, unquote

from torch._higher_order_ops.regions.info import own_settings
from torch._higher_order_ops.regions.phases import Phase, phase_of

from .. import config
from ..virtualized import V


if TYPE_CHECKING:
    from collections.abc import Callable


_COMMENT = "// region settings: "


def noting_build_settings(define_kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method that adds a C++ kernel's source to the generated module."""

    @functools.wraps(define_kernel)
    def define(scheduling: object, src_code: str, *args: Any, **kwargs: Any) -> Any:
        settings: dict[str, Any] = {}
        graph: Any = V.graph
        while hasattr(graph, "parent"):
            settings, graph = {**own_settings(graph.module), **settings}, graph.parent
        settings = {
            key: settings[key] for key in settings if phase_of(key) is Phase.LOADING
        }
        if settings and not V.graph.cpp_wrapper:
            # Quoted, so that no value can end the comment or the Python string around it.
            src_code = (
                f"{_COMMENT}{quote(json.dumps(settings, sort_keys=True))}\n{src_code}"
            )
        return define_kernel(scheduling, src_code, *args, **kwargs)

    return define


def applying_build_settings(build: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method that the generated module calls to build a C++ kernel."""

    @functools.wraps(build)
    def run(compiler: object, argtypes: list[str], source_code: str) -> Any:
        noted = re.match(rf"\s*{_COMMENT}(\S+)", source_code)
        with config.patch(json.loads(unquote(noted[1])) if noted else {}):
            return build(compiler, argtypes, source_code)

    return run

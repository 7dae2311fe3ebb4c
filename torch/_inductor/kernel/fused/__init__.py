"""The built-in kernels, one module each. The ``regional-autotune`` modes turn them on."""

from __future__ import annotations

import functools
import importlib
import pkgutil


@functools.cache
def declare_all() -> None:
    """Import each module, except those that need Triton where it is missing."""
    for module in pkgutil.iter_modules(__path__):
        try:
            importlib.import_module(f"{__name__}.{module.name}")
        except ModuleNotFoundError as error:
            if error.name != "triton":
                raise

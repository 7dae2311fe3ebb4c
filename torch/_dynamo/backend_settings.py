"""The Inductor settings that change how Dynamo traces, as a mode or ``options=`` gives them."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .output_graph import OutputGraph


def backend_setting(output: OutputGraph, name: str) -> bool:
    """Return whether the backend of this compile has the setting on. Only Inductor has any."""
    return bool(_settings(output).get(name))


def is_inductor(output: OutputGraph) -> bool:
    return "fallback_random" in _settings(output)


def _settings(output: OutputGraph) -> dict[str, object]:
    if "backend_settings" not in vars(output):
        read = getattr(output.compiler_fn, "get_compiler_config", dict)
        vars(output)["backend_settings"] = read() or {}
    return vars(output)["backend_settings"]

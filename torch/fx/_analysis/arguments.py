"""Names the arguments of a call."""

from __future__ import annotations

import inspect
from typing import Any, TYPE_CHECKING

from torch._library.utils import fill_defaults
from torch._ops import OpOverload


if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from torch.fx import Node


def bind(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return every argument by its name in the schema, with defaults filled in."""
    positional, keywords = fill_defaults(op._schema, args, kwargs)
    names = (argument.name for argument in op._schema.arguments)
    # fill_defaults overlooks a positional argument that was given by name.
    values = {**dict(zip(names, positional, strict=False)), **keywords, **kwargs}
    return {
        k: list(v) if isinstance(v, (list, tuple)) else v for k, v in values.items()
    }


def arguments_of(node: Node) -> dict[Any, Any]:
    """Return all of a call's arguments, by name where it has a schema or a Python signature."""
    if isinstance(node.target, OpOverload):
        return bind(node.target, node.args, node.kwargs)
    if not inspect.isfunction(node.target):
        return dict(enumerate(node.args)) | dict(node.kwargs)
    bound = inspect.signature(node.target, follow_wrapped=False).bind(
        *node.args, **node.kwargs
    )
    bound.apply_defaults()
    return dict(bound.arguments)

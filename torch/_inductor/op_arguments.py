from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch._ops import OpOverload


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by its name in the schema, with defaults filled in."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    values = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
    return {k: list(v) if isinstance(v, (list, tuple)) else v for k, v in values.items()}

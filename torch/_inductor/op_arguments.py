from __future__ import annotations

from typing import Any, TYPE_CHECKING

from torch._library.utils import fill_defaults


if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from torch._ops import OpOverload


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

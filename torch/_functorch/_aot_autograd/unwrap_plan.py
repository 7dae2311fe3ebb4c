"""Unwraps a call's tensor subclasses by a plan that is made once."""

from __future__ import annotations

import functools
import operator
from typing import Any, TYPE_CHECKING

from .schemas import PlainTensorMeta, SubclassCreationMeta
from .subclass_utils import runtime_unwrap_tensor_subclasses


if TYPE_CHECKING:
    from collections.abc import Callable


def unwrapper(metas: list[Any]) -> Callable[[list[Any]], list[Any]]:
    """Return a function from a graph's inputs to their plain parts, whose names guards have fixed."""
    owners: list[int] = []
    names: list[str] = []
    order: list[int] = []
    for position, meta in enumerate(metas):
        if not isinstance(meta, SubclassCreationMeta):
            order.append(position)
            continue
        is_static = all(type(x) is int for x in (*meta.outer_size, *meta.outer_stride))
        if not is_static or {*map(type, meta.attrs.values())} != {PlainTensorMeta}:
            owners.clear()
            break
        for name in meta.attrs:
            order.append(len(metas) + len(names))
            owners.append(position)
            names.append(name)
    if len(owners) < 2:
        return functools.partial(
            runtime_unwrap_tensor_subclasses, subclass_metas=metas, append_symints=True
        )
    pick, arrange = operator.itemgetter(*owners), operator.itemgetter(*order)
    return lambda args: [*arrange([*args, *map(getattr, pick(args), names)])]

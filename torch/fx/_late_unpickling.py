"""Unpickles a graph module only when it is needed, since that traces it and each of its subgraphs."""

from __future__ import annotations

import pickle
from typing import Any

from torch.fx import Proxy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def packed(state: dict[str, Any]) -> dict[str, Any]:
    """Turn the ``args`` of a state, which come from ``__reduce__``, into bytes."""
    args = state["args"]
    return state if isinstance(args, bytes) else state | {"args": pickle.dumps(args)}


def rebuild(fn: Any, args: Any) -> Any:
    with _TracingSizes():
        return fn(*(pickle.loads(args) if isinstance(args, bytes) else args))


class _TracingSizes(TorchFunctionMode):
    """An operator does not look for a proxy in a list of sizes, and would refuse it."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(isinstance(x, Proxy) for x in tree_leaves((args, kwargs))):
            return Proxy.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs or {})

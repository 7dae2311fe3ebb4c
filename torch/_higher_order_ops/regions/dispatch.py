"""What happens around each call of ``invoke_subgraph``, before it is dispatched."""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

from torch.fx import Proxy

from .info import settings_in_force


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch._ops import HigherOrderOperator


def calling_region(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the operator's ``__call__``."""

    @functools.wraps(dispatch)
    def call(
        hop: HigherOrderOperator, subgraph: Any, identifier: Any, *operands: Any
    ) -> Any:
        for operand in operands:
            # A graph that is unpickled is traced symbolically.
            if isinstance(operand, Proxy):
                arguments = subgraph, identifier, *operands
                return operand.tracer.create_proxy("call_function", hop, arguments, {})
        # Decompositions and the tracer itself read Inductor's settings.
        with settings_in_force(subgraph):
            return dispatch(hop, subgraph, identifier, *operands)

    return call

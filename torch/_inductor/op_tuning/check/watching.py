"""Sees the ops that a function starts with, even if it cannot be traced to its end."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TYPE_CHECKING

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch.fx._analysis.errors import ignoring_foreign_errors
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import TorchDispatchMode

from ..ranks import group_among
from ..tracing import op_body, trace


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from ..call import Call


aten = torch.ops.aten
# The comparisons that tell -1 from every index.
_PADDING_TESTS = {
    aten.ge: 0,
    aten.lt: 0,
    aten.gt: -1,
    aten.le: -1,
    aten.eq: -1,
    aten.ne: -1,
}


@dataclass
class Observed:
    # The groups of its collectives, inside other ops too.
    groups: OrderedSet[str] = field(default_factory=OrderedSet)
    # The inputs in which it looks for -1.
    padded: OrderedSet[int] = field(default_factory=OrderedSet)


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, call: Call, inputs: Sequence[Any], seen: Observed) -> None:
        super().__init__()
        self.device, self.seen, self.entered = call.device, seen, OrderedSet([call.op])
        self.origins = {id(x): (x, position) for position, x in enumerate(inputs)}

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            boxed = next(x for x in args if isinstance(x, torch.ScriptObject))
            self.seen.groups.add(dist.ProcessGroup.unbox(boxed).group_name)
            return _unsent(op, args)
        self.seen.groups.update(filter(None, [group_among(op, args, kwargs)]))
        if op not in self.entered and (body := op_body(op, self.device)):
            self.entered.add(op)
            with ignoring_foreign_errors(), self:
                body(*args, **kwargs)
        result = op(*args, **kwargs)
        if origin := args and self.origins.get(id(args[0])):
            if op.is_view or op is aten._to_copy.default:
                self.origins[id(result)] = result, origin[1]
            elif len(args) == 2 and type(args[1]) is int:
                if _PADDING_TESTS.get(op.overloadpacket) == args[1]:
                    self.seen.padded.add(origin[1])
        return result


def _unsent(op: OpOverload, args: Sequence[Any]) -> Any:
    """Return what a plain collective does: maybe its first argument, and its finished work."""
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result([])
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()  # type: ignore[attr-defined]
    return (args[0], work) if len(op._schema.returns) == 2 else work


def watch(call: Call, functions: Sequence[Callable[[Sequence[Any]], Any]]) -> Observed:
    """Run each function on the call's inputs, and return what it was seen to do."""
    seen = Observed()
    for function in functions:

        def watched(inputs: Sequence[Any], function: Any = function) -> Any:
            with _Watcher(call, inputs, seen):
                return function(inputs)

        with ignoring_foreign_errors():
            trace(call, watched)
    return seen

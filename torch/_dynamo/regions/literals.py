"""The floats in a traced body that can be changed, or passed in, without tracing it again."""

from __future__ import annotations

import enum
import math
import operator
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._analysis.values import value_of


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node


# Each spelling of arithmetic: its operator, and whether it writes to its first operand.
ARITHMETIC: dict[object, tuple[Any, bool]] = {
    spelling: (function, in_place)
    for name, function, updating in (
        ("add", operator.add, operator.iadd),
        ("sub", operator.sub, operator.isub),
        ("mul", operator.mul, operator.imul),
        ("div", operator.truediv, operator.itruediv),
    )
    for in_place, spellings in (
        (False, (name, function, getattr(torch, name))),
        (True, (f"{name}_", updating)),
    )
    for spelling in spellings
}
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Role(enum.Enum):
    OPERAND = enum.auto()
    BERNOULLI_RATE = enum.auto()
    DROPOUT_RATE = enum.auto()

    def admits(self, value: float) -> bool:
        """Return whether the op takes its usual path for this value."""
        return math.isfinite(value) if self is Role.OPERAND else 0 < value < 1


class Literal(NamedTuple):
    node: Node
    key: int | str  # its position or keyword
    role: Role

    @property
    def value(self) -> float:
        arguments: Any = (
            self.node.args if isinstance(self.key, int) else self.node.kwargs
        )
        return arguments[self.key]

    @property
    def tensor(self) -> Node:
        return self.node.all_input_nodes[0]

    def assign(self, value: float) -> None:
        if isinstance(self.key, int):
            self.node.update_arg(self.key, value)
        else:
            self.node.update_kwarg(self.key, value)


def literals_of(body: GraphModule) -> list[Literal]:
    return list(filter(None, map(literal_in, body.graph.nodes)))


def literal_in(node: Node) -> Literal | None:
    if (
        node.op not in ("call_function", "call_method")
        or len(node.all_input_nodes) != 1
    ):
        return None
    arguments: dict[Any, Any] = {**dict(enumerate(node.args)), **node.kwargs}
    floats = [key for key, value in arguments.items() if type(value) is float]
    tensor = value_of(node.all_input_nodes[0])
    is_plain = type(tensor) is FakeTensor and tensor.layout == torch.strided
    if len(floats) != 1 or not is_plain or tensor.dtype not in _DTYPES:
        return None
    role = _role(node, arguments, floats[0])
    return (
        Literal(node, floats[0], role)
        if role and role.admits(arguments[floats[0]])
        else None
    )


def _role(node: Node, arguments: dict[Any, Any], key: int | str) -> Role | None:
    if node.target is torch.nn.functional.dropout and key in (1, "p"):
        trains = arguments.get(2, arguments.get("training", True))
        in_place = arguments.get(3, arguments.get("inplace", False))
        return Role.DROPOUT_RATE if trains is True and in_place is False else None
    if node.target == "bernoulli_" and len(arguments) == 2:
        return Role.BERNOULLI_RATE
    if len(node.args) == len(arguments) == 2 and node.target in list(ARITHMETIC):
        is_reflected = key == 0 and node.target in (
            operator.add,
            operator.sub,
            operator.mul,
        )
        return Role.OPERAND if key == 1 or is_reflected else None
    return None

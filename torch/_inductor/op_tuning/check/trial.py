"""Runs implementations eagerly on one set of inputs, to compare them with the op."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, TYPE_CHECKING

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._ordered_set import OrderedSet

from ...utils import clone_preserve_strides
from ..ranks import group_of
from .comparison import pieces


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from ..call import Call


aten = torch.ops.aten
_UNINITIALIZED = frozenset(
    [aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted]
)

Results = dict[str, torch.Tensor]


class _Evaluator(Interpreter):
    """Leaves the inputs alone, and keeps what those that are written to become in ``written``."""

    def __init__(
        self, gm: GraphModule, call: Call, wait_for_peers: Callable[[], None]
    ) -> None:
        super().__init__(gm)
        self.op, self.wait_for_peers = call.op, wait_for_peers
        self.extra_traceback = False
        inputs = gm.graph.find_nodes(op="placeholder")
        self.mutated = {inputs[position]: position for position in call.mutated}
        self.written: dict[int, torch.Tensor] = {}
        # A trace is functional but for its last copies, so a large cache need not be cloned first.
        self.is_functional = not any(
            node.op == "call_function"
            and node.is_impure(False)
            and not self._is_last_copy(node)
            for node in gm.graph.nodes
        )

    def _is_last_copy(self, node: Node) -> bool:
        is_copy = node.target is aten.copy_.default and node.args[0] in self.mutated
        return is_copy and all(n.op == "output" for n in node.users)

    def run_node(self, node: Node) -> Any:
        if node.target is self.op or group_of(node) is not None or _is_custom(node):
            self.wait_for_peers()
        if self.is_functional and self._is_last_copy(node):
            (target, value, *_), _ = self.fetch_args_kwargs_from_env(node)
            value = value.to(target.dtype).expand(target.shape)
            return self.written.setdefault(self.mutated[node.all_input_nodes[0]], value)
        value = super().run_node(node)
        if node in self.mutated and not self.is_functional:
            value = self.written[self.mutated[node]] = clone_preserve_strides(value)
        if getattr(node.target, "overloadpacket", None) in _UNINITIALIZED:
            # Recycled memory may still hold the previous candidate's right answer.
            value.fill_(math.nan if value.is_floating_point() else 1)
        return value


def _is_custom(node: Node) -> bool:
    """Return whether the node may hide a collective."""
    return getattr(node.target, "namespace", "aten") not in (
        "aten",
        "prims",
        "_c10d_functional",
    )


class Trial:
    """It is the traced graph that runs: a function can do things that tracing does not see."""

    def __init__(
        self,
        call: Call,
        the_op: GraphModule,
        inputs: Sequence[Any],
        wait: Callable[[], None],
    ) -> None:
        self.call, self.the_op, self.inputs = call, the_op, inputs
        self._written = {f"input {i} ({call.input_names[i]})": i for i in call.mutated}
        self.expected = self.evaluate(the_op, wait)
        self._rounding_sensitivity: dict[str, float] = {}

    def evaluate(
        self,
        gm: GraphModule,
        wait: Callable[[], None],
        inputs: Sequence[Any] | None = None,
    ) -> Results:
        evaluator, inputs = _Evaluator(gm, self.call, wait), inputs or self.inputs
        results = {
            f"output {index}": x for index, x in enumerate(evaluator.run(*inputs))
        }
        evaluator.env.clear()
        written = evaluator.written
        return results | {
            name: written.pop(i, inputs[i]) for name, i in self._written.items()
        }

    @cached_property
    def undefined_count(self) -> int:
        return sum(
            int(x.isnan().sum())
            for want in self.expected.values()
            for x in pieces(want)
        )

    def telling_results(self) -> OrderedSet[str]:
        """Return the results that hold more than zeros, NaNs and what was there before."""

        def tells(name: str, want: torch.Tensor) -> bool:
            if name not in self._written:
                return any(x.abs().nan_to_num(0, 0).any() for x in pieces(want))
            pairs = zip(
                pieces(want), pieces(self.inputs[self._written[name]]), strict=True
            )
            return any(((x != before) & x.isfinite()).any() for x, before in pairs)

        return OrderedSet(
            name for name, want in self.expected.items() if tells(name, want)
        )

    def rounding_sensitivity(self, name: str, step: float) -> float:
        """Return how far the op's own result moves when its inputs move by a relative step."""

        def shaken(x: Any) -> Any:
            if not (
                torch.is_tensor(x) and x.is_floating_point() and x.dtype.itemsize > 1
            ):
                return x
            copy = clone_preserve_strides(x)
            flat = copy.as_strided(
                [copy.untyped_storage().nbytes() // x.dtype.itemsize], [1]
            )
            flat.mul_(torch.empty_like(flat).uniform_(1 - 2 * step, 1 + 2 * step))
            return copy

        if not self._rounding_sensitivity:
            moved = self.evaluate(
                self.the_op, lambda: None, list(map(shaken, self.inputs))
            )
            for key, want in self.expected.items():
                pairs = zip(pieces(moved[key]), pieces(want), strict=True)
                gaps = [(a - b).abs().nan_to_num(0, 0) for a, b in pairs if a.numel()]
                self._rounding_sensitivity[key] = max(
                    (float(gap.max()) for gap in gaps), default=0.0
                )
        return self._rounding_sensitivity[name]

"""Runs implementations eagerly on made-up inputs, to compare them with the op."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from .call import Call, tensors_in
from .checking import Accuracy, default_tolerance
from .errors import Rejected
from .inputs import copy_with_layout, random_state
from .ranks import Ranks, group_of

aten = torch.ops.aten
_UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted}


class _Evaluator(Interpreter):
    def __init__(self, gm: GraphModule, call: Call, wait_for_peers: Callable[[], None]) -> None:
        super().__init__(gm)
        self.op, self.wait_for_peers = call.op, wait_for_peers
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        if node.target is self.op or group_of(node) is not None:
            self.wait_for_peers()
        value = super().run_node(node)
        if getattr(node.target, "overloadpacket", None) in _UNINITIALIZED:
            # Recycled memory may still hold the previous candidate's right answer.
            value.fill_(math.nan if value.is_floating_point() else 1)
        return value


class Trial:
    """It is the traced graph that runs: a function can do things that tracing does not see."""

    def __init__(self, call: Call, make_inputs: Callable[..., list[Any]]) -> None:
        self.call, self._make_inputs = call, make_inputs
        self.inputs: list[Any] = []
        self.expected: dict[str, torch.Tensor] = {}

    def run_the_op(
        self, gm: GraphModule, accuracy: Accuracy, ranks: Ranks, wait: Callable[[], None]
    ) -> None:
        self.inputs = self._make_inputs()
        before = random_state(self.call.device)
        self.expected = self._evaluate(gm, self.inputs, wait)
        if accuracy.check is True and random_state(self.call.device) != before:
            raise Rejected(
                "random",
                "it draws random numbers, so no candidate can be compared with it. "
                "Register it with check=False or a checker of your own",
            )
        # Negative inputs to a root or a logarithm would leave only NaN to compare.
        undefined = _count_undefined(self.expected)
        if undefined and not ranks.groups:
            inputs = self._make_inputs(positive=True)
            expected = self._evaluate(gm, inputs, wait)
            if _count_undefined(expected) < undefined:
                self.inputs, self.expected = inputs, expected

    def check(self, gm: GraphModule, accuracy: Accuracy, wait: Callable[[], None]) -> float | None:
        tolerance = default_tolerance(tensors_in([self.inputs, self.expected]))
        return accuracy.compare(self._evaluate(gm, self.inputs, wait), self.expected, tolerance)

    def _evaluate(
        self, gm: GraphModule, inputs: Sequence[Any], wait: Callable[[], None]
    ) -> dict[str, torch.Tensor]:
        call = self.call
        own = [copy_with_layout(x) if i in call.mutated else x for i, x in enumerate(inputs)]
        outputs = _Evaluator(gm, call, wait).run(*own)
        results = {f"output {index}": output for index, output in enumerate(outputs)}
        return results | {f"input {i} ({call.input_names[i]})": own[i] for i in call.mutated}


def _count_undefined(tensors: Mapping[str, torch.Tensor]) -> int:
    floats = [x for x in tensors.values() if x.is_floating_point()]
    return sum(int(x.float().isnan().sum()) for x in floats)

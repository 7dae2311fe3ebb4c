"""Checks the candidates of one call on several sets of inputs, one set at a time."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from torch.fx._analysis.values import tensors_in
from torch.utils._ordered_set import OrderedSet

from ..benchmark import Benchmark
from ..candidates import THE_OP
from ..errors import Rejected
from .comparison import Accuracy, Allowance, default_tolerance, typical_sizes
from .inputs import random_state
from .trial import Trial


if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import torch
    from torch.fx import GraphModule

    from ..call import Call
    from .cases import Case


class Examination:
    """The *main* case is judged strictly, and is the one to time.

    The others look for faults that it cannot show. They may be ill-conditioned, so a candidate is
    allowed as much there as the op itself moves when its inputs are rounded another way.
    """

    def __init__(
        self,
        call: Call,
        graphs: Mapping[str, GraphModule],
        accuracy: Accuracy,
        benchmark: Benchmark,
        body: GraphModule | None,
    ) -> None:
        self.call, self.graphs, self.accuracy, self.benchmark = (
            call,
            graphs,
            accuracy,
            benchmark,
        )
        nodes = (
            node for gm in (*graphs.values(), body) if gm for node in gm.graph.nodes
        )
        convolves = any("convolution" in str(node.target) for node in nodes)
        self._tolerance = default_tolerance(
            tensors_in([call.inputs, call.outputs]), convolves
        )
        self._typical: dict[str, float] = {}  # of each result, in the main case
        self._telling: OrderedSet[str] = OrderedSet()

    def run(self, mains: Sequence[Case], others: Sequence[Case]) -> Case:
        """Return the main case: of ``mains``, the first in whose results the fewest NaNs are.

        Raises ``Rejected`` if the op cannot be run, or compared with.
        """
        main, trial = self._main_trial(mains)
        if self.accuracy.check is not False:
            self._typical = {
                k: float(typical_sizes(x)[0]) for k, x in trial.expected.items()
            }
        self.benchmark.errors = self._check(trial, None)
        del trial
        for case in others:
            if case is not main and OrderedSet(self.benchmark.remaining) - OrderedSet(
                [THE_OP]
            ):
                if isinstance(found := self._run_the_op(case), Trial):
                    self._check(found, case.label)
                del found
        return main

    def blank_results(self) -> list[str]:
        """Return the results in which no case had anything to compare."""
        telling = OrderedSet[str]().union(*self.benchmark.ranks.gather(self._telling))
        return [name for name in self._typical if name not in telling]

    @property
    def results(self) -> list[str]:
        return list(self._typical)

    def _main_trial(self, mains: Sequence[Case]) -> tuple[Case, Trial]:
        best = self._run_the_op(mains[0])
        if isinstance(best, Rejected):
            raise best
        chosen, gather = mains[0], self.benchmark.ranks.gather
        fewest = sum(gather(best.undefined_count))
        # Negative inputs to a root or a logarithm would leave only NaN to compare.
        for case in mains[1:]:
            if fewest and isinstance(trial := self._run_the_op(case), Trial):
                if (count := sum(gather(trial.undefined_count))) < fewest:
                    chosen, best, fewest = case, trial, count
        return chosen, best

    def _run_the_op(self, case: Case) -> Trial | Rejected:
        alone = Benchmark(self.benchmark.title, [THE_OP], self.benchmark.ranks)

        def run(_: str) -> Trial:
            inputs = case.make_inputs()
            before = random_state(self.call.device)
            trial = Trial(self.call, self.graphs[THE_OP], inputs, alone.wait_for_peers)
            if self.accuracy.check is True and random_state(self.call.device) != before:
                raise Rejected(
                    "random",
                    "it draws random numbers, so no candidate can be compared with it. "
                    "Register it with check=False or a checker of your own",
                )
            return trial

        return (
            alone.stage("running", "raises", run).get(THE_OP) or alone.rejected[THE_OP]
        )

    def _check(self, trial: Trial, label: str | None) -> dict[str, float | None]:
        def error_of(name: str) -> float | None:
            if name == THE_OP:
                return None
            results = trial.evaluate(self.graphs[name], self.benchmark.wait_for_peers)
            if self.accuracy.check is False:
                return None
            errors = [
                self._compare(trial, key, got, label) for key, got in results.items()
            ]
            return max(errors, default=0.0)

        if self._telling != self._typical.keys():
            self._telling |= trial.telling_results()
        return self.benchmark.stage("checking", "raises", error_of)

    def _compare(
        self, trial: Trial, name: str, got: torch.Tensor, label: str | None
    ) -> float:
        want, allow = trial.expected[name], Allowance(self._tolerance)
        if label is None:
            return self.accuracy.compare(name, got, want, allow)
        is_rounded = want.is_complex() or (
            want.is_floating_point() and want.dtype.itemsize > 1
        )
        floor = self._tolerance * self._typical[name] if is_rounded else 0.0
        allow = Allowance(self._tolerance, floor, matches_undefined=False)
        try:
            return self.accuracy.compare(name, got, want, allow)
        except Rejected:
            slack = floor + 4 * trial.rounding_sensitivity(name, self._tolerance / 4)
        allow = dataclasses.replace(allow, slack=slack)
        return self.accuracy.compare(f"{label}, {name}", got, want, allow)

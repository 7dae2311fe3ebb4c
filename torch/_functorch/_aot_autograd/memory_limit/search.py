"""Compiles plans until one is seen to fit. See Note [A memory limit]."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import logging
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config, partitioners
from torch._higher_order_ops.regions.graphs import direct_calls, identifier_of
from torch._higher_order_ops.regions.info import region_info
from torch._inductor import decisions
from torch._inductor.memory_trace.dry_run import (
    CannotDryRun,
    Compiled,
    device_of,
    Program,
    saved_positions,
    Usage,
)
from torch.fx import Graph, GraphModule
from torch.fx._analysis.values import graphs_in, inputs_of, tensors_in, value_of

from ..regions.planned_calls import (
    copy_with_subgraphs,
    forget_plans,
    Halves,
    plan_calls,
    planned_call,
    PlannedCall,
)
from ..regions.repartition import Repartitioner
from .estimate import Estimate, estimate_step
from .limit import MemoryLimitError, reserve_in_bytes
from .needs import Need
from .plans import Body, Budget, Outline, Plan, Planner
from .repeating import may_draw, may_repeat
from .report import describe_excess, record_of
from .segments import save_segment_borders
from .sizes import Sizes


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..schemas import AOTGraphCapture, AOTState

log = logging.getLogger(__name__)

_AIM = 0.985  # of the limit, since an estimate that is too low costs another compile
_MOST_CORRECTIONS = 3
_WORTH_COMPILING_AGAIN = 0.98  # of the work
_AIM_WITH_OPEN_SIZES = 0.8  # since a batch that outgrows the plan gets the slowest one


class _PlanAgain(BaseException):
    """Ends an attempt. No handler for a compiler's errors may take it for one."""


class Search:
    """One graph's way through AOTAutograd's second stage, as often as it takes."""

    def __init__(
        self, limit: int, stage: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        from torch._inductor.compile_fx import partition_fn

        self.limit, self.stage = limit, stage
        self.room = limit - reserve_in_bytes()  # only the limit must be met
        self.arguments = inspect.signature(stage).bind(*args, **kwargs).arguments
        self.capture: AOTGraphCapture = self.arguments["aot_graph_capture"]
        self.partition = self.arguments["partition_fn"]
        partitioner = getattr(self.partition, "func", self.partition)
        self.is_inductor = partitioner is partition_fn
        self.takes_budgets = (
            torch._inductor.config.custom_partitioner_fn is None
            if self.is_inductor
            else partitioner is partitioners.min_cut_rematerialization_partition
        )
        self.sizes = Sizes.of(self.capture.graph_module)
        self.plan: Plan | None = None
        self.calls: list[PlannedCall] = []
        self.usages: dict[Plan, Usage] = {}

    def run(self) -> Any:
        if not self.arguments["aot_state"].needs_autograd:
            return self.stage(
                **self.arguments | {"inference_compiler": self._compile_inference}
            )
        while True:
            with contextlib.suppress(_PlanAgain), decisions.withdrawn_on_failure():
                return self._attempt()

    def _attempt(self) -> Any:
        state: AOTState = self.arguments["aot_state"]
        self.metadata = copy.copy(state.fw_metadata)
        self.metadata.dynamic_saved_tensors_idxs = dict(
            self.metadata.dynamic_saved_tensors_idxs
        )
        eager_backward = dataclasses.replace(
            state.aot_config, force_non_lazy_backward_lowering=True
        )
        joint = copy_with_subgraphs(self.capture.graph_module)
        self.calls = plan_calls(joint, self.plan.calls if self.plan else (), self.calls)

        def partition(*args: Any, **kwargs: Any) -> Halves:
            return self._partition(*args, **kwargs)

        partition.for_regions = self.partition  # type: ignore[attr-defined]
        own = {
            "aot_state": dataclasses.replace(
                state, fw_metadata=self.metadata, aot_config=eager_backward
            ),
            "aot_graph_capture": dataclasses.replace(self.capture, graph_module=joint),
            "partition_fn": partition,
            "fw_compiler": self._compile_forward,
            "bw_compiler": self._compile_backward,
        }
        return self.stage(**self.arguments | own)

    def _partition(self, joint: GraphModule, *args: Any, **kwargs: Any) -> Halves:
        partition = Repartitioner(self.partition)

        @functools.cache
        def halves(budget: Budget) -> Halves:
            duplicate = copy_with_subgraphs(joint)
            if budget is None:
                return partition(duplicate, *args, **kwargs)
            usual = halves(None)

            def mark(gm: GraphModule) -> None:
                _save_borders(gm, usual, kwargs["num_fwd_outputs"], self.sizes)

            with config.patch(activation_memory_budget=budget):
                return partition(duplicate, *args, mark=mark, **kwargs)

        if self.plan is None:
            bodies = {call.body: self._body(call) for call in self.calls if call.halves}

            def outline(budget: float | None) -> Any:
                return self._outline(*halves(budget))

            self.planner = Planner(
                [bodies[c.body] for c in self.calls], outline, self.takes_budgets
            )
            self.plan = self._choose()
            if any(budget is not None for budget in self.plan.calls):
                raise _PlanAgain
        forward, backward = map(copy_with_subgraphs, halves(self.plan.graph))
        forget_plans(forward, backward)
        self.halves = halves(self.plan.graph)
        return forward, backward

    def _choose(self, error: int = 0) -> Plan:
        """``error`` is how much more a compiled plan needed than was estimated."""
        if self.planner.usual.peak + error <= self.room:
            return self.planner.usual
        aim = _AIM_WITH_OPEN_SIZES if self.sizes.open_ended else _AIM
        return self.planner.within(int(self.room * aim) - error)

    def _body(self, call: PlannedCall) -> Body:
        usual, partition = call.halves, call.partition
        if usual is None:
            raise AssertionError("expected usual to be set")
        columns = zip(
            *(c.operands for c in self.calls if c.body == call.body), strict=True
        )
        shared = {
            i for i, names in enumerate(columns) if len(set(names)) == 1 < len(names)
        }
        own = (
            set(range(len(call.operands)))
            - shared
            - set(region_info(usual[0]).static_inputs)
        )

        def estimate(budget: Budget) -> Estimate:
            halves = usual if budget is None or partition is None else partition(budget)
            return estimate_step(
                *halves,
                self.sizes,
                fuses=self.is_inductor,
                own_inputs=own,
                shared_inputs=shared,
            )

        return Body(estimate, is_free=self.takes_budgets and partition is not None)

    def _outline(self, forward: GraphModule, backward: GraphModule) -> Outline:
        estimate = estimate_step(forward, backward, self.sizes, fuses=self.is_inductor)
        spans = [
            (
                label.number,
                identifier_of(call).startswith("partitioned_bw"),
                estimate.spans[call],
            )
            for call in (*direct_calls(forward), *direct_calls(backward))
            if (label := planned_call(call))
        ]
        return Outline(estimate, spans)

    def _compile_forward(self, gm: GraphModule, inputs: list[Any]) -> Any:
        examples = list(inputs)
        self.compiled = [(self.arguments["fw_compiler"](gm, inputs), examples)]
        return self.compiled[0][0]

    def _compile_backward(self, gm: GraphModule, inputs: list[Any]) -> Any:
        compiler = self.arguments.get("bw_compiler") or self.arguments["fw_compiler"]
        examples = list(inputs)
        self.compiled.append((compiler(gm, inputs), examples))
        if self.plan is None:
            raise AssertionError("expected self.plan to be set")
        usage, basis = self._usage()
        self.usages[self.plan] = usage
        log.debug("%s needs %d bytes", self.plan, usage.peak)
        if (better := self._next_plan(self.plan, usage)) != self.plan:
            self.plan = better
            raise _PlanAgain
        self.metadata.memory_plan = self._need(self.plan, usage, basis)  # type: ignore[attr-defined]
        return self.compiled[1][0]

    def _compile_inference(self, gm: GraphModule, inputs: list[Any]) -> Any:
        """There is nothing to choose, so the one plan must fit."""
        compiler = (
            self.arguments.get("inference_compiler") or self.arguments["fw_compiler"]
        )
        (nothing := Graph()).output(())
        self.halves, examples = (
            (copy_with_subgraphs(gm), GraphModule({}, nothing)),
            list(inputs),
        )
        self.metadata, self.room = self.arguments["aot_state"].fw_metadata, 0
        self.compiled = [(compiler(gm, inputs), examples)]
        usage, basis = self._usage()
        if usage.peak > self.limit:
            raise MemoryLimitError(describe_excess(self.limit, usage), usage.peak)
        self.metadata.memory_plan = self._need(
            Plan(None, (), usage.peak, 0), usage, basis
        )  # type: ignore[attr-defined]
        return self.compiled[0][0]

    def _program(self, size: Callable[[Any], Any]) -> Program:
        halves = [Compiled.of(code, inputs, size) for code, inputs in self.compiled]
        return Program(halves, saved_positions(*self.halves))

    def _usage(self) -> tuple[Usage, str]:
        try:
            return self._program(
                self.sizes
            ).dry_run(), "from a dry run of the generated code"
        except CannotDryRun as cause:
            estimate = estimate_step(*self.halves, self.sizes, fuses=False)
            usage = Usage(estimate.levels, estimate.backward_from, [], None)
            return usage, f"from the graph, as if nothing were fused, since {cause}"

    def _need(self, plan: Plan, usage: Usage, basis: str) -> Need:
        state, forward, trains = (
            self.arguments["aot_state"],
            self.halves[0],
            len(self.compiled) == 2,
        )
        places = self.sizes.leave_open(state.flat_args)
        size = functools.partial(self.sizes.kept_open, symbols=places)
        graphs = (
            [graph for half in self.halves for graph in graphs_in(half)]
            if places
            else []
        )
        tensors = tensors_in(
            [value_of(node) for gm in graphs for node in gm.graph.nodes]
        )
        return Need(
            record_of(self.limit, plan, usage, basis, forward, self.sizes, trains),
            device_of(tensors_in([*map(value_of, forward.graph.nodes)])),
            places,
            peaks={tuple(self.sizes.values[symbol] for symbol in places): usage.peak},
            program=self._program(size)
            if places and usage.working is not None
            else None,
            working=usage.working,
            counts=list({size(x.numel()) for x in tensors}),
            trains=trains,
            is_usual=not trains or plan == self.planner.usual,
            is_least=usage.peak > self.room,
            repeats=trains and may_repeat(forward, self.metadata),
            draws=may_draw(forward),
        )

    def _next_plan(self, plan: Plan, usage: Usage) -> Plan:
        """Return the plan to compile next, or this one if it is to be kept."""
        may_correct = len(self.usages) <= _MOST_CORRECTIONS
        if may_correct and (usage.peak > self.room or plan != self.planner.usual):
            corrected = self._choose(error=usage.peak - plan.peak)
            gains = (
                usage.peak > self.room
                or corrected.work < plan.work * _WORTH_COMPILING_AGAIN
            )
            if gains and corrected not in self.usages:
                return corrected
        if fitting := [
            tried for tried, seen in self.usages.items() if seen.peak <= self.room
        ]:
            return min(fitting, key=lambda tried: (tried.work, tried != plan))
        if (smallest := self.planner.smallest) not in self.usages:
            return smallest
        least = min(
            self.usages, key=lambda tried: (self.usages[tried].peak, tried != plan)
        )
        if (seen := self.usages[least]).peak > self.limit:
            raise MemoryLimitError(describe_excess(self.limit, seen), seen.peak)
        return least


def _save_borders(
    joint: GraphModule, usual: Halves, num_fwd_outputs: int, sizes: Sizes
) -> None:
    """Regions are borders already, since their results are always saved."""
    if not direct_calls(joint):
        required = partitioners.classify_nodes(
            joint, [], num_fwd_outputs
        ).required_fw_nodes
        saved = {node.name for node in inputs_of(usual[1])}
        save_segment_borders(list(required), saved, sizes)

"""Checks and times a problem's candidates, apart from the program's own tensors and random state."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import replace
from functools import cache, partial
from typing import Any, TYPE_CHECKING

import torch
import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx._analysis.made_up_inputs import private_random_state
from torch.utils._ordered_set import OrderedSet

from .. import compat
from ..virtualized import V
from .benchmark import Benchmark, Outcome, PASSED
from .candidates import LEFT_OUT, THE_OP
from .check import shrinking
from .check.cases import Case, FurtherCases, main_cases, MakeInputs
from .check.examination import Examination
from .check.inputs import make_inputs
from .check.integer_ranges import integer_ranges, is_integer
from .errors import NoValidCandidate, Rejected, warn
from .ranks import ALONE
from .store.results import Result, TuningKey
from .timing import probes, samplers
from .timing.building import building_ahead
from .timing.probes import FusionContext, Probe


if TYPE_CHECKING:
    from .problem import Problem
    from .sizes import Point


log = logging.getLogger(__name__)


def measure(
    problem: Problem, key: TuningKey, point: Point, is_timed: bool = True
) -> Result:
    problem = _stand_in(problem, point)
    mains, others = _cases(problem, point)
    with _sandbox(problem):
        benchmark = Benchmark(problem.name, list(problem.traced), problem.ranks)
        with _building_ahead(problem, mains[0]):
            context, generated = _generate(problem, benchmark)
        with _dispatching_as_at_run_time(problem):
            try:
                main = _check(problem, benchmark, mains, others)
                if is_timed and benchmark.remaining != [THE_OP]:
                    _race(problem, benchmark, generated, main, context, point)
            except _setbacks(problem) as cause:
                return _untuned(problem, key, Rejected.because("raises", cause))
            return _conclude(problem, key, benchmark)


def still_passes(problem: Problem, winner: str, point: Point) -> bool:
    problem = _stand_in(problem, point)
    benchmark = Benchmark(problem.name, [winner, THE_OP], problem.ranks)
    cases = _cases(problem, point)
    try:
        with _sandbox(problem), _dispatching_as_at_run_time(problem):
            _examination(problem, benchmark).run(*cases)
    except _setbacks(problem):
        return False
    return winner not in benchmark.rejected


def _setbacks(problem: Problem) -> tuple[type[Exception], ...]:
    """Return the errors that leave a call untuned. One rank cannot give up alone."""
    return (Rejected, torch.OutOfMemoryError) if problem.ranks == ALONE else (Rejected,)


def _stand_in(problem: Problem, point: Point) -> Problem:
    """Return the problem to check and time: this one, except for an op on a large pool."""
    if problem.reference or problem.ranks != ALONE:  # matched code holds its sizes
        return problem
    if not (found := shrinking.smaller_call(problem.call, point)):
        return problem
    call, size = found
    log.info("Tuning %s as %s", problem.name, point.describe(call))
    generators = shrinking.with_indices_below(size, problem.registration.input_gen_fns)
    smaller = replace(
        problem,
        registration=replace(problem.registration, input_gen_fns=generators),
        call=call,
        offer=lambda _: problem.candidates,
        context=lambda: None,
    )
    smaller.traced.update(
        {n: t for n, t in problem.traced.items() if isinstance(t, Rejected)}
    )
    return smaller


def _cases(problem: Problem, point: Point) -> tuple[list[Case], list[Case]]:
    """Return those that may be the main one, and the others. This traces, so it needs no sandbox."""

    def maker_at(at: Point, warns: bool = False) -> MakeInputs:
        return partial(_make_inputs, problem, at, _integer_ranges(problem, at, warns))

    mains, accuracy = main_cases(maker_at(point, True)), problem.registration.accuracy
    # The built-in kernels have tests of their own, and each case adds to a cold start.
    if (
        accuracy.check is not True
        or problem.ranks != ALONE
        or problem.registration.builtin
    ):
        return mains, []
    further = FurtherCases(
        problem.call,
        problem.context(),
        problem.generators,
        problem.graphs,
        problem.body,
        problem.run_body,
        maker_at,
    )
    return mains, [mains[0], *further.at(point, keeps_scale=accuracy.atol is not None)]


def _make_inputs(
    problem: Problem, point: Point, ranges: dict[int, range], **options: Any
) -> list[Any]:
    if problem.reference:
        shrinking.check_room(problem.call, point)
    inputs = make_inputs(problem.call, point, problem.generators, ranges, **options)
    if (builtin := problem.registration.builtin) and problem.named:
        builtin.prepare_inputs(problem.named(inputs))
    return inputs


def _integer_ranges(problem: Problem, point: Point, warns: bool) -> dict[int, range]:
    if problem.registration.builtin or not any(map(is_integer, problem.call.inputs)):
        return {}
    ranges, blind = integer_ranges(problem.call, problem.body, problem.graphs, point)
    blind = [name for name in dict.fromkeys(blind) if name not in problem.generators]
    if blind and warns and problem.registration.accuracy.check:
        warn(
            f"{problem.name} is checked with only zeros in {', '.join(blind)}, "
            "because no other value is known to be in range. Give it some with input_gen_fns."
        )
    return ranges


def _examination(problem: Problem, benchmark: Benchmark) -> Examination:
    names = *benchmark.remaining, THE_OP
    graphs = {name: problem.implementation(name).gm for name in names}
    accuracy = problem.registration.accuracy
    return Examination(problem.call, graphs, accuracy, benchmark, problem.body)


def _generate(
    problem: Problem, benchmark: Benchmark
) -> tuple[FusionContext, dict[str, Probe]]:
    if len(OrderedSet(map(tuple, problem.ranks.gather(list(problem.traced))))) > 1:
        raise NoValidCandidate(
            f"{problem.name} has other candidates on other ranks. Register the same ones."
        )
    traced = benchmark.stage("tracing", "cannot be traced", problem.implementation)
    if (node := problem.context()) is None:
        context = FusionContext.alone(problem.call)
    else:
        context = FusionContext.around(problem.call, node, problem.generators)
    return context, benchmark.stage(
        "generating", "does not compile", lambda n: Probe.generate(context, traced[n])
    )


def _building_ahead(
    problem: Problem, case: Case
) -> contextlib.AbstractContextManager[None]:
    """Builds are most of a built-in's tuning. What fails here is left for the check to report."""
    if not problem.registration.builtin or problem.has_backward or V.aot_compilation:
        return contextlib.nullcontext()
    own = Benchmark(problem.name, [name for name in problem.traced if name != THE_OP])

    def launch() -> None:
        inputs = cache(case.make_inputs)
        with _dispatching_as_at_run_time(problem):
            own.stage(
                "building", "raises", lambda n: problem.implementation(n).gm(*inputs())
            )

    return building_ahead(launch)


def _check(
    problem: Problem, benchmark: Benchmark, mains: list[Case], others: list[Case]
) -> Case:
    """Return the case to time. Raises ``Rejected`` if the op cannot be tuned."""
    examination = _examination(problem, benchmark)
    main = examination.run(mains, others)
    if problem.registration.accuracy.check is True and (
        blank := examination.blank_results()
    ):
        where = ", ".join(blank)
        cause = (
            f"on all inputs that were tried, {where} has only zeros, NaNs or old values"
        )
        if len(blank) == len(examination.results) and problem.includes_fallback:
            raise Rejected("not checked", cause)
        problem.warn(
            f"{problem.name} is not fully checked: {cause}. Give it input_gen_fns."
        )
    if not problem.includes_fallback:
        benchmark.rejected[THE_OP] = Rejected(LEFT_OUT, "include_fallback is False")
    return main


def _race(
    problem: Problem,
    benchmark: Benchmark,
    generated: dict[str, Probe],
    main: Case,
    context: FusionContext,
    point: Point,
) -> None:
    inputs, device = main.make_inputs(), problem.call.device
    values = context.values(inputs, point)
    remaining = {name: generated[name] for name in benchmark.remaining}
    loading = probes.start_loading(remaining, device)
    compiled = benchmark.stage("compiling", "does not compile", lambda n: loading[n]())
    written = [inputs[position] for position in problem.call.mutated]
    turns = probes.cold_turns(values, values, device)
    runs = {name: probes.bound(run, turns, written) for name, run in compiled.items()}

    def sampler(name: str) -> samplers.Sampler:
        if not problem.is_timed_by_replay:
            return samplers.launch_sampler(runs[name], device, problem.ranks)
        asked = problem.registration.benchmark_with_cudagraphs
        timer = compat.stock_replay_timer() if asked else None
        return samplers.replay_sampler(runs[name], timer, len(turns))

    benchmark.race(benchmark.stage("timing", "raises", sampler))
    if (
        device.type == "cuda"
        and not problem.is_timed_by_replay
        and problem.ranks == ALONE
    ):
        benchmark.race_leaders_on_device(
            lambda name: samplers.queued_sampler(runs[name])
        )


def _conclude(problem: Problem, key: TuningKey, benchmark: Benchmark) -> Result:
    dropped = [
        f"{candidate} ({rejected.verdict}): {rejected.reason}"
        for candidate, rejected in benchmark.rejected.items()
        if rejected.verdict != LEFT_OUT
    ]
    winner = benchmark.winner(THE_OP, problem.registration.min_speedup_threshold)
    if winner == THE_OP and (slowdown := problem.registration.allowed_slowdown):
        winner = benchmark.runner_up(THE_OP, slowdown) or THE_OP
    if winner is None and not problem.includes_fallback:
        raise NoValidCandidate(
            f"No valid choices for {problem.name}. " + "; ".join(dropped)
        )
    for text in dropped:
        problem.warn(f"{problem.name}({key.arguments}) drops {text}.")
    if winner is None:
        winner = THE_OP
        del benchmark.rejected[THE_OP]
    return Result(key, winner, tuple(benchmark.outcomes()))


def _untuned(problem: Problem, key: TuningKey, cause: Rejected) -> Result:
    message = f"{problem.name} cannot be tuned: {cause.reason}."
    if cause.verdict not in ("random", "out of memory"):
        message += " Give it valid inputs with input_gen_fns."
    if not problem.includes_fallback:
        raise NoValidCandidate(message)
    problem.warn(f"{message} The op itself is used.")
    untried = [
        Outcome(c.name, cause.verdict, "the op cannot be tuned")
        for c in problem.candidates
    ]
    return Result(key, THE_OP, (*untried, Outcome(THE_OP, PASSED, cause.reason)))


def _dispatching_as_at_run_time(problem: Problem) -> contextlib.ExitStack:
    """Turn off the Python kernels that tracing uses.

    They slow each launch, and hold the GIL, which ``Ranks.gather`` must not.
    """
    stack = contextlib.ExitStack()
    stack.enter_context(no_python_dispatcher())
    if problem.ranks != ALONE:
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
    return stack


def _sandbox(problem: Problem) -> contextlib.ExitStack:
    stack, device = contextlib.ExitStack(), problem.call.device
    if device.type != "cpu":
        stack.enter_context(torch.get_device_module(device).device(device))
    # On equal inputs, x * world_size would pass for an all-reduce.
    seeded = private_random_state(
        device, 0 if problem.ranks == ALONE else dist.get_rank()
    )
    for context in (unset_fake_temporarily(), torch.no_grad(), seeded):
        stack.enter_context(context)
    return stack

"""Chooses the implementation of one call: recall it, or check, time and remember."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node

from .. import compat, config
from ..fingerprint import NotFingerprintable, fingerprint
from . import probes, timing
from .call import Call
from .candidates import LEFT_OUT, THE_OP, Candidate
from .contest import PASSED, Contest, Outcome
from .errors import NoValidCandidate, Rejected, ResultNotStored, warn
from .inputs import make_inputs, private_random_state
from .integer_ranges import integer_ranges, is_integer
from .options import Registration, tensor_argument_names
from .probes import Neighbourhood, Probe
from .ranks import ALONE, Ranks, has_peers
from .results import Question, Result
from .sizes import Point
from .store import Store, device_name, versions
from .tracing import Implementation, op_body, op_fingerprint
from .trial import Trial
from .triton_launches import with_traceable_launches


@dataclass(frozen=True)
class Choice:
    implementation: Implementation
    basis: str
    outcomes: Sequence[Outcome]


@dataclass(frozen=True)
class Tuner:
    registration: Registration
    call: Call
    candidates: Sequence[Candidate]
    node: Node | None  # the call in its graph, if it can fuse with its neighbours there
    first_function: Any  # whose parameter names input_gen_fns may use
    in_cuda_graph: bool

    def choose(self, point: Point) -> Choice:
        if self.registration.include_fallback and all(c.unsupported for c in self.candidates):
            outcomes = [Outcome(c.name, LEFT_OUT, c.unsupported) for c in self.candidates]
            outcomes.append(Outcome(THE_OP, PASSED))
            return Choice(self._implementation(THE_OP), "no candidate supports it", outcomes)
        forced = config.test_configs.force_custom_op_decomposition
        if forced is not None:
            return self._forced(forced)
        question, store = self._question(point), Store.current()
        stored = store.get(question)
        if stored is not None and not isinstance(self.traced.get(stored.winner), Implementation):
            stored = None
        winners = self.ranks.gather(stored and stored.winner)
        if stored is not None and len(set(winners)) == 1:
            return self._choice(stored, "stored")
        if config.custom_op_tuning_stored_only:
            raise ResultNotStored(
                f"No stored result for {question.op}({question.arguments}), timed by "
                f"{question.timing} on {question.device} with {question.versions} and these "
                f"candidates, in {store.directory}. Tune it and import the results, or turn "
                "custom_op_tuning_stored_only off."
            )
        ranges = self._integer_ranges(point)  # from traces, so not in the sandbox
        trial = Trial(self.call, partial(self._make_inputs, point, ranges))
        with self._sandbox():
            result = self._tune(question, point, trial)
        if any(outcome.verdict == "out of memory" for outcome in result.candidates):
            return self._choice(result, "tuned")  # which may not happen next time
        # The ranks agree on this result, which an older one on some of them must not undo.
        return self._choice(store.add(result, replace=self.ranks != ALONE), "tuned")

    @cached_property
    def traced(self) -> dict[str, Implementation | Rejected]:
        traced = {candidate.name: candidate.implement(self.call) for candidate in self.candidates}
        return traced | {THE_OP: self._the_op()}

    def _the_op(self) -> Implementation | Rejected:
        return Candidate(THE_OP, run=None).implement(self.call)

    def _make_inputs(self, point: Point, ranges: dict[int, range], **options: bool) -> list[Any]:
        return make_inputs(self.call, point, self._generators, ranges, **options)

    @cached_property
    def ranks(self) -> Ranks:
        if not has_peers():
            return ALONE
        # The body shows the collectives even on a rank where no candidate can be traced.
        return Ranks.taking_part_in(filter(None, [*self._graphs, self._body]))

    @property
    def _graphs(self) -> list[GraphModule]:
        return [t.gm for t in self.traced.values() if isinstance(t, Implementation)]

    @cached_property
    def _body(self) -> GraphModule | None:
        if (body := op_body(self.call.op)) is None:
            return None
        probe = Candidate("", partial(self.call.invoke, with_traceable_launches(body), {}))
        traced = probe.implement(self.call)
        return traced.gm if isinstance(traced, Implementation) else None

    def _integer_ranges(self, point: Point) -> dict[int, range]:
        if not any(map(is_integer, self.call.inputs)):
            return {}
        ranges, blind = integer_ranges(self.call, self._body, self._graphs, point)
        blind = [name for name in dict.fromkeys(blind) if name not in self._generators]
        if blind and self.registration.accuracy.check:
            warn(
                f"{self.registration.name} is checked with only zeros in {', '.join(blind)}, "
                "because no other value is known to be in range. Give it some with input_gen_fns."
            )
        return ranges

    @cached_property
    def replayed(self) -> bool:
        wanted = self.in_cuda_graph or self.registration.benchmark_with_cudagraphs
        return wanted and self.call.device.type == "cuda" and self.ranks == ALONE

    def _tune(self, question: Question, point: Point, trial: Trial) -> Result:
        registration = self.registration
        if len({tuple(names) for names in self.ranks.gather(list(self.traced))}) > 1:
            raise NoValidCandidate(
                f"{registration.name} has other candidates on other ranks. Register the same ones."
            )
        contest = Contest(registration.name, list(self.traced), self.ranks)
        implementations = contest.stage("tracing", "cannot be traced", self._implementation)
        if self.node is None:
            around = Neighbourhood.alone(self.call)
        else:
            around = Neighbourhood.around(self.call, self.node, self._generators)
        generated = contest.stage(
            "generating", "does not compile", lambda n: Probe.generate(around, implementations[n])
        )
        with self._dispatching_as_at_run_time():
            if cause := self._run_the_op(trial):
                return self._untuned(question, cause)
            self._check(contest, trial, implementations)
            if contest.remaining != [THE_OP]:
                self._race(contest, generated, trial, around.values(trial.inputs, point))
            return self._conclude(question, contest)

    def _run_the_op(self, trial: Trial) -> Rejected | None:
        alone = Contest(self.registration.name, [THE_OP], self.ranks)
        gm, accuracy = self._implementation(THE_OP).gm, self.registration.accuracy
        run = partial(trial.run_the_op, gm, accuracy, self.ranks, alone.wait_for_peers)
        alone.stage("running", "raises", lambda _: run())
        return alone.rejected.get(THE_OP)

    def _check(self, contest: Contest, trial: Trial, traced: dict[str, Implementation]) -> None:
        def error_of(name: str) -> float | None:
            if name == THE_OP:
                return None
            return trial.check(traced[name].gm, self.registration.accuracy, contest.wait_for_peers)

        contest.errors = contest.stage("checking", "raises", error_of)
        if not self.registration.include_fallback:
            contest.rejected[THE_OP] = Rejected(LEFT_OUT, "include_fallback is False")

    def _race(
        self, contest: Contest, generated: dict[str, Probe], trial: Trial, values: list[Any]
    ) -> None:
        remaining = {name: generated[name] for name in contest.remaining}
        loading = probes.start_loading(remaining, self.call.device)
        compiled = contest.stage("compiling", "does not compile", lambda name: loading[name]())
        written = [trial.inputs[position] for position in self.call.mutated]
        sampler = self._samplers(values, written)
        contest.race(contest.stage("timing", "raises", lambda name: sampler(compiled[name])))

    def _samplers(
        self, values: list[Any], written: list[Any]
    ) -> Callable[[Callable[[list[Any]], object]], timing.Sampler]:
        """Return a function that makes the sampler for a compiled probe."""
        return lambda compiled: self._sampler(probes.bound(compiled, values, written))

    def _implementation(self, name: str) -> Implementation:
        if isinstance(traced := self.traced[name], Rejected):
            raise traced
        return traced

    @cached_property
    def _generators(self) -> dict[str, Any]:
        names, generators = tensor_argument_names(self.call.op, self.first_function), {}
        for name, generator in self.registration.input_gen_fns.items():
            if name in names:
                generators[names[name]] = generator
            else:
                warn(
                    f"Unknown argument name {name!r} in input_gen_fns of {self.registration.name}. "
                    f"The tensor arguments are {', '.join(names)}."
                )
        return generators

    def _sampler(self, run: timing.Run, period: int = 1) -> timing.Sampler:
        if not self.replayed:
            return timing.launch_sampler(run, self.call.device, self.ranks)
        asked = self.registration.benchmark_with_cudagraphs
        return timing.replay_sampler(run, compat.stock_replay_timer() if asked else None, period)

    def _conclude(self, question: Question, contest: Contest) -> Result:
        name = self.registration.name
        dropped = [
            f"{candidate} ({rejected.verdict}): {rejected.reason}"
            for candidate, rejected in contest.rejected.items()
            if rejected.verdict != LEFT_OUT
        ]
        winner = contest.winner(THE_OP, self.registration.min_speedup_threshold)
        if winner is None and not self.registration.include_fallback:
            raise NoValidCandidate(f"No valid choices for {name}. " + "; ".join(dropped))
        for text in dropped:
            warn(f"{name}({question.arguments}) drops {text}.")
        if winner is None:
            winner = THE_OP
            del contest.rejected[THE_OP]
        return Result(question, winner, tuple(contest.outcomes()))

    def _untuned(self, question: Question, cause: Rejected) -> Result:
        hint = "" if cause.verdict == "random" else ". Give it valid inputs with input_gen_fns"
        message = f"{self.registration.name} cannot be tuned: {cause.reason}{hint}."
        if not self.registration.include_fallback:
            raise NoValidCandidate(message)
        warn(f"{message} The op itself is used.")
        untried = [
            Outcome(c.name, cause.verdict, "the op cannot be tuned") for c in self.candidates
        ]
        return Result(question, THE_OP, (*untried, Outcome(THE_OP, PASSED, cause.reason)))

    def _forced(self, decomposition: bool) -> Choice:
        usable = [t for t in self.traced.values() if isinstance(t, Implementation)]
        chosen = usable[0 if decomposition else -1]
        return Choice(chosen, "forced by test_configs", [Outcome(chosen.name, PASSED)])

    def _choice(self, result: Result, how: str) -> Choice:
        basis = f"{how}, timed by {result.question.timing}"
        return Choice(self._implementation(result.winner), basis, result.candidates)

    def _question(self, point: Point) -> Question:
        registration, device = self.registration, self.call.device
        options = (
            *vars(registration.accuracy).values(),
            registration.min_speedup_threshold,
            registration.include_fallback,
            torch.backends.cuda.matmul.fp32_precision == "tf32",
            config.max_autotune or config.max_autotune_gemm,
        )
        try:
            settings = fingerprint(options)
        except NotFingerprintable:
            settings = fingerprint(options, state=False)
        content = (
            op_fingerprint(self.call.op),
            tuple((name, getattr(traced, "digest", None)) for name, traced in self.traced.items()),
            settings,
            fingerprint(tuple(registration.input_gen_fns.items()), state=False),
            len(self.ranks.gather(None)),
        )
        return Question(
            op=self.call.op.name(),
            arguments=point.describe(self.call),
            timing="CUDA-graph replay" if self.replayed else "launch and run",
            device=device_name(device),
            versions=versions(device.type),
            content=fingerprint(content)[:32],
        )

    def _dispatching_as_at_run_time(self) -> contextlib.ExitStack:
        """Python kernels slow each launch, and hold the GIL as ``Ranks.gather`` must not."""
        stack = contextlib.ExitStack()
        stack.enter_context(no_python_dispatcher())
        if self.ranks != ALONE:
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        return stack

    def _sandbox(self) -> contextlib.ExitStack:
        stack, device = contextlib.ExitStack(), self.call.device
        if device.type != "cpu":
            stack.enter_context(torch.get_device_module(device).device(device))
        for context in (unset_fake_temporarily(), torch.no_grad(), private_random_state(device)):
            stack.enter_context(context)
        return stack

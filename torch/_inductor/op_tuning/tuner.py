"""Chooses the implementation of one call: recall it, or check, time and remember."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TYPE_CHECKING

import torch
import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch._library.utils import is_builtin
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._ordered_set import OrderedSet

from .. import compat, config, premises
from ..cudagraph_partition import splits
from ..fingerprint import fingerprint, NotFingerprintable
from ..virtualized import V
from . import behaviour, probes, shrinking, timing
from .candidates import Candidate, LEFT_OUT, THE_OP
from .cases import Case, FurtherCases, main_cases, MakeInputs
from .contest import Contest, Outcome, PASSED
from .errors import NoValidCandidate, Rejected, ResultNotStored, warn
from .examination import Examination
from .inputs import make_inputs, private_random_state
from .integer_ranges import integer_ranges, is_integer
from .options import Registration, tensor_argument_names
from .probes import Neighbourhood, Probe
from .ranks import ALONE, group_of, has_peers, Ranks
from .results import Result, TuningKey
from .store import device_name, Store, versions
from .tracing import Implementation, op_fingerprint
from .watching import watch


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch.fx import GraphModule, Node

    from .call import Call
    from .sizes import Point


log = logging.getLogger(__name__)

_UNTIMED = "not timed, since deterministic is set"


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
        if self.registration.include_fallback and all(
            c.unsupported for c in self.candidates
        ):
            outcomes = [
                Outcome(c.name, LEFT_OUT, c.unsupported) for c in self.candidates
            ]
            outcomes.append(Outcome(THE_OP, PASSED))
            return Choice(
                self._implementation(THE_OP), "no candidate supports it", outcomes
            )
        forced = config.test_configs.force_custom_op_decomposition
        if forced is not None:
            return self._forced(forced)
        if self.ranks != ALONE:
            # A rank that found the graph in its cache would leave the others waiting to tune.
            premises.note_unverifiable(
                f"{self.registration.name} is tuned in step across ranks"
            )
        key, store = self._key(point), Store.current()
        if config.deterministic and not config.custom_op_tuning_stored_only:
            result = self._stand_in(point)._tune(key, point, is_timed=False)
            return Choice(
                self._implementation(result.winner), _UNTIMED, result.candidates
            )
        if stored := self._recall(key, point):
            behaviour.note_winner(stored)
            return self._choice(stored, "stored")
        if config.custom_op_tuning_stored_only:
            raise ResultNotStored(
                f"No stored result for {key.op}({key.arguments}), timed by "
                f"{key.timing} on {key.device} with {key.versions} and these "
                f"candidates, in {store.directory}. Tune it and import the results, or turn "
                "custom_op_tuning_stored_only off."
            )
        # The ranks agree on the new result, which an older one on some of them must not undo.
        replaces = self.ranks != ALONE or store.get(key, report=False) is not None
        result = self._stand_in(point)._tune(key, point)
        # A contest that ran out of memory is not stored: there may be enough next time.
        if not any(outcome.verdict == "out of memory" for outcome in result.candidates):
            result = store.add(result, replace=replaces)
            behaviour.note_winner(result)
        return self._choice(result, "tuned")

    def _recall(self, key: TuningKey, point: Point) -> Result | None:
        store, keys = Store.current(), (key, self._key(point, as_in_version_1=True))
        ways = [
            store.get,
            *([store.nearest] if config.custom_op_tuning_stored_only else []),
        ]
        stored = next(filter(None, (find(key) for find in ways for key in keys)), None)
        if stored and not isinstance(self.traced.get(stored.winner), Implementation):
            stored = None
        # Unless its key shows what the op computes, the op may have changed since.
        is_sure = stored and self._own_digest and stored.key.content == key.content
        answers = self.ranks.gather((stored and stored.winner, bool(is_sure)))
        if stored is None or len(OrderedSet(winner for winner, _ in answers)) > 1:
            return None
        if all(sure for _, sure in answers) or stored.winner == THE_OP:
            return stored
        return (
            stored
            if self._stand_in(point)._still_passes(stored.winner, point)
            else None
        )

    def _still_passes(self, winner: str, point: Point) -> bool:
        contest, to_check = self._contest([winner, THE_OP]), self._cases(point)
        try:
            with self._sandbox(), self._dispatching_as_at_run_time():
                self._examination(contest).run(*to_check)
        except Rejected:
            return False
        return winner not in contest.rejected

    def _stand_in(self, point: Point) -> Tuner:
        """Return the tuner of the call to check and time: this one, except on a large pool."""
        if self.ranks != ALONE or not (
            found := shrinking.smaller_call(self.call, point)
        ):
            return self
        call, size = found
        log.info("Tuning %s as %s", self.registration.name, point.describe(call))
        generators = shrinking.with_indices_below(size, self.registration.input_gen_fns)
        registration = replace(self.registration, input_gen_fns=generators)
        smaller = replace(self, registration=registration, call=call, node=None)
        smaller.traced.update(
            {n: t for n, t in self.traced.items() if isinstance(t, Rejected)}
        )
        return smaller

    @cached_property
    def traced(self) -> dict[str, Implementation | Rejected]:
        traced = {
            candidate.name: candidate.implement(self.call)
            for candidate in self.candidates
        }
        return traced | {THE_OP: self._the_op()}

    def _the_op(self) -> Implementation | Rejected:
        return Candidate(THE_OP, run=None).implement(self.call)

    def _make_inputs(
        self, point: Point, ranges: dict[int, range], **options: Any
    ) -> list[Any]:
        return make_inputs(self.call, point, self._generators, ranges, **options)

    @cached_property
    def _own_digest(self) -> str | None:
        """Return a hash of what the op computes, if a trace or the op's name tells."""
        if is_builtin(self.call.op):
            return self.call.op.name()
        # An op that is kept out of CUDA graphs reads state, which would be part of its trace.
        if splits.may_split(self.call.op):
            return None
        # The graph does not rest on this trace.
        with V.graph.sizevars.shape_env.suppress_guards():
            return behaviour.body_digest(self.call)

    @cached_property
    def _run_body(self) -> Callable[[Sequence[Any]], Any] | None:
        return behaviour.body_runner(self.call)

    @cached_property
    def ranks(self) -> Ranks:
        if not has_peers():
            return ALONE
        # The body shows the collectives even on a rank where no candidate can be traced.
        runs = [self._run_body, *(c.run for c in self.candidates if not c.unsupported)]
        groups = watch(self.call, list(filter(None, runs))).groups
        groups |= OrderedSet(
            g for gm in self._graphs for g in map(group_of, gm.graph.nodes) if g
        )
        return Ranks(tuple(sorted(groups)))

    @property
    def _graphs(self) -> list[GraphModule]:
        return [t.gm for t in self.traced.values() if isinstance(t, Implementation)]

    @cached_property
    def _body(self) -> GraphModule | None:
        traced = self._run_body and Candidate("", self._run_body).implement(self.call)
        return traced.gm if isinstance(traced, Implementation) else None

    def _cases(self, point: Point) -> tuple[list[Case], list[Case]]:
        """Return those that may be the main one, and the others. This traces, so no sandbox."""

        def maker_at(at: Point, warns: bool = False) -> MakeInputs:
            return partial(self._make_inputs, at, self._integer_ranges(at, warns))

        mains, accuracy = (
            main_cases(maker_at(point, warns=True)),
            self.registration.accuracy,
        )
        if (
            accuracy.check is not True
            or self.ranks != ALONE
            or not self._is_from_a_user
        ):
            return mains, []
        further = FurtherCases(
            self.call,
            self.node,
            self._generators,
            self._graphs,
            self._body,
            self._run_body,
            maker_at,
        )
        return mains, [
            mains[0],
            *further.at(point, keeps_scale=accuracy.atol is not None),
        ]

    @property
    def _is_from_a_user(self) -> bool:
        return True

    def _integer_ranges(self, point: Point, warns: bool = True) -> dict[int, range]:
        if not any(map(is_integer, self.call.inputs)):
            return {}
        ranges, blind = integer_ranges(self.call, self._body, self._graphs, point)
        blind = [name for name in dict.fromkeys(blind) if name not in self._generators]
        if blind and warns and self.registration.accuracy.check:
            warn(
                f"{self.registration.name} is checked with only zeros in {', '.join(blind)}, "
                "because no other value is known to be in range. Give it some with input_gen_fns."
            )
        return ranges

    @cached_property
    def replayed(self) -> bool:
        wanted = self.in_cuda_graph or self.registration.benchmark_with_cudagraphs
        return wanted and self.call.device.type == "cuda" and self.ranks == ALONE

    def _contest(self, names: Sequence[str]) -> Contest:
        return Contest(self.registration.name, names, self.ranks)

    def _examination(self, contest: Contest) -> Examination:
        graphs = {
            name: self._implementation(name).gm for name in [*contest.remaining, THE_OP]
        }
        return Examination(
            self.call, graphs, self.registration.accuracy, contest, self._body
        )

    def _tune(self, key: TuningKey, point: Point, is_timed: bool = True) -> Result:
        to_check = self._cases(point)
        with self._sandbox():
            contest = self._contest(list(self.traced))
            around, generated = self._generate(contest)
            with self._dispatching_as_at_run_time():
                try:
                    main = self._check(contest, to_check)
                except Rejected as cause:
                    return self._untuned(key, cause)
                if is_timed and contest.remaining != [THE_OP]:
                    inputs = main.make_inputs()
                    self._race(contest, generated, inputs, around.values(inputs, point))
                return self._conclude(key, contest)

    def _generate(self, contest: Contest) -> tuple[Neighbourhood, dict[str, Probe]]:
        if (
            len(
                OrderedSet(
                    tuple(names) for names in self.ranks.gather(list(self.traced))
                )
            )
            > 1
        ):
            raise NoValidCandidate(
                f"{contest.title} has other candidates on other ranks. Register the same ones."
            )
        implementations = contest.stage(
            "tracing", "cannot be traced", self._implementation
        )
        if self.node is None:
            around = Neighbourhood.alone(self.call)
        else:
            around = Neighbourhood.around(self.call, self.node, self._generators)
        return around, contest.stage(
            "generating",
            "does not compile",
            lambda n: Probe.generate(around, implementations[n]),
        )

    def _check(self, contest: Contest, to_check: tuple[list[Case], list[Case]]) -> Case:
        """Return the case to time. Raises ``Rejected`` if the op cannot be tuned."""
        examination, registration = self._examination(contest), self.registration
        main = examination.run(*to_check)
        if registration.accuracy.check is True and (
            blank := examination.blank_results()
        ):
            where = ", ".join(blank)
            cause = f"on all inputs that were tried, {where} has only zeros, NaNs or old values"
            if len(blank) == len(examination.results) and registration.include_fallback:
                raise Rejected("not checked", cause)
            warn(
                f"{registration.name} is not fully checked: {cause}. Give it input_gen_fns."
            )
        if not registration.include_fallback:
            contest.rejected[THE_OP] = Rejected(LEFT_OUT, "include_fallback is False")
        return main

    def _race(
        self,
        contest: Contest,
        generated: dict[str, Probe],
        inputs: list[Any],
        values: list[Any],
    ) -> None:
        remaining = {name: generated[name] for name in contest.remaining}
        loading = probes.start_loading(remaining, self.call.device)
        compiled = contest.stage(
            "compiling", "does not compile", lambda name: loading[name]()
        )
        written = [inputs[position] for position in self.call.mutated]
        turns = probes.cold_turns(values, values, self.call.device)
        runs = {
            name: probes.bound(run, turns, written) for name, run in compiled.items()
        }
        contest.race(
            contest.stage(
                "timing", "raises", lambda n: self._sampler(runs[n], len(turns))
            )
        )
        if (
            self.call.device.type == "cuda"
            and not self.replayed
            and self.ranks == ALONE
        ):
            contest.race_leaders_on_device(
                lambda name: timing.queued_sampler(runs[name])
            )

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

    def _sampler(self, run: timing.Run, period: int) -> timing.Sampler:
        if not self.replayed:
            return timing.launch_sampler(run, self.call.device, self.ranks)
        asked = self.registration.benchmark_with_cudagraphs
        return timing.replay_sampler(
            run, compat.stock_replay_timer() if asked else None, period
        )

    def _conclude(self, key: TuningKey, contest: Contest) -> Result:
        name = self.registration.name
        dropped = [
            f"{candidate} ({rejected.verdict}): {rejected.reason}"
            for candidate, rejected in contest.rejected.items()
            if rejected.verdict != LEFT_OUT
        ]
        winner = contest.winner(THE_OP, self.registration.min_speedup_threshold)
        if winner == THE_OP and (slowdown := self.registration.allowed_slowdown):
            winner = contest.runner_up(THE_OP, slowdown) or THE_OP
        if winner is None and not self.registration.include_fallback:
            raise NoValidCandidate(
                f"No valid choices for {name}. " + "; ".join(dropped)
            )
        for text in dropped:
            warn(f"{name}({key.arguments}) drops {text}.")
        if winner is None:
            winner = THE_OP
            del contest.rejected[THE_OP]
        return Result(key, winner, tuple(contest.outcomes()))

    def _untuned(self, key: TuningKey, cause: Rejected) -> Result:
        hint = (
            ""
            if cause.verdict == "random"
            else ". Give it valid inputs with input_gen_fns"
        )
        message = f"{self.registration.name} cannot be tuned: {cause.reason}{hint}."
        if not self.registration.include_fallback:
            raise NoValidCandidate(message)
        warn(f"{message} The op itself is used.")
        untried = [
            Outcome(c.name, cause.verdict, "the op cannot be tuned")
            for c in self.candidates
        ]
        return Result(key, THE_OP, (*untried, Outcome(THE_OP, PASSED, cause.reason)))

    def _forced(self, decomposition: bool) -> Choice:
        usable = [t for t in self.traced.values() if isinstance(t, Implementation)]
        chosen = usable[0 if decomposition else -1]
        return Choice(chosen, "forced by test_configs", [Outcome(chosen.name, PASSED)])

    def _choice(self, result: Result, how: str) -> Choice:
        basis = f"{how}, timed by {result.key.timing}"
        return Choice(self._implementation(result.winner), basis, result.candidates)

    def _key(self, point: Point, as_in_version_1: bool = False) -> TuningKey:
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
        content: tuple[object, ...] = (
            op_fingerprint(self.call.op),
            tuple(
                (name, getattr(traced, "digest", None))
                for name, traced in self.traced.items()
            ),
            settings,
            fingerprint(tuple(registration.input_gen_fns.items()), state=False),
            self.ranks.count,
        )
        if not as_in_version_1:
            content += behaviour.code_digest(self.call), self._own_digest
        return TuningKey(
            op=self.call.op.name(),
            arguments=point.describe(self.call),
            timing="CUDA-graph replay" if self.replayed else "launch and run",
            device=device_name(device),
            versions=versions(device.type),
            content=fingerprint(content)[:32],
        )

    def _dispatching_as_at_run_time(self) -> contextlib.ExitStack:
        """Turn off the Python kernels that tracing uses.

        They slow each launch, and hold the GIL, which ``Ranks.gather`` must not.
        """
        stack = contextlib.ExitStack()
        stack.enter_context(no_python_dispatcher())
        if self.ranks != ALONE:
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        return stack

    def _sandbox(self) -> contextlib.ExitStack:
        stack, device = contextlib.ExitStack(), self.call.device
        if device.type != "cpu":
            stack.enter_context(torch.get_device_module(device).device(device))
        # On equal inputs, x * world_size would pass for an all-reduce.
        seeded = private_random_state(
            device, 0 if self.ranks == ALONE else dist.get_rank()
        )
        for context in (unset_fake_temporarily(), torch.no_grad(), seeded):
            stack.enter_context(context)
        return stack

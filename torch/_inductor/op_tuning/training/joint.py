"""Tunes a site's forward and backward as one op. See Note [Tuning with gradients]."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._higher_order_ops.regions.graphs import value_of
from torch.fx import Node

from .. import candidates
from ..call import Call, tensors_in
from ..candidates import Candidate, LEFT_OUT, THE_OP
from ..contest import Outcome, PASSED
from ..errors import Rejected
from ..patterns.tuning import as_matched, define_op, SiteTuner
from ..ranks import ALONE, has_peers
from ..sizes import Point
from ..tracing import Implementation
from ..tuner import Choice
from ..watching import watch
from .sites import as_function, like, nodes_in, running_in, Site, States


if TYPE_CHECKING:
    from torch._ops import OpOverload


log = logging.getLogger(__name__)

Run = Callable[[Sequence[Any]], list[Tensor]]


@torch.library.custom_op("inductor::one_after", mutates_args=())
def _one_after(results: list[Tensor]) -> Tensor:
    """Return a one that depends on forward's results.

    Gradients are multiplied by this, so that no backward kernel is fused with a forward
    one.
    """
    return torch.ones((), device=results[0].device)


_one_after.register_fake(lambda results: torch.empty((), device=results[0].device))


def _op_for(name: str, arguments: dict[str, Any], results: int) -> OpOverload:
    parameters = ", ".join(f"Tensor? {key}" for key in arguments)
    return define_op(name, f"({parameters}) -> ({', '.join(['Tensor'] * results)})")


def _cast(values: Sequence[Any], dtypes: Sequence[torch.dtype | None]) -> list[Any]:
    return [
        x.to(dtype) if dtype else x for x, dtype in zip(values, dtypes, strict=True)
    ]


class Joint:
    """Each of its functions takes the values of the site's inputs, and returns tensors."""

    def __init__(self, site: Site, states: States) -> None:
        self.site, self.state = site, states[site.nodes[-1]]
        self.original = as_function(site.nodes, site.inputs, site.results, states)
        self.trained = [
            getattr(value_of(node), "requires_grad", False) for node in site.inputs
        ]
        self.outputs = tensors_in([*map(value_of, site.results)])
        self._dtypes = [*map(site.casts.get, site.inputs)]
        self.examples = dict(
            zip(site.inputs, like([*map(value_of, site.inputs)]), strict=True)
        )

    @cached_property
    def _forward(self) -> Call:
        options, arguments = self.site.options, self.site.arguments
        op = options.op or _op_for(options.name, arguments, len(self.outputs))
        values = _cast(list(self.examples.values()), self._dtypes)
        by_node = dict(zip(self.examples, values, strict=True))
        return Call(
            op, pytree.tree_map_only(Node, by_node.get, arguments), self.outputs
        )

    @cached_property
    def entrants(self) -> list[Candidate]:
        options, call = self.site.options, self._forward
        configs = candidates.configs_for(options, call)
        entrants = candidates.from_configs(options.name, call, configs, trace_body=True)
        # Settings could not follow a candidate's ops through autograd.
        return [
            entrant
            for entrant in entrants
            if entrant.run and not entrant.config_patches
        ]

    def function_of(self, entrant: Candidate) -> Run:
        positions = [*map(self.site.inputs.index, nodes_in(self.site.arguments))]
        state, original, dtypes, compute = (
            self.state,
            self.original,
            self._dtypes,
            entrant.run,
        )
        assert compute is not None

        def run(inputs: Sequence[Any]) -> list[Tensor]:
            with torch.no_grad():
                # This is dead code, which gives the layouts at the sizes of this trace.
                matched = tensors_in(original(inputs))
            with running_in(state):
                values = _cast(inputs, dtypes)
                outputs = tensors_in(
                    compute([values[position] for position in positions])
                )
            if len(outputs) != len(matched):
                raise Rejected(
                    "wrong", f"it returns {len(outputs)} tensors, not {len(matched)}"
                )
            return [
                as_matched(x, y, inputs) for x, y in zip(outputs, matched, strict=True)
            ]

        return run

    @cached_property
    def call(self) -> Call:
        """Return a call that takes the site's inputs, and then the results' gradients."""
        unseen = dict(self.examples)
        arguments = pytree.tree_map_only(
            Node, lambda n: unseen.pop(n, None), self.site.arguments
        )
        if unseen:
            arguments["matched_sizes"] = list(unseen.values())
        arguments["result_gradients"] = like(
            [x for x in self.outputs if x.requires_grad]
        )
        trained = [
            x
            for x, own in zip(self.examples.values(), self.trained, strict=True)
            if own
        ]
        results = (*like(self.outputs), *map(torch.empty_like, trained))
        return Call(_op_for(self._title, arguments, len(results)), arguments, results)

    @property
    def _title(self) -> str:
        return f"{self.site.options.name} with backward"

    def _with_backward(
        self, run: Callable[[Sequence[Any]], Any], values: Sequence[Any]
    ) -> Any:
        count = len(self.trained)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            inputs = [
                x.detach().requires_grad_() if is_trained else x
                for x, is_trained in zip(values[:count], self.trained, strict=True)
            ]
            outputs = tensors_in(run(inputs))
            roots = [
                x
                for x, own in zip(outputs, self.outputs, strict=True)
                if own.requires_grad
            ]
            if not all(root.requires_grad for root in roots):
                raise Rejected(LEFT_OUT, "it has no backward")
            outputs = [x.detach() for x in outputs]
            one = _one_after(outputs)
            gradients = torch.autograd.grad(
                roots,
                [
                    x
                    for x, is_trained in zip(inputs, self.trained, strict=True)
                    if is_trained
                ],
                [gradient * one.to(gradient.dtype) for gradient in values[count:]],
                materialize_grads=True,
            )
        return *outputs, *gradients

    @cached_property
    def matched_code(self) -> Implementation | Rejected:
        run = functools.partial(self._with_backward, self.original)
        return Candidate(THE_OP, run).implement(self.call)

    def tuner(self) -> SiteTuner | None:
        """Return None if there is nothing to choose, or the ranks would have to agree."""
        if isinstance(self.matched_code, Rejected) or not self.entrants:
            return None
        site, call = self.site, self.call
        entrants = [
            dataclasses.replace(
                entrant,
                run=functools.partial(self._with_backward, self.function_of(entrant)),
                op_arguments=None,
            )
            for entrant in self.entrants
        ]
        options = dataclasses.replace(
            site.options, op=call.op, name=self._title, include_fallback=True
        )
        first = options.configs[0].decomposition if options.configs else None
        arrange: Any = site.arrange
        tuner = SiteTuner(
            *(options, call, entrants, None, first, False, self.matched_code),
            arrange=arrange and (lambda inputs: arrange(call.with_inputs(inputs))),
            is_builtin=site.is_builtin,
        )
        traced = {entrant.name: tuner.traced[entrant.name] for entrant in entrants}
        if not any(isinstance(x, Implementation) for x in traced.values()):
            log.info("No candidate of %s has a backward: %s", site.options.name, traced)
            return None
        if has_peers():
            run = functools.partial(self._with_backward, self.original)
            if tuner.ranks != ALONE or watch(call, [run]).groups:
                return None
        return tuner

    def choose(self, tuner: SiteTuner) -> Choice:
        if self.site.untimed is None:
            return tuner.choose(Point())
        first = next(x for x in tuner.traced.values() if isinstance(x, Implementation))
        return Choice(
            first,
            f"not timed, since {self.site.untimed}",
            [Outcome(first.name, PASSED)],
        )

"""Presents a site's forward and backward to the tuner as one op. See Note [Tuning with gradients]."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import logging
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._higher_order_ops.regions.ambient import autocast_state
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx._analysis.layouts import empty_like
from torch.fx._analysis.values import (
    nodes_in,
    storages,
    tensors_in,
    unbacked_symbols,
    value_of,
)

from ...op_tuning import candidates
from ...op_tuning.call import Call
from ...op_tuning.candidates import Candidate, LEFT_OUT, THE_OP
from ...op_tuning.check.watching import watch
from ...op_tuning.errors import Rejected
from ...op_tuning.problem import Problem
from ...op_tuning.ranks import ALONE, has_peers
from ...op_tuning.sizes import Point
from ...virtualized import V
from ..driver import Declined
from ..site_calls import as_matched, define_op
from .ordering import one_after
from .running import as_function, running_in, States


if TYPE_CHECKING:
    from torch._ops import OpOverload

    from ...op_tuning.options import Registration
    from ...op_tuning.tracing import Implementation
    from ..site import Site


log = logging.getLogger(__name__)

Run = Callable[[Sequence[Any]], list[Tensor]]

# Each lives as long as the nodes that call it.
_winners: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()


def _run_winner(tensors: list[Tensor], sizes: list[Any], key: str) -> list[Tensor]:
    return _winners[key]((tensors, sizes))


# The key stands for what the winner computes, so AOTAutograd can cache a graph with this call.
_library = torch.library.Library("inductor", "FRAGMENT")
_library.define(
    "tuned_with_backward(Tensor[] tensors, SymInt[] sizes, str key) -> Tensor[]"
)
_library.impl("tuned_with_backward", _run_winner, "CompositeImplicitAutograd")


def _op_for(name: str, arguments: dict[str, Any], results: int) -> OpOverload:
    parameters = ", ".join(f"Tensor? {key}" for key in arguments)
    return define_op(name, f"({parameters}) -> ({', '.join(['Tensor'] * results)})")


def _cast(values: Sequence[Any], dtypes: Sequence[torch.dtype | None]) -> list[Any]:
    return [
        x.to(dtype) if dtype else x for x, dtype in zip(values, dtypes, strict=True)
    ]


class JointCall:
    """Each of its functions takes the values of the site's inputs, and returns tensors."""

    def __init__(self, options: Registration, site: Site, states: States) -> None:
        self.options, self.site, self.state = options, site, states[site.nodes[-1]]
        self.inputs = [*site.given, *site.sizes]
        values, results = [*map(value_of, self.inputs)], [*map(value_of, site.results)]
        leaves = pytree.tree_leaves([values, results])
        if not all(type(x) in (FakeTensor, torch.SymInt) for x in leaves):
            raise Declined("it works on more than plain tensors and sizes")
        if unbacked_symbols([leaves, *map(value_of, site.nodes)]):
            raise Declined("one of its sizes comes from data")
        if storages(results) & storages(values):
            raise Declined("it returns a view of an argument")
        self.original = as_function(site.nodes, self.inputs, site.results, states)
        self.outputs = tensors_in(results)
        trains = any(x.requires_grad for x in self.outputs)
        self.state = self.state._replace(
            grad_enabled=self.state.grad_enabled and trains
        )
        self.trained = [trains and getattr(x, "requires_grad", False) for x in values]
        self._unused: list[bool] = []  # which tracing the matched code finds
        self._dtypes = [*map(site.casts.get, self.inputs)]
        with V.fake_mode:
            self.examples = dict(zip(self.inputs, empty_like(values), strict=True))
            self.call = self._call()
        run = functools.partial(self._with_backward, self.original)
        if isinstance(matched := Candidate(THE_OP, run).implement(self.call), Rejected):
            raise Declined(f"its backward cannot be traced: {matched}")
        self.matched_code = matched
        self.problem = Problem(
            options,
            self.call,
            self._offer,
            matched,
            named=lambda inputs: self._named(inputs[: len(self.inputs)]),
            has_backward=True,
            is_worth_tuning=self._is_worth_tuning,
        )

    def _call(self) -> Call:
        """Return a call that takes the site's inputs, and then the results' gradients."""
        unseen = dict(self.examples)
        arguments = pytree.tree_map_only(
            Node, lambda n: unseen.pop(n, None), self.site.arguments
        )
        if unseen:
            arguments["matched_sizes"] = list(unseen.values())
        arguments["result_gradients"] = empty_like(
            [x for x in self.outputs if x.requires_grad]
        )
        trained = itertools.compress(self.examples.values(), self.trained)
        results = (*empty_like(self.outputs), *map(torch.empty_like, trained))
        op = _op_for(f"{self.options.name} with backward", arguments, len(results))
        return Call(op, arguments, results)

    def _named(self, values: Sequence[Any]) -> dict[str, Any]:
        by_node = dict(zip(self.inputs, values, strict=True))
        return pytree.tree_map_only(Node, by_node.get, self.site.arguments)

    @cached_property
    def _forward(self) -> Call:
        options, arguments = self.options, self.site.arguments
        op = options.op or _op_for(options.name, arguments, len(self.outputs))
        return Call(
            op,
            self._named(_cast([*self.examples.values()], self._dtypes)),
            self.outputs,
        )

    def _offered(self, stored_name: str | None) -> list[Candidate]:
        offered = candidates.offered(self.options, self._forward, stored_name)
        # Settings could not follow a candidate's ops through autograd.
        return [x for x in offered if x.run and not x.config_patches]

    def _offer(self, stored_name: str | None) -> list[Candidate]:
        return [
            dataclasses.replace(
                x,
                run=functools.partial(self._with_backward, self._function_of(x)),
                op_arguments=None,
            )
            for x in self._offered(stored_name)
        ]

    def _is_worth_tuning(self, problem: Problem) -> bool:
        """Return False if there is nothing to choose, or the ranks would have to agree."""
        if len(problem.implementations) == 1 and not all(
            x.unsupported for x in problem.candidates
        ):
            log.info(
                "No candidate of %s can be traced: %s", problem.name, problem.traced
            )
            return False
        run = functools.partial(self._with_backward, self.original)
        return not has_peers() or (
            problem.ranks == ALONE and not watch(self.call, [run]).groups
        )

    def _function_of(self, candidate: Candidate) -> Run:
        positions = [*map(self.inputs.index, nodes_in(self.site.arguments))]
        state, original, dtypes = self.state, self.original, self._dtypes
        compute: Any = candidate.run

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
            if not roots:
                return tuple(outputs)
            one = one_after(outputs)
            trained = list(itertools.compress(inputs, self.trained))
            gradients = torch.autograd.grad(
                roots,
                trained,
                [gradient * one.to(gradient.dtype) for gradient in values[count:]],
                allow_unused=True,
            )
        # An optimizer skips a gradient of None, and not one of zeros.
        unused = [gradient is None for gradient in gradients]
        if run is self.original:
            self._unused = unused
        elif unused != self._unused:
            raise Rejected("wrong", "other inputs get a gradient than from the op")
        return *outputs, *(
            torch.zeros_like(x) if gradient is None else gradient
            for x, gradient in zip(trained, gradients, strict=True)
        )

    def replacement(
        self, winner: Implementation, inputs: Sequence[Node]
    ) -> GraphModule | None:
        if winner.name == THE_OP:
            return None
        content = (
            Point().describe(self.call),
            winner.digest,
            self.matched_code.digest,
            self.state.autocast,
        )
        key = hashlib.sha256(repr(content).encode()).hexdigest()[:32]
        graph = Graph()
        own = {graph.placeholder(f"arg{i}"): value_of(x) for i, x in enumerate(inputs)}
        tensors = [node for node in own if torch.is_tensor(own[node])]
        arguments = tensors, [node for node in own if node not in tensors], key
        call = graph.call_function(
            torch.ops.inductor.tuned_with_backward.default, arguments
        )
        call.meta["example_value"] = self.outputs
        call.meta["tuned_winner"] = _winners.setdefault(
            key, self._run_if_checked(winner)
        )
        items = []
        for index, value in enumerate(self.outputs):
            items.append(graph.call_function(operator.getitem, (call, index)))
            items[-1].meta["example_value"] = value
        graph.output(tuple(items))
        return GraphModule({}, graph)

    def _run_if_checked(self, winner: Implementation) -> Run:
        """Return a function that runs the winner if it was checked for its gradients, or else the old code.

        The calls of a region share its body, and may differ in what needs a gradient.
        """
        offered = itertools.chain.from_iterable(map(self._offered, (None, winner.name)))
        run = self._function_of(next(x for x in offered if x.name == winner.name))
        is_tensor = [torch.is_tensor(x) for x in self.examples.values()]
        original, trained, autocast = self.original, self.trained, self.state.autocast

        def run_if_checked(arguments: Sequence[Any]) -> list[Tensor]:
            tensors, sizes = map(iter, arguments)
            inputs = [next(tensors if kind else sizes) for kind in is_tensor]
            needs = [
                torch.is_grad_enabled() and getattr(x, "requires_grad", False)
                for x in inputs
            ]
            is_checked = (
                all(map(operator.le, needs, trained)) and autocast_state() == autocast
            )
            return run(inputs) if is_checked else tensors_in(original(inputs))

        return run_if_checked

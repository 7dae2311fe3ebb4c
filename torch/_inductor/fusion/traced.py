"""A pattern that is given as a function.

Tracing fixes sizes and dtypes, and they decide which reshapes and casts the graph has. So a match
takes two steps. The trace on the examples, with all of that left out, proposes a place and the
arguments. The function is then traced on those arguments, and must give the same ops with the same
constants, dtypes and shapes.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import logging
import operator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx._analysis.errors import report_if_internal
from torch.fx._analysis.functional import run_with_writes_last
from torch.fx._analysis.layouts import same_shape, same_size, shape_of
from torch.fx._analysis.values import holds_tensors, outputs_of, tensors_in, value_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .. import config
from ..decomposition import select_decomp_table
from ..op_tuning.tracing import simplify
from ..pattern_matcher import KeywordArg, Match, MultiOutputPattern, PatternExpr
from ..virtualized import V
from .expressions import MatchedOp, Op
from .site import Site
from .skeleton import original, rearranges, Skeleton
from .spelling import operands_of, spelling_of


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence

    from torch.fx import GraphModule, Node


log = logging.getLogger(__name__)

_CONSTANTS = bool, int, float, str, torch.dtype, type(None)
_MAX_BINDINGS = 32


@dataclass(frozen=True)
class _Layout:
    """All that tracing sees of a tensor. A symbolic size is compared by its expression."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return _Layout(tuple(value.shape), value.stride(), value.dtype, value.device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(
            self.shape, self.strides, dtype=self.dtype, device=self.device
        )


class _Trace:
    """The pattern's functional graph for one set of arguments."""

    def __init__(self, fn: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        names = [
            name for name, value in arguments.items() if isinstance(value, _Layout)
        ]

        def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
            return tensors_in(
                fn(*{**arguments, **dict(zip(names, tensors, strict=True))}.values())
            )

        with torch.no_grad(), enable_python_dispatcher():
            tracer = make_fx(
                lambda *x: run_with_writes_last(call, *x), select_decomp_table()
            )
            self.gm: GraphModule = tracer(*[arguments[name].empty() for name in names])
        self.gm.graph.eliminate_dead_code()
        self.names = names

    @property
    def name_of(self) -> dict[Node, str]:
        return dict(
            zip(self.gm.graph.find_nodes(op="placeholder"), self.names, strict=True)
        )

    @property
    def outputs(self) -> list[Node]:
        return outputs_of(self.gm)

    @property
    def writes(self) -> dict[str, Node]:
        copies = self.gm.graph.find_nodes(
            op="call_function", target=torch.ops.aten.copy_.default
        )
        return {self.name_of[copy.args[0]]: copy.args[1] for copy in copies}

    @property
    def results(self) -> list[Node]:
        return [*self.outputs, *self.writes.values()]

    @cached_property
    def exact(self) -> Skeleton:
        return Skeleton(self.gm.graph)

    @cached_property
    def loose(self) -> Skeleton:
        return Skeleton(self.gm.graph, rearranges)

    def expressions(
        self,
        skeleton: Skeleton,
        check: Callable[[Node, MatchedOp], Mapping[str, Any] | None],
    ) -> list[Any]:
        """Return an expression for each result. ``check`` gets our node, and the graph's call."""
        made: dict[Node, PatternExpr] = {}
        for node in skeleton.graph.nodes:
            own = original(node)
            if own.op == "placeholder":
                made[node] = KeywordArg(self.name_of[own])
            else:
                operands = [
                    made[operand] for operand in cast("tuple[Node, ...]", node.args)
                ]
                made[node] = Op(node.target, *operands, check=partial(check, own))
        return [made[skeleton.node_for[result]] for result in self.results]


class TracedPattern:
    def __init__(self, fn: Callable[..., Any], example_inputs: Sequence[Any]) -> None:
        self.fn, self.name = fn, getattr(fn, "__name__", type(fn).__name__)
        layouts = map(_Layout.of, example_inputs)
        self.examples = dict(zip(_names(fn, example_inputs), layouts, strict=True))
        for name, value in self.examples.items():
            if not isinstance(value, (_Layout, *_CONSTANTS)):
                raise TypeError(
                    f"The example for {name} is a {type(value).__name__}. A pattern takes tensors, "
                    "numbers, strings, dtypes and None; write anything else into its body."
                )
        try:
            with fake_tensor.FakeTensorMode(
                shape_env=ShapeEnv(), allow_non_fake_inputs=True
            ):
                trace = _Trace(fn, self.examples)
        except Exception as error:
            raise ValueError(
                f"The pattern {self.name} cannot be traced on its example_inputs: {error}"
            ) from error
        if problem := _problem(trace):
            raise ValueError(f"The pattern {self.name} {problem}.")

    def find(self, skeleton: Skeleton) -> Iterator[Site]:
        if not skeleton.node_for:
            return
        loose, traces = Skeleton(next(iter(skeleton.node_for)).graph, rearranges), {}

        def trace_on(arguments: Mapping[str, Any]) -> _Trace | None:
            if (key := repr(arguments)) not in traces:
                traces[key] = self._trace(arguments)
            return traces[key]

        for sketch in filter(None, map(trace_on, self._examples_for(skeleton))):
            expression = MultiOutputPattern(
                sketch.expressions(sketch.loose, partial(self._capture, sketch))
            )
            for root in loose.graph.nodes:
                if isinstance(match := expression.match(root), Match):
                    roots = [
                        n
                        for n in loose.downstream(original(root))
                        if not skeleton.is_dropped(n)
                    ]
                    for arguments in self._bindings(match, loose):
                        layouts = {
                            k: _Layout.of(value_of(v)) for k, v in arguments.items()
                        }
                        trace = trace_on(layouts)
                        if trace and (
                            site := self._confirm(trace, arguments, roots, skeleton)
                        ):
                            yield site
                            break

    def _examples_for(self, skeleton: Skeleton) -> Iterator[dict[str, Any]]:
        """Yield the examples on each device and in each float dtype that the graph uses."""
        tensors = tensors_in([node.meta["val"] for node in skeleton.node_for])
        for device, dtype in dict.fromkeys((x.device, x.dtype) for x in tensors):
            yield {
                name: value
                if not isinstance(value, _Layout)
                else _Layout(
                    value.shape,
                    value.strides,
                    dtype
                    if dtype.is_floating_point and value.dtype.is_floating_point
                    else value.dtype,
                    device,
                )
                for name, value in self.examples.items()
            }

    def _trace(self, arguments: Mapping[str, Any]) -> _Trace | None:
        # These arguments are a guess, which must not narrow the sizes that the graph accepts.
        with V.fake_mode.shape_env.suppress_guards():
            try:
                with V.fake_mode, _without_logging(fake_tensor.log):
                    trace = _Trace(self.fn, arguments)
            except Exception as error:
                report_if_internal(error)
                log.debug("%s does not take %s: %s", self.name, arguments, error)
                return None
            device = next(
                x.device for x in arguments.values() if isinstance(x, _Layout)
            )
            with config.patch(shape_padding=False):
                trace.gm = simplify(trace.gm, device)
        return None if _problem(trace) else trace

    def _capture(
        self, sketch: _Trace, own: Node, matched: MatchedOp
    ) -> Mapping[str, Any] | None:
        """Note the graph's operand for each tensor argument, and its constant for each number."""
        if own.target is operator.getitem and own.args[1] != matched.node.args[1]:
            return None
        captured: dict[str, Any] = {}
        for mine, theirs in zip(operands_of(own), matched.operands, strict=True):
            if name := sketch.name_of.get(original(sketch.loose.node_for[mine])):
                captured[f"{name} {own.name}"] = theirs
        for (name, example), (key, value) in itertools.product(
            self.examples.items(), spelling_of(own).arguments.items()
        ):
            number = matched.arguments.get(key)
            if (
                type(example) in (int, float)
                and value == example
                and type(number) in (int, float)
            ):
                captured[f"{name} {own.name} {key}"] = number
        return captured

    def _bindings(self, match: Match, loose: Skeleton) -> Iterator[dict[str, Any]]:
        """Yield the arguments that the matched code may have had, the likeliest first."""
        choices = []
        for name, example in self.examples.items():
            seen = [
                value
                for key, value in match.kwargs.items()
                if key.startswith(f"{name} ")
            ]
            if isinstance(example, _Layout):
                chains = [list(loose.upstream(operand)) for operand in seen]
                choices.append(
                    [n for n in chains[0][::-1] if all(n in chain for chain in chains)]
                )
            else:
                choices.append(list(dict.fromkeys([*seen, example])))
        ranks = sorted(
            itertools.product(*(range(len(choice)) for choice in choices)), key=sum
        )
        for rank in ranks[:_MAX_BINDINGS]:
            values = (
                choice[index] for choice, index in zip(choices, rank, strict=True)
            )
            yield dict(zip(self.examples, values, strict=True))

    def _confirm(
        self,
        trace: _Trace,
        arguments: dict[str, Any],
        roots: Sequence[Node],
        skeleton: Skeleton,
    ) -> Site | None:
        def check(own: Node, matched: MatchedOp) -> Mapping[str, Any] | None:
            for mine, theirs in zip(operands_of(own), matched.operands, strict=True):
                my_chain, chain = (
                    list(trace.exact.upstream(mine)),
                    list(skeleton.upstream(theirs)),
                )
                if name := trace.name_of.get(my_chain[-1]):
                    if arguments[name] not in chain:
                        return None
                    chain = chain[: chain.index(arguments[name]) + 1]
                if _dtypes(my_chain) != _dtypes(chain):
                    return None
            return {} if _same_call(own, matched) else None

        expressions = trace.expressions(trace.exact, check)
        for root in roots:
            match = MultiOutputPattern(expressions).match(skeleton.node_for[root])
            if not isinstance(match, Match):
                continue
            results: list[Any] = [
                _counterpart(
                    own,
                    trace.exact,
                    original(cast("Node", match.ctx.pattern_to_node[made])),
                    skeleton,
                )
                for own, made in zip(trace.results, expressions, strict=True)
            ]
            if None in results:
                continue
            count = len(trace.outputs)
            writes = dict(zip(trace.writes, results[count:], strict=True))
            site = Site(arguments, results[:count], writes)
            if (needed := site.needed_elsewhere(match, skeleton)) is None:
                return site
            log.info(
                "A match of %s stays, because %s is used outside it", self.name, needed
            )
        return None


@contextlib.contextmanager
def _without_logging(logger: logging.Logger) -> Iterator[None]:
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _names(fn: Callable[..., Any], example_inputs: Sequence[Any]) -> list[str]:
    try:
        signature = inspect.signature(fn)
    except ValueError:  # a builtin
        return [f"arg{index}" for index in range(len(example_inputs))]
    try:
        signature.bind(*example_inputs)
    except TypeError as error:
        raise TypeError(
            f"example_inputs do not fit the pattern's parameters: {error}"
        ) from None
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [
        name
        for name, parameter in signature.parameters.items()
        if parameter.kind in kinds
    ]
    # An op's schema is in ASCII.
    return [
        names[i] if i < len(names) and names[i].isascii() else f"arg{i}"
        for i in range(len(example_inputs))
    ]


def _problem(trace: _Trace) -> str | None:
    if trace.gm.graph.find_nodes(op="get_attr"):
        return "uses a tensor that is none of its arguments. Pass it as one"
    if not trace.results or not trace.names:
        return "neither returns a tensor made from its arguments nor writes to one"
    for node, name in trace.name_of.items():
        if not any(
            user.target is not torch.ops.aten.copy_.default for user in node.users
        ):
            return f"does not read {name}, so no graph can say what that is. Remove it"
    skeleton = Skeleton(trace.gm.graph, rearranges)
    if any(skeleton.node_for[result].op == "placeholder" for result in trace.results):
        return "returns an argument, or a view of one. Return only what it computes"
    return None


def _dtypes(chain: Sequence[Node]) -> list[torch.dtype | None]:
    dtypes = (getattr(node.meta["val"], "dtype", None) for node in chain)
    return [dtype for dtype, _ in itertools.groupby(dtypes)]


def _same_call(own: Node, matched: MatchedOp) -> bool:
    """Return whether two calls of one op have the same constants, and operands of one shape."""
    if _constants(own) != _constants(matched.node):
        return False
    pairs = [
        (mine, theirs)
        for mine, theirs in zip(operands_of(own), matched.operands, strict=True)
        if isinstance(mine.meta["val"], torch.Tensor)
    ]
    if all(same_shape(shape_of(mine), shape_of(theirs)) for mine, theirs in pairs):
        return True
    return torch.Tag.pointwise in getattr(own.target, "tags", ()) and all(
        same_shape(_broadcast_runs(mine, own), _broadcast_runs(theirs, matched.node))
        for mine, theirs in pairs
    )


def _constants(node: Node) -> list[Any]:
    def constant(leaf: Any) -> Any:
        if holds_tensors(leaf):
            return "tensor"
        value = value_of(leaf)
        return (
            str(value) if isinstance(value, (torch.SymInt, torch.SymFloat)) else value
        )

    return list(
        map(constant, pytree.tree_leaves(list(spelling_of(node).arguments.values())))
    )


def _broadcast_runs(operand: Node, result: Node) -> list[Any]:
    """Describe a broadcast in a way that a reshape does not change.

    The list has the sizes of the runs of dimensions that the operand has and lacks, in turn.
    """
    runs: list[Any] = [1]
    pairs = itertools.zip_longest(
        shape_of(result)[::-1], shape_of(operand)[::-1], fillvalue=1
    )
    for size, own_size in pairs:
        if not same_size(size, 1):
            if same_size(own_size, 1) == (len(runs) % 2 == 1):
                runs.append(1)
            runs[-1] *= size
    return runs


def _counterpart(
    own: Node, ours: Skeleton, computed: Node, theirs: Skeleton
) -> Node | None:
    """Return the reshape or cast of ``computed`` that is the pattern's result ``own``."""
    dtypes = _dtypes(list(ours.upstream(own)))
    alike = [
        n
        for n in theirs.downstream(computed)
        if _dtypes(list(theirs.upstream(n))) == dtypes
    ]
    for node in alike:
        is_only_use = all(len(n.users) == 1 for n in list(theirs.upstream(node))[1:])
        if is_only_use and same_shape(shape_of(node), shape_of(own)):
            return node
    return next(iter(alike), None)

"""Traces an int attribute that the compiled code itself advances as a symbol: ``dynamic_counters``.

Code that runs ``self.length += 1`` sees another value on each call, so a graph that took the value
for a constant would never be used again. When Dynamo meets such a store, it starts over, and reads
attributes of that name as symbols. If they are all equal they share one symbol, under a guard, so
that layers which each keep their own still share a region's body.

That trace is a trial. If it fails, or ``counter_uses`` finds a use that is not known to be safe and
to gain, Dynamo starts over once more, and treats the attribute as it does without the setting.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NoReturn, TYPE_CHECKING

from torch.fx._analysis.errors import report_if_internal
from torch.fx.experimental.symbolic_shapes import DimDynamic, TrackedFake

from .. import exc
from ..regions.backend_settings import backend_setting
from ..regions.frame import state_of
from ..source import AttrSource, ChainedSource, DictGetItemSource, GenericAttrSource
from .counter_uses import refused_use


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..output_graph import OutputGraph
    from ..side_effects import SideEffects
    from ..variables.base import VariableTracker
    from ..variables.builder import VariableBuilder


@dataclasses.dataclass
class _Counters:
    """What the traces of one compile have learnt, by the names of attributes."""

    symbolic: set[str] = dataclasses.field(default_factory=set)
    unequal: set[str] = dataclasses.field(default_factory=set)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)  # with the cause
    # The graph breaks of trials, with the counters that are suspected of each.
    breaks: dict[object, set[str]] = dataclasses.field(default_factory=dict)


def _counters(tx: Any) -> _Counters:
    return state_of(tx.speculation_log, _Counters)


class _Symbols(dict[str, list[Any]]):
    """The variables that one trace has made for each name."""


def _restart(tx: Any, reason: str) -> NoReturn:
    tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason=reason) from None


def _refuse(tx: Any, names: set[str], cause: str) -> NoReturn:
    _counters(tx).symbolic -= names
    _counters(tx).refused |= dict.fromkeys(sorted(names), cause)
    _restart(tx, cause)


def noticing_counters(store_attr: Callable[..., None]) -> Callable[..., None]:
    """Decorate the method that records a store to an attribute."""

    @functools.wraps(store_attr)
    def store(
        effects: SideEffects,
        item: VariableTracker,
        name: str,
        value: Any,
        *more: Any,
        **named: Any,
    ) -> None:
        output = effects.output_graph_weakref()
        if (
            output is not None
            and backend_setting(output, "dynamic_counters")
            and item.source
        ):
            known = _counters(output.root_tx)
            before = getattr(getattr(item, "value", None), "__dict__", {}).get(name)
            if (
                type(before) is int
                and name not in (*known.symbolic, *known.refused)
                and value.is_python_constant()
                and type(after := value.as_python_constant()) is int
                and after != before
            ):
                known.symbolic.add(name)
                _restart(output.root_tx, f"{name} is a counter")
        store_attr(effects, item, name, value, *more, **named)

    return store


def reading_counters(wrap_literal: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method that makes a variable for a number."""

    @functools.wraps(wrap_literal)
    def wrap(builder: VariableBuilder, value: object) -> VariableTracker:
        known, output = _counters(builder.tx), builder.tx.output
        name = _attribute(builder.source) if known.symbolic else None
        if type(value) is not int or name not in known.symbolic:
            return wrap_literal(builder, value)
        from ..guards import GuardBuilder, install_guard

        made = state_of(output, _Symbols).setdefault(name, [])
        if not made or name in known.unequal:
            variable = builder.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
            made += [variable] * hasattr(variable, "sym_num")
            return variable
        # Sharing among some of them would compile again for each way in which they coincide.
        if made[0].sym_num.node.hint != value:
            known.unequal.add(name)
            _restart(builder.tx, f"the counters named {name} differ")
        # Two sources of one symbol are guarded to be equal, as two tensors' sizes would be.
        install_guard(builder.source.make_guard(GuardBuilder.TYPE_MATCH))
        output.tracked_fakes.append(TrackedFake(made[0].sym_num, builder.source, None))
        return made[0]

    return wrap


def checking_counters(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method that hands a finished graph to the backend."""

    @functools.wraps(compile_graph)
    def check(output: OutputGraph, *args: Any, **kwargs: Any) -> Any:
        for name, made in state_of(output, _Symbols).items():
            if cause := refused_use(output, [variable.sym_num for variable in made]):
                _refuse(output.root_tx, {name}, cause)
        return compile_graph(output, *args, **kwargs)

    return check


def trying_counters(run: Callable[[Any], None]) -> Callable[[Any], None]:
    """Decorate the method that traces a frame, and compiles its graph."""

    def trial(tx: Any) -> None:
        known = _counters(tx)
        try:
            run(tx)
        except exc.SpeculationRestartAnalysis as graph_break:
            place = tx.instruction_pointer, graph_break.restart_reason
            if place not in known.breaks and (
                names := set(state_of(tx.output, _Symbols))
            ):
                known.breaks[place] = names
                _refuse(tx, names, "a symbol in its place breaks the graph")
            if acquitted := known.breaks.get(place):  # it breaks there without them too
                known.breaks[place] = set()
                known.symbolic |= acquitted
                for name in acquitted:
                    known.refused.pop(name, None)
                _restart(tx, "the counters did not break the graph")
            raise
        except Exception as error:
            names = set(state_of(tx.output, _Symbols))
            if not names or isinstance(error, exc.RestartAnalysis):
                raise
            report_if_internal(error)
            _refuse(tx, names, f"a symbol in its place gives {type(error).__name__}")
        for name, cause in known.refused.items():
            from torch._inductor import decisions

            decisions.publish_unchanged(f"the counter {name}", cause)

    @functools.wraps(run)
    def dispatch(tx: Any) -> None:
        is_tried = tx is tx.output.root_tx and (_counters(tx) != _Counters())
        return trial(tx) if is_tried else run(tx)

    return dispatch


def _attribute(source: Any) -> Any:
    while isinstance(source, ChainedSource) and source.name == source.base.name:
        source = source.base
    if isinstance(source, (AttrSource, GenericAttrSource)):
        return source.member
    return source.index if isinstance(source, DictGetItemSource) else None

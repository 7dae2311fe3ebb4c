"""Traces an int attribute that the compiled code itself advances as a symbol: ``dynamic_counters``.

Code that runs ``self.length += 1`` sees another value on each call, so a graph that took the value
for a constant would never be used again. When Dynamo meets such a store, it starts over, and reads
attributes of that name as symbols. Counters with equal values share one symbol, under a guard, so
that layers which each keep their own still share a region's body.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

from torch.fx.experimental.symbolic_shapes import DimDynamic, TrackedFake

from . import exc
from .backend_settings import backend_setting
from .source import AttrSource, ChainedSource, DictGetItemSource, GenericAttrSource


if TYPE_CHECKING:
    from collections.abc import Callable

    from .side_effects import SideEffects
    from .variables.base import VariableTracker
    from .variables.builder import VariableBuilder


def _counter_names(tx: Any) -> set[str]:
    # The log outlives a restart, and no more.
    return vars(tx.speculation_log).setdefault("counter_names", set())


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
            tx = output.root_tx
            before = getattr(getattr(item, "value", None), "__dict__", {}).get(name)
            if (
                type(before) is int
                and name not in _counter_names(tx)
                and value.is_python_constant()
                and type(after := value.as_python_constant()) is int
                and after != before
            ):
                _counter_names(tx).add(name)
                tx.speculation_log.clear()
                raise exc.RestartAnalysis(restart_reason=f"{name} is a counter")
        store_attr(effects, item, name, value, *more, **named)

    return store


def reading_counters(wrap_literal: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method that makes a variable for a number."""

    @functools.wraps(wrap_literal)
    def wrap(builder: VariableBuilder, value: object) -> VariableTracker:
        names = _counter_names(builder.tx)
        if not (names and type(value) is int and _attribute(builder.source) in names):
            return wrap_literal(builder, value)
        from .guards import GuardBuilder, install_guard

        output = builder.tx.output
        by_value = vars(output).setdefault("counters_by_value", {})
        if not hasattr(first := by_value.get(value), "sym_num"):
            by_value[value] = builder.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
            return by_value[value]
        # Two sources of one symbol are guarded to be equal, as two tensors' sizes would be.
        install_guard(builder.source.make_guard(GuardBuilder.TYPE_MATCH))
        output.tracked_fakes.append(TrackedFake(first.sym_num, builder.source, None))
        return first

    return wrap


def _attribute(source: Any) -> object:
    while isinstance(source, ChainedSource) and source.name == source.base.name:
        source = source.base
    if isinstance(source, (AttrSource, GenericAttrSource)):
        return source.member
    return source.index if isinstance(source, DictGetItemSource) else None

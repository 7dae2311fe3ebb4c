"""A compiled function whose guards run at the start of a request, and not for each token."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch


_copies = itertools.count()


@dataclasses.dataclass
class _Call:
    graph: Callable[[list[Any]], Any]
    inputs: list[Any]
    is_steady: bool


# What one request knows of the calls that it has made.
Repeats = dict["Compiled", _Call]


class Compiled:
    def __init__(self, function: Callable[..., Any], how: Mapping[str, Any]) -> None:
        self._function, self._how = function, how
        self._compile(is_one_graph=True)

    def _compile(self, is_one_graph: bool) -> None:
        """Dynamo keeps graphs and a limit on them for each code object, so each gets its own."""
        function, self._is_one_graph = self._function, is_one_graph
        code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
        own = types.FunctionType(code, function.__globals__)
        self._run = torch.compile(own, **{**self._how, "fullgraph": is_one_graph})

    def __call__(self, repeats: Repeats | None, *args: Any) -> Any:
        """Repeat a call that has twice been nothing but one graph on the same tensors."""
        from torch._inductor.cudagraph_partition.direct_replay import watching_calls

        last = repeats.get(self) if repeats else None
        if last and last.is_steady:
            last.graph(last.inputs.copy())
            return None
        with watching_calls() as calls:
            result = self._through_dynamo(args)
        if (
            repeats is not None
            and self._is_one_graph
            and result is None
            and len(calls) == 1
        ):
            graph, inputs, results = calls[0]
            is_same = (
                last
                and last.graph is graph
                and all(map(operator.is_, last.inputs, inputs))
            )
            repeats[self] = _Call(graph, inputs, bool(is_same) and not results)
        return result

    def _through_dynamo(self, args: tuple[Any, ...]) -> Any:
        errors = torch._dynamo.exc
        try:
            return self._run(*args)
        except (
            errors.Unsupported,
            errors.UserError,
            errors.FailOnRecompileLimitHit,
            errors.ShortenTraceback,
        ):
            if not self._is_one_graph or self._how.get("fullgraph"):
                raise
        self._compile(is_one_graph=False)
        return self._run(*args)

"""What a user registers. Each value is checked as it is made, while the user's line is in view."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TYPE_CHECKING

import torch
from torch.compiler._cache_keys.fingerprint import fingerprint
from torch.utils._inductor_settings import checked_configs
from torch.utils._ordered_set import OrderedSet

from .check.comparison import Accuracy


if TYPE_CHECKING:
    from torch._ops import OpOverload


InputGenerator = Callable[[torch.Tensor], torch.Tensor]

DEFAULT_RANGE_UPPER_BOUND = 65536


def label(fn: Callable[..., Any] | None, params: Mapping[str, object]) -> str:
    while isinstance(fn, functools.partial):
        params, fn = {**fn.keywords, **params}, fn.func
    name = "default" if fn is None else getattr(fn, "__name__", type(fn).__name__)
    shown = (
        f"{key}={getattr(value, '__name__', value)}" for key, value in params.items()
    )
    return re.sub(r" at 0x[0-9a-f]+", "", ", ".join([name, *shown]))  # names are stored


@dataclass(frozen=True)
class Unsupported:
    """What a ``supports`` predicate may return instead of False, to have its reason recorded."""

    reason: str

    def __bool__(self) -> bool:
        return False


def _has_parameter(fn: Callable[..., Any] | None, name: str) -> bool:
    try:
        return fn is not None and name in inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return False


class CustomOpConfig:
    """One candidate implementation of a custom op or a pattern.

    Args:
        decomposition: a function with the op's arguments. Without one, the op's own body.
        config_patches: Inductor settings for the kernels that are generated from it.
        supports: a function of the call's fake arguments. If it returns False, the candidate is
            left out of that call, without a warning. A ``decomposition`` that has a parameter of
            this name is passed it instead.
        **params: passed to the function by name. They need not be in the op's schema.

    Example::

        CustomOpConfig(split_k_matmul, splits=16)
        CustomOpConfig(rms_norm, config_patches={"coordinate_descent_tuning": True})
    """

    supports: Callable[..., Any] | None = None

    def __init__(
        self,
        decomposition: Callable[..., Any] | None = None,
        config_patches: dict[str, Any] | None = None,
        **params: Any,
    ) -> None:
        if decomposition is not None and not callable(decomposition):
            raise TypeError(
                f"decomposition must be callable, got {type(decomposition)}"
            )
        self.decomposition = decomposition
        self.config_patches = checked_configs(config_patches) or {}
        if callable(params.get("supports")) and not _has_parameter(
            decomposition, "supports"
        ):
            self.supports = params.pop("supports")
        self.params = params

    def get_decomposition(
        self, default_impl: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        fn = default_impl if self.decomposition is None else self.decomposition
        if not callable(fn):
            raise TypeError(
                f"{self} has no decomposition. Give it one, or pass default_impl."
            )
        return fn

    def __repr__(self) -> str:
        return f"CustomOpConfig({label(self.decomposition, self.params)})"


def checked_candidates(configs: object, what: str) -> tuple[CustomOpConfig, ...]:
    if not isinstance(configs, (list, tuple)):
        raise TypeError(
            f"{what} must be a list or tuple of CustomOpConfig, got {type(configs)}"
        )
    for config in configs:
        if not isinstance(config, CustomOpConfig):
            raise TypeError(
                f"Each config must be a CustomOpConfig object, got {type(config)}. "
                "Wrap a function as CustomOpConfig(function)."
            )
    return tuple(map(_copy, configs))


def _copy(config: CustomOpConfig) -> CustomOpConfig:
    copy = CustomOpConfig(config.decomposition, config.config_patches)
    copy.params, copy.supports = dict(config.params), config.supports
    return copy


@dataclass(frozen=True)
class Dispatch:
    """Tunes each range of ``tensor_name.shape[dim]``; a split point ends its range."""

    tensor_name: str
    dim: int
    split_points: tuple[int, ...]
    upper_bound: int  # the size at which the last, open range is timed
    tune_at: tuple[int, ...] = ()  # a size in each range, in place of its end

    @staticmethod
    def parse(dispatch_on: Any, split_points: Any) -> Dispatch | None:
        if dispatch_on is None and split_points is None:
            return None
        if dispatch_on is None or split_points is None:
            raise ValueError(
                "Both dispatch_on and split_points must be given to tune by size"
            )
        if (
            not isinstance(dispatch_on, dict)
            or not OrderedSet(["tensor_name", "dim"]) <= dispatch_on.keys()
        ):
            raise ValueError(
                "dispatch_on must be a dict like {'tensor_name': 'x', 'dim': 0}, "
                f"got {dispatch_on}"
            )
        name, dim = dispatch_on["tensor_name"], dispatch_on["dim"]
        bound = dispatch_on.get("range_upper_bound", DEFAULT_RANGE_UPPER_BOUND)
        if not isinstance(name, str) or not isinstance(dim, int):
            raise ValueError(
                f"dispatch_on needs a string 'tensor_name' and an integer 'dim', got {dispatch_on}"
            )
        if not isinstance(bound, int) or bound <= 0:
            raise ValueError(
                f"range_upper_bound must be a positive integer, got {bound!r}"
            )
        points = split_points if isinstance(split_points, (list, tuple)) else ()
        if not points or not all(
            isinstance(point, int) and point > 0 for point in points
        ):
            raise ValueError(
                "split_points must be a non-empty list of positive integers"
            )
        if sorted(points) != list(points):
            raise ValueError("split_points must be sorted in ascending order")
        points, tune_at = tuple(dict.fromkeys(points)), dispatch_on.get("tune_at", ())
        spans = list(itertools.pairwise([0, *points, math.inf]))
        if tune_at != () and not (
            isinstance(tune_at, (list, tuple))
            and len(tune_at) == len(spans)
            and all(
                type(x) is int and a < x <= b
                for x, (a, b) in zip(tune_at, spans, strict=True)
            )
        ):
            raise ValueError(
                f"tune_at needs one size in each of the {len(spans)} ranges that split_points "
                f"{list(points)} makes, got {tune_at!r}"
            )
        return Dispatch(name, dim, points, bound, tuple(tune_at))


class Builtin(Protocol):
    """What the tuner asks of a built-in kernel. Its methods take all of a call's arguments."""

    version: int

    def configs(self, arguments: dict[str, Any]) -> list[CustomOpConfig]: ...
    def config(self, **params: Any) -> CustomOpConfig: ...
    def prepare_inputs(self, arguments: dict[str, Any]) -> None: ...
    def why_untimed(self, arguments: dict[str, Any]) -> str | None: ...


@dataclass(frozen=True)
class Registration:
    op: OpOverload | None  # None for a pattern, whose every match has an op of its own
    name: str
    configs: tuple[CustomOpConfig, ...] = ()
    config_generator: (
        Callable[[dict[str, torch.Tensor]], Sequence[CustomOpConfig]] | None
    ) = None
    input_gen_fns: Mapping[str, InputGenerator] = field(default_factory=dict)
    dispatch: Dispatch | None = None
    min_speedup_threshold: float = 1.0
    benchmark_with_cudagraphs: bool = False
    include_fallback: bool = True
    accuracy: Accuracy = field(default_factory=Accuracy)
    # For candidates that save memory: one that takes up to this many times the op's time wins.
    allowed_slowdown: float | None = None
    builtin: Builtin | None = None

    def options_digest(self) -> str:
        """Return a hash of all but the candidates."""
        plain = (
            self.name,
            self.dispatch,
            self.min_speedup_threshold,
            self.include_fallback,
        )
        functions = *vars(self.accuracy).values(), *self.input_gen_fns.items()
        text = repr((self.op, plain, self.benchmark_with_cudagraphs))
        return fingerprint((text, functions), state=False)


def tensor_argument_names(
    op: OpOverload, first: Callable[..., Any] | None
) -> dict[str, str]:
    """Map each name of a tensor argument to the one in the schema.

    A tensor may also go by its name in the first candidate.
    """
    arguments = op._schema.arguments
    names = {
        argument.name: argument.name
        for argument in arguments
        if "Tensor" in str(argument.type)
    }
    try:
        parameters = list(inspect.signature(first).parameters) if first else []
    except (TypeError, ValueError):
        parameters = []
    aliases = zip(parameters, arguments, strict=False)
    return names | {
        alias: argument.name
        for alias, argument in aliases
        if argument.name in names and alias not in names
    }

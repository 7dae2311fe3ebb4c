"""The options of a ``nested_compile_region``.

``import torch`` loads this module, so Inductor is imported only when it is needed.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._inductor_settings import checked_configs, copy_containers


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.fx import Node

    from ..invoke_subgraph import NestedCompileRegionOptions

# The key, in a body's meta and in its calls' meta["custom"], under which PyTorch keeps options.
OPTIONS = "nested_region_config"
# The key, in meta["custom"] of the nodes of an inlined region, of the settings that it keeps.
SAFEGUARDS = "inlined_region_settings"

PARTITIONER_NAMES = ("default_partition", "min_cut_rematerialization_partition")


class NestedCompileBackend(enum.Enum):
    """Who compiles a region when the outer backend leaves that open."""

    INDUCTOR = "inductor"
    DEFAULT = "default"


class RegionOptionsBase:
    """The constructor of ``NestedCompileRegionOptions``, which has two positional forms.

    Args:
        backend: ``INDUCTOR`` marks the region for ``regional_inductor``. ``DEFAULT`` leaves it
            to the outer backend.
        inductor_configs: ``torch._inductor.config`` settings for this region alone.
        partitioner: splits the region's joint graph into forward and backward. A callable like
            ``default_partition``, or the name of one in ``torch._functorch.partitioners``.
        backward_inductor_configs: settings for its backward alone, on top of the others.
        decompositions: functions to trace in the place of operators, in this region alone.
        activation_memory_budget: as in ``torch._functorch.config``, for this region alone.

    When the first argument is not a ``NestedCompileBackend``, positional arguments fill the
    dataclass's fields in order, from ``fw_compiler`` on.
    """

    backend: NestedCompileBackend
    inductor_configs: dict[str, Any] | None
    partitioner: Callable[..., Any] | str | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        values: dict[str, Any] = {field.name: field.default for field in fields}
        order = list(values)
        if args and isinstance(args[0], NestedCompileBackend):
            order = ["backend", "inductor_configs", "partitioner"]
        elif args and isinstance(args[0], str):
            raise TypeError(
                f"Pass a NestedCompileBackend as the backend, not {args[0]!r}"
            )
        if len(args) > len(order):
            raise TypeError(
                f"Region options take at most {len(order)} positional arguments"
            )
        for name in kwargs:
            if name in order[: len(args)]:
                raise TypeError(
                    f"Region options got multiple values for argument {name!r}"
                )
            if name not in values:
                raise TypeError(
                    f"Unknown region option {name!r}; they are {', '.join(values)}"
                )
        values |= dict(zip(order, args, strict=False)) | kwargs
        values["backend"] = NestedCompileBackend(values["backend"])
        for name in ("inductor_configs", "backward_inductor_configs"):
            values[name] = checked_configs(values[name])
        _check_budget(values["activation_memory_budget"])
        _check_partitioner(values["partitioner"])
        vars(self).update(values)
        if validate := getattr(self, "__post_init__", None):
            validate()


def _check_budget(budget: object) -> None:
    if budget is not None and not (
        isinstance(budget, (int, float)) and 0 <= budget <= 1
    ):
        raise ValueError(
            f"activation_memory_budget must be a number from 0 to 1, got {budget!r}"
        )


def _check_partitioner(partitioner: object) -> None:
    if isinstance(partitioner, str):
        if partitioner not in PARTITIONER_NAMES:
            raise ValueError(
                f"Unknown HOP partitioner config: {partitioner}. "
                f"Pass a callable, or one of {', '.join(PARTITIONER_NAMES)}."
            )
    elif partitioner is not None and not callable(partitioner):
        raise TypeError(
            f"partitioner must be a callable or a name, got {partitioner!r}"
        )


def pick_options(
    options: NestedCompileRegionOptions | None,
    backend_options: NestedCompileRegionOptions | None,
) -> NestedCompileRegionOptions | None:
    """Return the one of the decorator's two arguments that was given."""
    if backend_options is None:
        return options
    if options is not None:
        raise ValueError(
            "Got both options= and backend_options=. "
            "Put everything in one NestedCompileRegionOptions and pass it as backend_options=."
        )
    if not isinstance(backend_options, RegionOptionsBase):
        raise TypeError(
            "backend_options must be a NestedCompileRegionOptions, "
            f"got {type(backend_options).__name__}"
        )
    if table := backend_options.decompositions:
        for op in table:
            if not isinstance(op, torch._ops.OpOverload):
                raise TypeError(
                    f"decompositions are keyed by overloads, such as torch.ops.aten.gelu.default; "
                    f"got {op!r}"
                )
        return derive(backend_options, decompositions=_Overrides(table))
    return backend_options


class _Overrides(dict[Any, Any]):
    """Decompositions that go on top of the caller's. Those given as ``options=`` replace them."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Operators cannot be pickled.
        return _overrides_by_name, (
            {op.name(): function for op, function in self.items()},
        )


def _overrides_by_name(table: dict[str, Callable[..., Any]]) -> _Overrides:
    return _Overrides(
        {torch._library.utils.lookup_op(name): fn for name, fn in table.items()}
    )


def decomposition_table(options: NestedCompileRegionOptions) -> dict[Any, Any] | None:
    from torch.fx.experimental import proxy_tensor

    if not isinstance(options.decompositions, _Overrides):
        return options.decompositions
    tracer = proxy_tensor._CURRENT_MAKE_FX_TRACER
    return {**(tracer.decomposition_table if tracer else {}), **options.decompositions}


def derive(
    options: NestedCompileRegionOptions, **fields: object
) -> NestedCompileRegionOptions:
    """Return a copy with other fields. Unlike ``dataclasses.replace``, do not check them again."""
    derived = copy.copy(options)
    vars(derived).update(fields)
    return derived


def settings_of(options: NestedCompileRegionOptions | None) -> dict[str, Any]:
    return getattr(options, "inductor_config_patches", None) or {}


def finalized(options: NestedCompileRegionOptions) -> NestedCompileRegionOptions:
    """Return a private copy, with the settings in the field that Inductor reads."""
    if configs := checked_configs(getattr(options, "inductor_configs", None)):
        patches = {**settings_of(options), **configs}
        options = derive(
            options, inductor_configs=configs, inductor_config_patches=patches
        )
    backward = checked_configs(getattr(options, "backward_inductor_configs", None))
    return derive(options, backward_inductor_configs=backward)


def for_backward(options: NestedCompileRegionOptions) -> NestedCompileRegionOptions:
    """Return the options of the region's backward."""
    patches = settings_of(options)
    if (
        replacement := getattr(options, "bw_inductor_config_patches", None)
    ) is not None:
        patches = {**replacement, **(options.inductor_configs or {})}
    patches = {**patches, **(options.backward_inductor_configs or {})}
    if patches == settings_of(options):
        return options
    return derive(
        options, inductor_config_patches=patches, bw_inductor_config_patches=None
    )


def annotate_call(node: Node, options: NestedCompileRegionOptions) -> None:
    """Put the options on a call, where ``regional_inductor`` and PyTorch's own passes read them."""
    node.meta["custom"] = {**node.meta.get("custom", {}), **annotations_for(options)}


def annotations_for(options: NestedCompileRegionOptions) -> dict[str, Any]:
    custom: dict[str, Any] = {OPTIONS: options}
    if getattr(options, "backend", None) is NestedCompileBackend.INDUCTOR:
        configs = copy_containers(options.inductor_configs or {})
        custom["compile_with_inductor"] = {"inductor_configs": configs}
    if getattr(options, "partitioner", None) is not None:
        custom["partitioner"] = options.partitioner
    return custom

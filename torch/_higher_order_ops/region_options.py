"""The options of a ``nested_compile_region``, and how they travel with its graphs.

``import torch`` loads this module, so Inductor is imported only when it is needed.
"""

from __future__ import annotations

import copy
import dataclasses
import difflib
import enum
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

# The key, in a body's meta and in its calls' meta["custom"], under which PyTorch keeps options.
OPTIONS = "nested_region_config"
# The key, in a body's meta, of the name of the function that it was traced from.
NAME = "nested_region_name"
# The key, in a body's meta, of the positions of the inputs that it writes to.
MUTATED = "nested_region_mutated_inputs"
# The key, in a forward body's meta, of the size of the new buffers that it saves for backward.
SAVED_BYTES = "nested_region_saved_bytes"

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
        values = {field.name: field.default for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        order = list(values)
        if args and isinstance(args[0], NestedCompileBackend):
            order = ["backend", "inductor_configs", "partitioner"]
        elif args and isinstance(args[0], str):
            raise TypeError(f"Pass a NestedCompileBackend as the backend, not {args[0]!r}")
        if len(args) > len(order):
            raise TypeError(f"Region options take at most {len(order)} positional arguments")
        for name in kwargs:
            if name in order[: len(args)]:
                raise TypeError(f"Region options got multiple values for argument {name!r}")
            if name not in values:
                raise TypeError(f"Unknown region option {name!r}; they are {', '.join(values)}")
        values |= dict(zip(order, args, strict=False)) | kwargs
        values["backend"] = NestedCompileBackend(values["backend"])
        for name in ("inductor_configs", "backward_inductor_configs"):
            values[name] = checked_configs(values[name])
        _check_budget(values["activation_memory_budget"])
        _check_partitioner(values["partitioner"])
        vars(self).update(values)
        if validate := getattr(self, "__post_init__", None):
            validate()


def checked_configs(configs: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A private copy of Inductor settings whose keys all exist."""
    if configs is None:
        return None
    if not isinstance(configs, Mapping):
        raise TypeError(f"Inductor settings must be a dict, got {type(configs).__name__}")
    from torch._inductor import config

    known = config._config  # type: ignore[attr-defined]
    for key in configs:
        if key not in known:
            (nearest,) = difflib.get_close_matches(str(key), known, n=1, cutoff=0)
            raise ValueError(f"Invalid inductor config key {key!r}. Did you mean {nearest!r}?")
    return _copy_containers(dict(configs))


def _copy_containers(value: Any) -> Any:
    """A deep copy that keeps passes and other objects themselves, as their owner expects."""
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copy_containers, value))
    return value


def _check_budget(budget: object) -> None:
    if budget is not None and not (isinstance(budget, (int, float)) and 0 <= budget <= 1):
        raise ValueError(f"activation_memory_budget must be a number from 0 to 1, got {budget!r}")


def _check_partitioner(partitioner: object) -> None:
    if isinstance(partitioner, str):
        if partitioner not in PARTITIONER_NAMES:
            raise ValueError(
                f"Unknown HOP partitioner config: {partitioner}. "
                f"Pass a callable, or one of {', '.join(PARTITIONER_NAMES)}."
            )
    elif partitioner is not None and not callable(partitioner):
        raise TypeError(f"partitioner must be a callable or a name, got {partitioner!r}")


def pick_options(options: Any, backend_options: Any) -> Any:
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


def decomposition_table(options: Any) -> dict[Any, Any] | None:
    from torch.fx.experimental import proxy_tensor

    if not isinstance(options.decompositions, _Overrides):
        return options.decompositions
    tracer = proxy_tensor._CURRENT_MAKE_FX_TRACER
    return {**(tracer.decomposition_table if tracer else {}), **options.decompositions}


def derive(options: Any, **fields: object) -> Any:
    """Like ``dataclasses.replace``, for values that were checked already."""
    derived = copy.copy(options)
    vars(derived).update(fields)
    return derived


def settings_of(options: Any) -> dict[str, Any]:
    return getattr(options, "inductor_config_patches", None) or {}


def give_own_function(fn: Callable[..., Any], options: Any) -> tuple[Callable[..., Any], Any]:
    """A function to hang the options on, so that other wrappers of ``fn`` do not get them."""

    @as_wrapper_of(fn)
    def region(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    if options is None:
        # Bound methods and builtins take no attributes, and Dynamo wants a function or a module.
        return fn if isinstance(fn, (types.FunctionType, torch.nn.Module)) else region, None
    if configs := checked_configs(getattr(options, "inductor_configs", None)):
        # inductor_config_patches is the field that Inductor reads.
        patches = {**settings_of(options), **configs}
        options = derive(options, inductor_configs=configs, inductor_config_patches=patches)
    backward = checked_configs(getattr(options, "backward_inductor_configs", None))
    return region, derive(options, backward_inductor_configs=backward)


def as_wrapper_of(fn: Callable[..., Any]) -> Callable[[Any], Any]:
    def decorate(wrapper: Any) -> Any:
        # Dynamo counts recompiles for each code object, which all regions would otherwise share.
        wrapper.__code__ = wrapper.__code__.replace()
        return functools.update_wrapper(wrapper, fn, updated=())

    return decorate


def annotate_call(node: Node, options: Any) -> None:
    custom = {**node.meta.get("custom", {}), OPTIONS: options}
    if getattr(options, "backend", None) is NestedCompileBackend.INDUCTOR:
        configs = _copy_containers(options.inductor_configs or {})
        custom["compile_with_inductor"] = {"inductor_configs": configs}
    if getattr(options, "partitioner", None) is not None:
        custom["partitioner"] = options.partitioner
    node.meta["custom"] = custom


def inherit_meta(body: GraphModule, traced_from: Any, same_signature: bool = True) -> None:
    """Tracing makes a new module, which must remember the region that it stands for."""
    while inner := getattr(traced_from, "subgraph", getattr(traced_from, "orig_callable", None)):
        traced_from = inner  # functionalization wraps the module
    meta = getattr(traced_from, "meta", {})
    keys = (OPTIONS, NAME, SAVED_BYTES, MUTATED) if same_signature else (OPTIONS, NAME)
    body.meta.update({key: meta[key] for key in keys if key in meta})


def body_of(owner: GraphModule, node: Node) -> GraphModule | None:
    """The body that ``node`` calls, also through ``auto_functionalized`` or ``with_effects``."""
    hop = torch.ops.higher_order.invoke_subgraph
    if node.op != "call_function" or not isinstance(node.target, torch._ops.HigherOrderOperator):
        return None
    if node.target is hop or any(argument is hop for argument in node.args[:2]):
        for source in node.all_input_nodes:
            if source.op == "get_attr":
                body = torch.fx.graph_module._get_attr(owner, source.target)
                if isinstance(body, GraphModule):
                    return body
    return None


def calls_in(gm: GraphModule) -> Iterator[tuple[Node, GraphModule]]:
    """The region calls of one graph, with their bodies."""
    for node in list(gm.graph.nodes):
        if (body := body_of(gm, node)) is not None:
            yield node, body

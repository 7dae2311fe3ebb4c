"""When two calls may share a traced region, and what happens when a region cannot be traced."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops import region_options
from torch._higher_order_ops.region_autograd import ambient_state
from torch._higher_order_ops.region_graphs import CannotKeepRegion, value_of
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import config, exc, region_examples

STATE = "nested_region_state"
_INHERITS = "nested_region_enclosing_options"
_INTERNAL_ERRORS = AssertionError, AttributeError, LookupError, NotImplementedError, TypeError

# Of the regions that are being traced, from the outermost on.
_enclosing: list[Any] = []
_warned: set[tuple[str, str]] = set()


class RegionInlinedWarning(UserWarning):
    pass


def _inlined_regions(tx: Any) -> set[str]:
    # The log outlives a restart, and no more.
    return vars(tx.speculation_log).setdefault("inlined_regions", set())


def unmarked_regions(tx: Any) -> set[str]:
    """Return the names of this frame's regions that Dynamo found, and the user did not mark."""
    return vars(tx.speculation_log).setdefault("unmarked_regions", set())


def in_region() -> bool:
    return bool(_enclosing)


def record_inlined(tx: Any, name: str, cause: str) -> None:
    """Put the cause in the record of decisions, once for each frame."""
    from torch._inductor import decisions

    recorded = vars(tx.speculation_log).setdefault("recorded_causes", set())
    if (name, cause) not in recorded:
        recorded.add((name, cause))
        decisions.publish([{"kind": "inlined", "name": name, "cause": cause}])


def restart_inlined(tx: Any, name: str, cause: str) -> NoReturn:
    """Has the frame traced again, with plain calls in the region's place."""
    if name in unmarked_regions(tx):
        record_inlined(tx, name, cause)
    else:
        _report_inlined(name, cause)
    _inlined_regions(tx).add(name)
    tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason=cause) from None


def _report_inlined(name: str, cause: str) -> None:
    if config.strict_compile_regions:
        raise exc.TorchDynamoException(
            f"The region {name} cannot be kept, because {cause}. Change it, or turn "
            "torch._dynamo.config.strict_compile_regions off to have it inlined."
        )
    if (name, cause) not in _warned:
        _warned.add((name, cause))
        warnings.warn(
            f"The region {name} was inlined and its options were not applied, because {cause}.",
            RegionInlinedWarning,
            stacklevel=1,
        )


@contextlib.contextmanager
def entered_from_export(function: Any) -> Iterator[None]:
    """Around one call that non-strict export hands to Dynamo. A failure skips the block."""
    try:
        with config.patch(replay_side_effects=True, side_effect_replay_policy="silent"):
            yield
    except exc.TorchDynamoException as error:
        if config.strict_compile_regions:
            raise
        _report_inlined(_name_of(inspect.unwrap(function)), _untraceable(first_line(error)))


def _untraceable(reason: str) -> str:
    return f"tracing it as one graph failed ({reason})"


def mark_body(body: GraphModule, variable: Any) -> None:
    """Before the body is compared with earlier ones."""
    body.meta[region_options.NAME] = region_name(variable.realize())
    body.meta[STATE] = ambient_state()
    region_examples.remember(body)
    if options := _options(variable):
        body.meta[region_options.OPTIONS] = options
    if inherited := tuple(filter(None, _enclosing[:-1])):
        body.meta[_INHERITS] = inherited


def _options(variable: Any) -> Any:
    return getattr(getattr(variable, "fn", None), "__marked_compile_region_config__", None)


def region_name(variable: Any) -> str:
    target = inspect.unwrap(vars(variable).get("fn", vars(variable).get("value")))
    if target is None:  # made inside the compiled function
        return variable.get_name() if hasattr(variable, "get_name") else variable.python_type_name()
    return _name_of(target)


def _name_of(target: Any) -> str:
    name = getattr(target, "__qualname__", type(target).__qualname__)
    return f"{name}:{target.__code__.co_firstlineno}" if name.endswith("<lambda>") else name


def same_details(a: GraphModule, b: GraphModule) -> bool:
    """What comparing two graphs' operands pair by pair does not see."""
    keys = (STATE, region_options.OPTIONS, _INHERITS)
    return (
        [a.meta.get(key) for key in keys] == [b.meta.get(key) for key in keys]
        and len(a.graph.nodes) == len(b.graph.nodes)
        and all(
            _details(x) == _details(y) for x, y in zip(a.graph.nodes, b.graph.nodes, strict=True)
        )
    )


def _details(node: Node) -> object:
    if node.op == "placeholder":
        return _kind(value_of(node)), region_examples.traced_traits(node)
    leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    numbers = [repr(leaf) for leaf in leaves if isinstance(leaf, (int, float, complex))]
    return structure, numbers, node.meta.get("custom")


def _kind(value: object) -> object:
    if is_traceable_wrapper_subclass(value):
        names, context = value.__tensor_flatten__()
        return type(value), names, repr(context), [_part(getattr(value, name)) for name in names]
    return isinstance(value, torch.Tensor)


def _part(value: Any) -> object:
    if not isinstance(value, torch.Tensor):  # such as a DTensor's mesh
        return getattr(value, "real_obj", value)
    return _kind(value), value.dtype, str(value.shape), str(value.stride())


# While a region's trace is being recorded, all that the interpreter has put on its stack.
touched: list[Any] | None = None


@contextlib.contextmanager
def recording_variables() -> Iterator[list[Any]]:
    global touched
    outer, touched = touched, []
    try:
        yield touched
    finally:
        touched = outer


def reusing_traces(trace_region: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(trace_region)
    def call(self: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        from .region_reuse import reuse_or_trace

        return reuse_or_trace(lambda: trace_region(self, tx, args, kwargs), tx, args, kwargs)

    return call


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def refuse_hook() -> None:
    """Such a hook needs a gradient that is summed over both sides of the border."""
    if _enclosing:
        raise CannotKeepRegion("it puts a hook on a tensor that the compiled function made")


def _refuse_transforms() -> None:
    has_duals = torch.autograd.forward_ad._current_level >= 0
    if has_duals or torch._C._functorch.peek_interpreter_stack() is not None:
        raise CannotKeepRegion("it is called under a torch.func transform or forward-mode AD")


def inline_if_untraceable(trace_region: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(trace_region)
    def call(self: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function = args[0].realize()
        name = region_name(function)
        if name in _inlined_regions(tx):
            return function.call_function(tx, list(args[1:]), kwargs)
        _enclosing.append(_options(function))
        try:
            _refuse_transforms()
            at_entry = ambient_state()
            # A symbolic float cannot cross the border, so those first met inside are constants.
            with config.patch(specialize_float=True):
                result = trace_region(self, tx, args, kwargs)
            if ambient_state() != at_entry:
                raise CannotKeepRegion("it leaves the grad mode, autocast or the like changed")
            return result
        except CannotKeepRegion as cause:
            restart_inlined(tx, name, str(cause))
        except exc.ObservedException as error:
            restart_inlined(tx, name, f"it raises {type(error).__name__.removeprefix('Observed')}")
        except exc.Unsupported as error:
            restart_inlined(tx, name, _untraceable(first_line(error)))
        except _INTERNAL_ERRORS as error:
            # Subgraph tracing has gaps of its own. A fault in the user's code comes up again.
            restart_inlined(tx, name, _untraceable(f"{type(error).__name__}: {first_line(error)}"))
        finally:
            _enclosing.pop()

    return call

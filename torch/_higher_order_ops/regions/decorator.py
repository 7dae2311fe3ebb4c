"""The functions that ``nested_compile_region`` puts around the user's."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, TYPE_CHECKING

import torch

from .options import finalized, settings_of


if TYPE_CHECKING:
    from ..invoke_subgraph import NestedCompileRegionOptions

Function = Callable[..., Any]


def keeping_state_bound(
    reuse_hash_fn: Function | None = None,
) -> Callable[[Callable[[Function], Any]], Callable[[Function], Function]]:
    """Have the decorator return a bound method for a callable that holds state.

    ``deepcopy`` copies the object that a method is bound to, but shares a function's closure. The
    copy of a model would otherwise run the original's weights.
    """

    def bind(decorate: Callable[[Function], Any], fn: Function) -> Function:
        if not (parts := _function_and_state(fn)):
            return decorate(fn)
        function, state = parts
        if reuse_hash_fn is None:
            return types.MethodType(decorate(function), state)
        # The user's hash function does not expect the state among the arguments.
        wrapper = decorate(_clone(function))
        marked = wrapper.__marked_compile_region_fn__
        marked.__marked_compile_region_reuse_hash_fn__ = lambda _, *a, **k: (
            reuse_hash_fn(*a, **k)
        )
        return types.MethodType(wrapper, state)

    return lambda decorate: functools.partial(bind, decorate)


def _function_and_state(fn: Function) -> tuple[types.FunctionType, object] | None:
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, types.FunctionType):
        return fn.__func__, fn.__self__
    is_operator = isinstance(fn, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket))
    is_instance = isinstance(type(fn).__call__, types.FunctionType) and not is_operator
    cls: type = type(fn)
    return (
        (_caller_for(cls), fn)
        if is_instance or isinstance(fn, functools.partial)
        else None
    )


@functools.cache
def _caller_for(cls: type) -> Any:
    """Return a function that calls its first argument: one for each class, like a method."""

    def call(target: Function, /, *args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    call.__name__, call.__qualname__ = cls.__name__, cls.__qualname__
    return call


def _clone(fn: types.FunctionType) -> Function:
    clone = types.FunctionType(
        fn.__code__, fn.__globals__, None, fn.__defaults__, fn.__closure__
    )
    clone.__kwdefaults__, clone.__qualname__ = fn.__kwdefaults__, fn.__qualname__
    return clone


def give_own_function(
    fn: Function, options: NestedCompileRegionOptions | None
) -> tuple[Function, NestedCompileRegionOptions | None]:
    """Return a function to hang the options on, so that other wrappers of ``fn`` lack them."""

    @as_wrapper_of(fn)
    def region(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    if options is None:
        # Builtins take no attributes, and Dynamo wants a function.
        return fn if isinstance(fn, types.FunctionType) else region, None
    from .phases import safeguards

    options = finalized(options)
    if safeguards(settings_of(options)):
        _never_compile_frame(region)
    return region, options


def as_wrapper_of(fn: Function) -> Callable[[Any], Any]:
    def decorate(wrapper: Any) -> Any:
        # Dynamo counts recompiles for each code object, which all regions would otherwise share.
        wrapper.__code__ = wrapper.__code__.replace()
        return functools.update_wrapper(wrapper, fn, updated=())

    return decorate


def _never_compile_frame(region: Function) -> None:
    """Have the region run eagerly after a graph break in it.

    Only then does Python call it. The graphs of its pieces would know nothing of its settings.
    """
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(
        region.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    )

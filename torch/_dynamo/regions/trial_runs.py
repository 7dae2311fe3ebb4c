"""Runs a body on fake tensors, to learn what its graph does not show."""

from __future__ import annotations

import contextlib
from typing import Any, TYPE_CHECKING

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.regions.autograd import is_custom_step, steps_behind
from torch._higher_order_ops.regions.info import region_info, update_info
from torch._higher_order_ops.regions.refusals import CannotKeepRegion, Refusal
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx._analysis.errors import first_line, report_if_internal
from torch.fx._analysis.values import inputs_of, storages, value_of

from ..utils import _disable_saved_tensors_hooks_during_tracing


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx import GraphModule


def needs_gradient(value: object) -> bool:
    return getattr(value, "requires_grad", False)


@contextlib.contextmanager
def _running(body: GraphModule, fake_mode: FakeTensorMode) -> Iterator[None]:
    state = region_info(body).state
    if state is None or fake_mode.shape_env is None:
        raise AssertionError("expected state and fake_mode.shape_env to be set")
    with (
        fake_mode,
        fake_mode.shape_env.ignore_fresh_unbacked_symbols(),
        enable_python_dispatcher(),
        _disable_saved_tensors_hooks_during_tracing(),
        state.restored(),
    ):
        yield


@contextlib.contextmanager
def _functionalizing() -> Iterator[FunctionalTensorMode]:
    """Version counters miss the writes of batch norm, Triton kernels and some custom ops."""
    with (
        torch._C._ExcludeDispatchKeyGuard(
            torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        ),
        FunctionalTensorMode(_allow_token_discovery=True) as mode,
    ):
        try:
            yield mode
        except CannotKeepRegion:
            raise
        except Exception as error:
            report_if_internal(error)
            raise CannotKeepRegion(
                Refusal.CANNOT_RUN_ALONE, first_line(error)
            ) from error


def _leaves(body: GraphModule, trains: bool) -> list[Any]:
    return [
        x.detach().requires_grad_(trains and x.requires_grad)
        if torch.is_tensor(x)
        else x
        for x in map(value_of, inputs_of(body))
    ]


def writes_and_effects(
    body: GraphModule, fake_mode: FakeTensorMode
) -> tuple[tuple[int, ...], bool]:
    """Return the inputs that the body writes to, and whether it has an op with an effect token."""
    from torch._functorch._aot_autograd import functional_utils

    with _running(body, fake_mode):
        examples = _leaves(body, trains=False)
        with _functionalizing() as mode:
            inputs = [functional_utils.to_fun(example) for example in examples]
            body(*inputs)
            tensors = {
                i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor)
            }
            for position, tensor in tensors.items():
                functional_utils.sync_functional_tensor(tensor)
                if functional_utils.has_metadata_mutation(
                    tensor, examples[position], check_only_storage_mutation=False
                ):
                    raise CannotKeepRegion(Refusal.RESHAPES_INPUT)
            written = (
                i for i, x in tensors.items() if functional_utils.has_data_mutation(x)
            )
            return tuple(written), bool(mode._tokens)


def examine_backward(body: GraphModule, fake_mode: FakeTensorMode) -> list[int]:
    """Refuse a backward that a region cannot have. Return the inputs that get no gradient."""
    with _running(body, fake_mode), torch.enable_grad():
        inputs = _leaves(body, trains=True)
        results = body(*inputs)  # which keep the steps alive
        steps = steps_behind(getattr(x, "grad_fn", None) for x in results)
        flags = "_saved_sparse", "_saved_sparse_grad"
        if any(getattr(step, flag, False) for step in steps for flag in flags):
            raise CannotKeepRegion(Refusal.SPARSE_GRADIENT)
        if any(map(is_custom_step, steps)):
            update_info(body, has_custom_backward=True)
            _refuse_effects_of_backward(body)
    leaves = {id(getattr(step, "variable", None)) for step in steps}
    return [
        i for i, x in enumerate(inputs) if needs_gradient(x) and id(x) not in leaves
    ]


def _refuse_effects_of_backward(body: GraphModule) -> None:
    from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun

    examples = _leaves(body, trains=True)
    with _functionalizing() as mode, torch.autograd.set_multithreading_enabled(False):
        inputs = [*map(to_fun, examples)]
        results = body(*inputs)
        visible = [x for x in (*inputs, *results) if torch.is_tensor(x)]
        before = [*map(from_fun, visible)]
        trained = [*filter(needs_gradient, results)]
        tangents = [*map(torch.ones_like, trained)]
        wanted = [*filter(needs_gradient, inputs)]
        gradients = torch.autograd.grad(trained, wanted, tangents, allow_unused=True)
        # Under functionalization, a write gives the tensor new memory.
        if storages([*map(from_fun, visible)]) != storages(before):
            raise CannotKeepRegion(Refusal.WRITES_IN_BACKWARD)
        if any(x is not None and x.layout != torch.strided for x in gradients):
            raise CannotKeepRegion(Refusal.SPARSE_GRADIENT)
        if mode._tokens:
            raise CannotKeepRegion(Refusal.ORDERED_EFFECT)

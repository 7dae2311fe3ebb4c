"""Runs a body on fake tensors, to learn what its graph does not show."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.regions.graphs import inputs_of, value_of
from torch._higher_order_ops.regions.info import region_info
from torch._higher_order_ops.regions.refusals import (
    CannotKeepRegion,
    first_line,
    Refusal,
)
from torch._subclasses.functional_tensor import FunctionalTensorMode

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


def writes_and_effects(
    body: GraphModule, fake_mode: FakeTensorMode
) -> tuple[tuple[int, ...], bool]:
    """Return the inputs that the body writes to, and whether it has an op with an effect token.

    This functionalizes it, since version counters miss batch norm, Triton kernels and some custom
    ops.
    """
    from torch._functorch._aot_autograd import functional_utils

    with _running(body, fake_mode):
        examples = [
            x.detach() if torch.is_tensor(x) else x
            for x in map(value_of, inputs_of(body))
        ]
        with (
            torch._C._ExcludeDispatchKeyGuard(
                torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
            ),
            FunctionalTensorMode(_allow_token_discovery=True) as mode,
        ):
            inputs = [functional_utils.to_fun(example) for example in examples]
            try:
                body(*inputs)
            except Exception as error:
                raise CannotKeepRegion(
                    Refusal.CANNOT_RUN_ALONE, first_line(error)
                ) from error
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


def inputs_without_gradient(body: GraphModule, fake_mode: FakeTensorMode) -> list[int]:
    """Return the inputs that ask for a gradient, though no result passes one back to them."""
    with _running(body, fake_mode), torch.enable_grad():
        inputs = [
            x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
            for x in map(value_of, inputs_of(body))
        ]
        results = body(*inputs)
    reached = {getattr(result, "grad_fn", None) for result in results}
    pending = list(reached)
    while pending:
        earlier = {
            step for step, _ in getattr(pending.pop(), "next_functions", ())
        } - reached
        reached |= earlier
        pending.extend(earlier)
    leaves = {id(getattr(step, "variable", None)) for step in reached}
    return [
        i for i, x in enumerate(inputs) if needs_gradient(x) and id(x) not in leaves
    ]

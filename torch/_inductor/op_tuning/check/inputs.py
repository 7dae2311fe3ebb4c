"""Makes up real inputs for a call, without touching the user's tensors or random state."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any, TYPE_CHECKING

import torch
from torch._library.fake_class_registry import FakeScriptObject
from torch._prims_common import compute_required_storage_length

from ..opaque import real_copy


if TYPE_CHECKING:
    from ..call import Call
    from ..options import InputGenerator


# Gives a possibly symbolic size its value for one tuning run.
Resolve = Callable[[Any], int]
_ZERO = range(1)
_LONGEST_PERMUTATION = 1 << 24


class Floats(enum.Enum):
    """Each value is the words for it in a verdict."""

    NORMAL = "on values of both signs"
    POSITIVE = "on positive values"
    FAR_FROM_ZERO = "on large positive values"
    SMALL = "on small values"  # which show a missing epsilon
    LARGE = "on large values"  # which show an overflow or a missing clamp

    def fill(self, tensor: torch.Tensor) -> None:
        small = 2**-8 if tensor.dtype == torch.float16 else 1e-3
        if self in (Floats.POSITIVE, Floats.FAR_FROM_ZERO):
            tensor.uniform_(*((0.1, 0.9) if self is Floats.POSITIVE else (20, 200)))
        else:
            tensor.normal_(0, {Floats.SMALL: small, Floats.LARGE: 30}.get(self, 1))


def random_state(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [bytes(state.tolist()) for state in states]


def make_inputs(
    call: Call,
    resolve: Resolve,
    generators: Mapping[str, InputGenerator],
    ranges: Mapping[int, range],
    floats: Floats = Floats.NORMAL,
    only: int | None = None,
) -> list[Any]:
    """Make real inputs for the call.

    With ``only``, the inputs at all other positions get normal floats.
    """
    inputs = []
    for position, (name, fake) in enumerate(
        zip(call.input_names, call.inputs, strict=True)
    ):
        own = floats if only in (None, position) else Floats.NORMAL
        value = make_value(fake, resolve, ranges.get(position, _ZERO), own)
        inputs.append(
            _generated(name, value, generators[name]) if name in generators else value
        )
    return inputs


def make_value(
    fake: Any, resolve: Resolve, span: range = _ZERO, floats: Floats = Floats.NORMAL
) -> Any:
    if not isinstance(fake, torch.Tensor):
        return real_copy(fake) if isinstance(fake, FakeScriptObject) else resolve(fake)
    shape, strides = list(map(resolve, fake.shape)), list(map(resolve, fake.stride()))
    length = compute_required_storage_length(shape, strides, 0)
    if fake.dtype == torch.bool:
        storage = torch.rand(length, device=fake.device) < 0.5
    elif fake.is_floating_point() or fake.is_complex():
        # Types of one byte have no random kernels.
        dtype = fake.dtype if fake.dtype.itemsize > 1 else torch.float32
        storage = torch.empty(length, dtype=dtype, device=fake.device)
        floats.fill(storage)
    elif span.start or span.stop > _LONGEST_PERMUTATION:
        storage = torch.randint(span.start, span.stop, (length,), device=fake.device)
    else:
        # Distinct where they can be: a scatter to repeated indices has no one right answer.
        storage = (
            torch.randperm(max(length, span.stop), device=fake.device)[:length]
            % span.stop
        )
    return storage.to(fake.dtype).as_strided(shape, strides)


def _generated(
    name: str, template: torch.Tensor, generate: InputGenerator
) -> torch.Tensor:
    """Return the generator's values in the layout that the call has."""
    values = generate(template)
    if not isinstance(values, torch.Tensor) or values.shape != template.shape:
        got = (
            f"shape {tuple(values.shape)}"
            if isinstance(values, torch.Tensor)
            else repr(values)
        )
        raise ValueError(
            f"input_gen_fns[{name!r}] returned {got}. "
            f"Return a tensor shaped like its argument, here {tuple(template.shape)}."
        )
    once = tuple(
        slice(1) if stride == 0 else slice(None) for stride in template.stride()
    )
    template[once] = values[once].to(template.device, template.dtype, copy=True)
    return template

"""The global state that changes which operators a body runs, without showing in Dynamo's graph."""

from __future__ import annotations

import contextlib
import functools
from typing import NamedTuple, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Iterator


# For each device type: its name, whether autocast is on, and to which dtype.
AutocastState = tuple[tuple[str, bool, torch.dtype], ...]


def autocast_state() -> AutocastState:
    return tuple(
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in torch._C._autocast_supported_devices()
    )


@functools.cache
def _settle_attention_order() -> None:
    """CUDA's first choice of an attention kernel reorders the backends. That is no user's doing."""
    from torch.nn.attention import sdpa_kernel, SDPBackend
    from torch.utils._python_dispatch import _disable_current_modes

    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        sdpa_kernel(SDPBackend.MATH),
    ):
        nothing = torch.empty(0, 1, 1, 8, device="cuda")
        torch._fused_sdp_choice(nothing, nothing, nothing)


class AmbientState(NamedTuple):
    autocast: AutocastState
    attention_backends: tuple[str, ...]
    default_dtype: torch.dtype
    deterministic: bool
    grad_enabled: bool

    @staticmethod
    def current() -> AmbientState:
        from torch.nn.attention import _cur_sdpa_kernel_backends

        if torch.cuda.is_initialized():
            _settle_attention_order()
        return AmbientState(
            autocast_state(),
            tuple(
                backend.name
                for backend in _cur_sdpa_kernel_backends(with_priority=True)
            ),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_grad_enabled(),
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put this state in force, apart from the grad mode. If the block changes that, undo it."""
        from torch.nn.attention import sdpa_kernel, SDPBackend

        before = autocast_state(), torch.get_default_dtype()
        _set_dtypes(self.autocast, self.default_dtype)
        try:
            backends = [getattr(SDPBackend, name) for name in self.attention_backends]
            with sdpa_kernel(backends, set_priority=True):
                with torch.set_grad_enabled(torch.is_grad_enabled()):
                    yield
        finally:
            _set_dtypes(*before)


def _set_dtypes(autocast: AutocastState, default: torch.dtype) -> None:
    torch.set_default_dtype(default)
    for device, enabled, dtype in autocast:
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)

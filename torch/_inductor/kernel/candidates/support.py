"""Where the built-in kernels run."""

from __future__ import annotations

import triton

import torch

from ...op_tuning.options import Unsupported


def runs_on(tensor: torch.Tensor) -> bool | Unsupported:
    """Return whether the kernels compute on this tensor's device and in its dtype."""
    if triton.knobs.runtime.interpret:
        return tensor.dtype == torch.float16 or Unsupported(
            f"Triton's interpreter runs it in float16, not {tensor.dtype}"
        )
    if not tensor.is_cuda or torch.version.hip:
        return Unsupported(
            f"it runs on NVIDIA GPUs, not on this {tensor.device.type} device"
        )
    if torch.cuda.get_device_capability(tensor.device) < (8, 0):
        return Unsupported("it needs compute capability 8.0 or higher")
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        return Unsupported(f"it computes in bfloat16 and float16, not {tensor.dtype}")
    return True


def card_limits(device: torch.device) -> tuple[int, int]:
    """Return the number of multiprocessors, and the bytes of shared memory that a program gets."""
    if device.type != "cuda" or torch.version.hip:
        return 4, 1 << 20  # the interpreter has neither
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin  # type: ignore[attr-defined]

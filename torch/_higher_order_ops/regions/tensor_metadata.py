"""What tells two tensor subclasses apart, beyond their own shapes and dtypes."""

from __future__ import annotations

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def subclass_metadata(value: object) -> object:
    """Return a value that is equal for tensors that wrap alike. It need not be hashable."""
    if not is_traceable_wrapper_subclass(value):
        return isinstance(value, torch.Tensor)
    names, context = value.__tensor_flatten__()
    inner = [_inner_metadata(getattr(value, name)) for name in names]
    # The text comes first, so that comparing different symbolic sizes adds no guard.
    return type(value), names, repr(context), context, inner


def _inner_metadata(value: object) -> object:
    if not isinstance(value, torch.Tensor):  # such as a DTensor's mesh
        return getattr(value, "real_obj", value)
    layout = str((value.shape, value.stride(), value.storage_offset()))
    return subclass_metadata(value), value.dtype, layout

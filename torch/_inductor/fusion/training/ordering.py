"""An op that makes backward depend on tensors without reading them."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("inductor::one_after", mutates_args=())
def one_after(results: list[Tensor]) -> Tensor:
    """Return a one that depends on forward's results.

    Gradients are multiplied by this, so that no backward kernel is fused with a forward
    one.
    """
    return torch.ones((), device=results[0].device)


one_after.register_fake(lambda results: torch.empty((), device=results[0].device))

"""Writes to a tensor that does not start where its storage does.

A graph's input is a pointer to its first element. Nothing guards its storage offset, so generated
code may neither add that offset again nor read what lies before the pointer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._prims_common import (
    clone_preserve_strides,
    compute_required_storage_length,
)
from torch._subclasses.functional_tensor import FunctionalTensor


def clone_from_offset(x: torch.Tensor) -> torch.Tensor:
    """Clone a tensor with its strides and its offset, and read nothing before its first element."""
    # Imported here because it loads sympy, and `import torch` loads this file.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    offset = x.storage_offset()
    if statically_known_true(offset == 0):
        return clone_preserve_strides(x)
    length = compute_required_storage_length(x.shape, x.stride(), 0)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        own = x.as_strided((length,), (1,), offset)
        padded = torch.constant_pad_nd(own, (offset, 0))
        return padded.as_strided(x.shape, x.stride(), offset)


def current_layouts(base: Any, view: Any) -> tuple[Any, Any]:
    """Return tensors whose offsets can be compared.

    A write may move a base to new memory, and a ``FunctionalTensor`` goes on giving its old offset.
    """
    if not (isinstance(base, FunctionalTensor) and isinstance(view, FunctionalTensor)):
        return base, view
    torch._sync(base)
    torch._sync(view)
    return base.elem, view.elem


def at_traced_offsets(body: torch.fx.GraphModule, examples: list[Any]) -> list[Any]:
    """Return a call's examples at the offsets from which the body's ``as_strided`` calls count."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    def moved(given: Any, node: torch.fx.Node) -> Any:
        taken: Any = node.meta.get("val")
        if not all(
            torch.is_tensor(x) and x.layout == torch.strided for x in (given, taken)
        ) or statically_known_true(given.storage_offset() == taken.storage_offset()):
            return given
        with given.fake_mode:
            layout = given.shape, given.stride(), taken.storage_offset()
            memory = given.new_empty(compute_required_storage_length(*layout))
            return memory.as_strided(*layout)

    return [*map(moved, examples, body.graph.find_nodes(op="placeholder"))]

"""What the stages know about a region's body. See Note [Life of a region]."""

from __future__ import annotations

import contextlib
import dataclasses
from contextlib import AbstractContextManager
from typing import Any, TYPE_CHECKING

from .options import OPTIONS, settings_of


if TYPE_CHECKING:
    import torch
    from torch.fx import GraphModule

    from ..invoke_subgraph import NestedCompileRegionOptions
    from .ambient import AmbientState

_KEY = "nested_region_info"


@dataclasses.dataclass(frozen=True)
class TracedValues:
    """By node name, what a body's fake values were when it was traced."""

    inputs: dict[str, torch.Tensor]
    requires_grad: dict[str, bool]


@dataclasses.dataclass(frozen=True)
class RegionInfo:
    """The defaults describe a graph that was not traced from a region."""

    # Tells the frame's regions apart. Their names may be equal, and only serve in messages.
    identity: int | None = None
    name: str = "?"
    options: NestedCompileRegionOptions | None = None
    # Those of the regions around it, from the outermost on.
    enclosing_options: tuple[NestedCompileRegionOptions, ...] = ()
    # Only in Dynamo's graph. The traced values last until the boundary is normalized.
    state: AmbientState | None = None
    traced_values: TracedValues | None = None
    # The positions of the inputs that it writes to, if they are known.
    mutated_inputs: tuple[int, ...] | None = None
    # Whether its backward runs code that is not torch's own, such as an autograd.Function's.
    has_custom_backward: bool = False
    # Whether it was traced under functionalization.
    is_functional: bool = False
    # Whether a checkpoint around its calls will run them again anyway, for the ops after them.
    recomputed_by_caller: bool = False
    # The positions that get a weight or a buffer in every call.
    static_inputs: tuple[int, ...] = ()
    # The size of the new buffers that a partitioned forward saves for backward.
    saved_bytes: int = 0


def unwrapped_body(body: object) -> object:
    """Return the module behind the wrappers that functionalization and autograd put around it."""
    while inner := getattr(body, "subgraph", getattr(body, "orig_callable", None)):
        body = inner
    return body


def region_info(body: object) -> RegionInfo:
    meta = getattr(body, "meta", {})
    # PyTorch's own passes read and replace the options, so those stay under its key.
    return dataclasses.replace(meta.get(_KEY, RegionInfo()), options=meta.get(OPTIONS))


def update_info(body: GraphModule, **fields: Any) -> None:
    if (options := fields.pop("options", None)) is not None:
        body.meta[OPTIONS] = options
    body.meta[_KEY] = dataclasses.replace(body.meta.get(_KEY, RegionInfo()), **fields)


def inherit_info(
    body: GraphModule, traced_from: object, same_signature: bool = True
) -> None:
    """Tell a module that tracing has made which region it stands for."""
    info = region_info(unwrapped_body(traced_from))
    names = [
        "identity",
        "name",
        "options",
        "recomputed_by_caller",
        "has_custom_backward",
    ]
    names += ["mutated_inputs", "saved_bytes"] * same_signature
    if info != RegionInfo():
        update_info(body, **{name: getattr(info, name) for name in names})


def own_settings(body: object) -> dict[str, Any]:
    """Return the Inductor settings that the body's region was given."""
    return settings_of(getattr(body, "meta", {}).get(OPTIONS))


def settings_in_force(body: object) -> AbstractContextManager[Any]:
    """Put a region's settings in force, on top of those of the regions around it."""
    if not (settings := own_settings(unwrapped_body(body))):
        return contextlib.nullcontext()
    from torch._inductor import config

    if settings.get("triton.cudagraphs"):
        settings = {**settings, "triton.cudagraph_regions_only": False}
    return config.patch(settings)

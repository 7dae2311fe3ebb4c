"""Carries a region's options through ``torch.export.save``, which stores annotations as JSON."""

from __future__ import annotations

import dataclasses
import json
import warnings
from typing import Any, TYPE_CHECKING

from torch.fx._analysis.values import graphs_in, owner_of

from ..invoke_subgraph import NestedCompileRegionOptions
from .graphs import body_of, calls_in
from .info import region_info, update_info
from .options import annotations_for, finalized, OPTIONS


if TYPE_CHECKING:
    from torch.fx import GraphModule, Node


def encode_annotations(node: Node) -> dict[str, Any]:
    """Return a node's annotations, with the fields of its region's options in their place."""
    custom = node.meta.get("custom") or {}
    # Non-strict export leaves the options only on the body.
    options = custom.get(OPTIONS) or region_info(body_of(owner_of(node), node)).options
    if not isinstance(options, NestedCompileRegionOptions):
        return custom
    fields = {
        field.name: getattr(options, field.name)
        for field in dataclasses.fields(options)
    }
    fields["backend"] = options.backend.value
    if fields["inductor_configs"] and "inductor_config_patches" in fields:
        patches = fields["inductor_config_patches"].items()
        fields["inductor_config_patches"] = {
            key: value
            for key, value in patches
            if key not in fields["inductor_configs"]
        }
    for name in fields:
        if "_config" in name and fields[name]:
            fields[name] = _storable(dict(fields[name]))
    derived = annotations_for(options)
    rest = {key: value for key, value in custom.items() if key not in derived}
    return {
        **rest,
        OPTIONS: {
            name: value
            for name, value in _storable(fields).items()
            if value is not None
        },
    }


def _storable(values: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in values.items():
        try:
            json.dumps(value)
        except TypeError:
            warnings.warn(
                f"A region's {name} is not saved, because a saved program holds no Python "
                "objects. The loaded program computes the same, and compiles without it.",
                stacklevel=1,
            )
        else:
            kept[name] = value
    return kept


def decode_annotations(custom: dict[str, Any]) -> dict[str, Any]:
    """Undo ``encode_annotations``."""
    if not isinstance(fields := custom.get(OPTIONS), dict):
        return custom
    return {
        **custom,
        **annotations_for(finalized(NestedCompileRegionOptions(**fields))),
    }


def restore_options(gm: GraphModule) -> None:
    """Give each body of a loaded program the options of its calls."""
    for graph in graphs_in(gm):
        for call, body in calls_in(graph):
            if options := call.meta.get("custom", {}).get(OPTIONS):
                update_info(body, options=options)

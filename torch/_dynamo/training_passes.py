"""Hands Dynamo's graph to the tuner before autograd. See Note [Tuning with gradients]."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.graphs import graphs_in, value_of

from .backend_settings import backend_setting, backend_settings_in_force


if TYPE_CHECKING:
    from torch.fx import GraphModule

    from .output_graph import OutputGraph


def tune_for_training(gm: GraphModule, output: OutputGraph) -> None:
    settings = "builtin_candidates", "tune_with_gradients"
    if output.export or not any(backend_setting(output, name) for name in settings):
        return
    values = (value_of(node) for graph in graphs_in(gm) for node in graph.graph.nodes)
    if any(
        isinstance(x, torch.Tensor) and x.requires_grad and not x.is_leaf
        for x in values
    ):
        from torch._inductor.op_tuning.training.rewrite import tune_with_gradients
        from torch._inductor.virtualized import V

        with output.restore_global_state(), backend_settings_in_force(output):
            with V.set_fake_mode(output.fake_mode):
                tune_with_gradients(gm)

"""Traces ``requires_grad_()`` on a tensor that the graph makes and keeps to itself.

Libraries call it on a frozen embedding's result, so that checkpoints see an input that needs a gradient.
Nobody can read that leaf's ``grad``. So the graph ties the tensor to an *anchor*, an input that needs a
gradient and never gets one, and all that follows needs gradients just as in eager. If the tensor does
leave the graph, the frame is traced again, with the graph break that it has without this.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import torch
from torch.fx._analysis.values import storages, value_of

from .. import config, exc
from ..regions.backend_settings import backend_setting
from ..regions.frame import state_of
from ..source import AttrSource


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.fx import GraphModule

    from ..symbolic_convert import InstructionTranslatorBase


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:  # type: ignore[override]
        return None, None


_library = torch.library.Library("dynamo_leaves", "FRAGMENT")
_library.define("tie(Tensor(a) x, Tensor anchor) -> Tensor(a)")
_library.impl("tie", torch.enable_grad()(_Tie.apply), "CompositeImplicitAutograd")


class _Anchors:
    """Has one for each device, so that a graph on a GPU gets no input on the host."""

    def name_for(self, device: torch.device) -> str:
        if not hasattr(self, name := f"{device.type}{device.index or 0}"):
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                setattr(self, name, torch.zeros((), device=device, requires_grad=True))
        return name


anchors = _Anchors()


class _Leaves:
    one_escapes = False


def tracing_new_leaves(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate Dynamo's ``Tensor.requires_grad_``."""

    @functools.wraps(method)
    def call(self: Any, tx: Any, requires_grad: Any = True) -> Any:
        from ..variables.base import VariableTracker

        x, output = value_of(self.as_proxy().node), tx.output
        if (
            not (requires_grad is True or requires_grad.as_python_constant() is True)
            or x.requires_grad
            or self.as_proxy().node.op == "placeholder"
            or self.source is not None
            or self.python_type() is not torch.Tensor
            or not x.is_floating_point()
            or x._is_view()
            or not backend_setting(output, "auto_compile_regions")
            or not output.is_root_tracer()
            or config.trace_autograd_ops
            or torch.is_inference_mode_enabled()
            or torch._C._are_functorch_transforms_active()
            or state_of(tx.speculation_log, _Leaves).one_escapes
        ):
            return method(self, tx, requires_grad)
        name = anchors.name_for(x.device)
        source = AttrSource(AttrSource(tx.import_source(__name__), "anchors"), name)
        anchor = VariableTracker.build(tx, getattr(anchors, name), source)
        operands = self.as_proxy(), anchor.as_proxy()
        self.proxy = output.create_proxy(
            "call_function", torch.ops.dynamo_leaves.tie.default, operands, {}
        )
        self.proxy.node.meta["example_value"] = x.detach().requires_grad_()
        self.requires_grad = True
        return self

    return call


def restart_if_a_leaf_escapes(gm: GraphModule, tx: InstructionTranslatorBase) -> None:
    ties = gm.graph.find_nodes(
        op="call_function", target=torch.ops.dynamo_leaves.tie.default
    )
    results = gm.graph.output_node().all_input_nodes
    if ties and storages([*map(value_of, ties)]) & storages([*map(value_of, results)]):
        state_of(tx.speculation_log, _Leaves).one_escapes = True
        tx.speculation_log.clear()
        raise exc.RestartAnalysis(restart_reason="a new leaf leaves the graph")

"""Regions under the C++ wrapper, which writes a body out in place at each call."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from torch._higher_order_ops.regions.aliases import move_aliases_out
from torch._higher_order_ops.regions.graphs import calls_by_body, identifier_of
from torch._higher_order_ops.regions.surgery import copy_body, retarget


if TYPE_CHECKING:
    from torch.fx import GraphModule


def separate_calls(gm: GraphModule) -> None:
    """Give each call a body of its own, since code is generated from a lowered graph only once."""
    for body, calls in calls_by_body(gm).items():
        move_aliases_out(body, calls, only_tensors=True)
    _copy_bodies(gm)


def _copy_bodies(gm: GraphModule) -> None:
    for body, calls in calls_by_body(gm).items():
        for call in calls:
            if call.graph is gm.graph:
                own = copy_body(body)
                _copy_bodies(own)
                retarget(call, own, identifier_of(call))
    gm.recompile()


def codegen_call(wrapper: Any, call: Any) -> None:
    from ..codegen.wrapper import EnterSubgraphLine, ExitSubgraphLine

    operands = [operand.codegen_reference() for operand in call.inputs]
    results = [output.get_name() for output in call.outputs]
    wrapper.writelines([f"RAIIAtenTensorHandle {result};" for result in results])
    wrapper.writelines(["{", EnterSubgraphLine(wrapper, call.subgraph.graph)])
    has_handle = (
        wrapper.custom_op_wrapper_loaded
    )  # one that the body declares ends with it
    wrapper.codegen_subgraph(call.subgraph, operands, results)
    wrapper.custom_op_wrapper_loaded = has_handle
    wrapper.writelines([ExitSubgraphLine(wrapper), "}"])

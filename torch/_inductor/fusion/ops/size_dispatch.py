"""Runs one of several implementations, by a size that is known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.info import update_info

from ... import compat, ir
from ...op_tuning.timing.probes import FusionContext
from ...op_tuning.tracing import Implementation
from ...regions.lowering import lowered, write_back
from ...virtualized import V
from .inlining import inline


if TYPE_CHECKING:
    import sympy

    from ...codegen.wrapper import PythonWrapperCodegen

# Each implementation with the largest size that it serves; the last one's is infinite.
Branches = Sequence[tuple[float, Implementation]]


class SizeDispatch(ir.InvokeSubgraph):
    """Unlike ``torch.cond`` this can be captured: each size has a CUDA graph of its own."""

    def __init__(
        self,
        size: sympy.Expr,
        ends: Sequence[float],
        branches: Sequence[ir.Subgraph],
        operands: Sequence[ir.IRNode],
        device: torch.device,
    ) -> None:
        super().__init__(branches[0], operands, ir.MultiOutputLayout(device=device))
        self.size_expr, self.ends, self.branches = size, ends, branches

    def codegen(self, wrapper: PythonWrapperCodegen) -> None:
        if V.graph.cpp_wrapper:
            return self._codegen_in_cpp(wrapper)
        for branch in self.branches:
            wrapper.codegen_subgraph_common(branch)
        *bounded, last = [lowered(branch).name for branch in self.branches]
        size = wrapper.codegen_sizevar(self.size_expr)
        tests = [
            f"{f} if {size} <= {end} else "
            for f, end in zip(bounded, self.ends, strict=False)
        ]
        arguments = ", ".join(
            operand.codegen_reference()
            for operand in cast("list[ir.IRNode]", self.inputs)
        )
        wrapper.writeline(
            f"{self.get_name()} = ({''.join(tests)}{last})([{arguments}])"
        )

    def _codegen_in_cpp(self, wrapper: Any) -> None:
        from ...codegen.wrapper import EnterSubgraphLine, ExitSubgraphLine

        operands = [x.codegen_reference() for x in cast("list[ir.IRNode]", self.inputs)]
        results = [output.get_name() for output in self.outputs or ()]
        wrapper.writelines([f"RAIIAtenTensorHandle {result};" for result in results])
        size = wrapper.codegen_sizevar(self.size_expr)
        for end, branch in zip(self.ends, self.branches, strict=True):
            is_last = branch is self.branches[-1]
            wrapper.writeline("{" if is_last else f"if ({size} <= {end}) {{")
            with compat.own_device_state(wrapper):
                wrapper.writeline(EnterSubgraphLine(wrapper, lowered(branch)))
                wrapper.codegen_subgraph(branch, operands, results)
                wrapper.writeline(ExitSubgraphLine(wrapper))
            wrapper.writeline("}" if is_last else "} else")


def picks_at_run_time() -> bool:
    if V.graph.fx_wrapper or compat.has_two_wrappers(V.graph):
        return False
    return V.graph.aot_mode or not V.graph.cpp_wrapper


def lower_by_size(
    size: sympy.Expr, branches: Branches, operands: Sequence[Any]
) -> list[Any]:
    if len(branches) == 1:
        return inline(branches[0][1], operands)

    call = branches[0][1].call
    alone = FusionContext.alone(call)
    examples = alone.examples
    given = dict(zip(alone.arguments, operands, strict=True))
    symbols = [
        symbol.node.expr for symbol in examples[: len(examples) - len(alone.sources)]
    ]
    values = [*symbols, *(given[source] for source in alone.sources)]
    passed = [
        _operand(value, example)
        for value, example in zip(values, examples, strict=True)
    ]
    subgraphs = [_lower_branch(alone, implementation) for _, implementation in branches]
    node = SizeDispatch(
        size, [end for end, _ in branches], subgraphs, passed, call.device
    )
    node.outputs = [
        ir.MultiOutput(
            ir.FallbackKernel.tensor_to_layout(output), node, [(list, index)]
        )
        for index, output in enumerate(call.outputs)
    ]
    write_back(node, values)
    return [ir.TensorBox.create(output) for output in node.outputs]


def _operand(value: Any, example: Any) -> ir.IRNode:
    if isinstance(example, torch.Tensor):
        value = ir.ExternKernel.require_exact_strides(
            ir.ExternKernel.realize_input(value), example.stride()
        )
    return ir.ExternKernel.realize_input(value)


def _lower_branch(alone: FusionContext, implementation: Implementation) -> ir.Subgraph:
    gm, name = alone.graph(implementation), f"by_size_{len(V.graph.seen_subgraphs)}"
    update_info(gm, name=implementation.call.op.name())
    subgraph = V.graph.seen_subgraphs[name] = ir.Subgraph(name=name, graph_module=gm)
    subgraph.graph = V.graph.make_subgraph(gm, alone.examples, name)
    with V.set_graph_handler(subgraph.graph):
        subgraph.graph.run(*alone.examples)
    return subgraph

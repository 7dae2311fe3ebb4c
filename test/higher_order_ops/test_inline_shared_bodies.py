import operator

import pytest

import torch
from torch.fx import Graph, GraphModule, symbolic_trace


def test_a_body_with_two_names_keeps_both_when_its_caller_is_inlined():
    # Releases before 2.13 have no such pass.
    inlining = pytest.importorskip(
        "torch._higher_order_ops.passes.inline_invoke_subgraph"
    )

    def calling(names, body):
        graph = Graph()
        x = graph.placeholder("x")
        for name in names:
            call = graph.call_function(hop, (graph.get_attr(name), name, x))
            x = graph.call_function(operator.getitem, (call, 0))
        graph.output((x,))
        return GraphModule(dict.fromkeys(names, body), graph)

    hop, inner = (
        torch.ops.higher_order.invoke_subgraph,
        symbolic_trace(lambda x: (x.sin(),)),
    )
    gm = calling(["outer"], calling(["a", "b", "a", "b"], inner))
    gm = inlining.inline_single_use_invoke_subgraph(gm)
    gm.recompile()
    x = torch.randn(8)
    torch.testing.assert_close(gm(x), (x.sin().sin().sin().sin(),))

import torch
from torch._inductor import config
from torch._inductor.scheduler import SchedulerNode


def test_recomputing_a_nodes_loops_keeps_it_in_order_with_writes():
    def fn(x, index, values):
        before = x.flip(0) * 2
        x[index] = values
        return before, x.flip(0) + 1

    def waits_for(nodes):
        return [
            {(type(dep), dep.name) for dep in node.unmet_dependencies} for node in nodes
        ]

    def recompute(nodes):
        seen.append(waits_for(nodes))
        for node in nodes:
            if isinstance(node, SchedulerNode):
                node.recompute_size_and_body()
        seen.append(waits_for(nodes))
        return nodes

    seen, x, written = [], torch.randn(64), (torch.tensor([3]), torch.randn(1))
    with config.patch(_pre_fusion_custom_pass=recompute, fx_graph_cache=False):
        got = torch.compile(fn, fullgraph=True)(x.clone(), *written)
    torch.testing.assert_close(got, fn(x, *written))
    before, after = seen
    assert before == after and any(before)

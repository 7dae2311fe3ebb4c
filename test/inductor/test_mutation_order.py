import pytest
import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.scheduler import SchedulerNode
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
)


@pytest.mark.parametrize("read", [lambda x: x * 2, lambda x: x[2].sin()], ids=["whole", "view"])
@config.patch(reorder_for_locality=False)  # as in training; it happens to hide the fault
def test_a_fusable_read_sees_the_values_from_before_an_op_writes(read):
    def add_both(a: Tensor, b: Tensor, x: Tensor) -> None:
        a.add_(x)
        b.add_(x)

    op = define_op(add_both, mutates=["a", "b"], fake=lambda a, b, x: None)

    def fn(x):
        a, b = x @ x, x.t() @ x
        before = read(a), read(b)
        op(a, b, x)
        return before[0] + a, before[1] + b

    assert_matches_eager(fn, torch.randn(4, 4))


def test_a_second_write_is_not_fused_with_a_read_of_other_elements():
    def fn(x, index, values):
        x[index] = values
        x.copy_(x.flip(0))

    assert_matches_eager(fn, torch.randn(64), torch.tensor([3]), torch.randn(1))


def test_recomputing_a_nodes_loops_keeps_it_in_order_with_writes():
    def fn(x, index, values):
        before = x.flip(0) * 2
        x[index] = values
        return before, x.flip(0) + 1

    def waits_for(nodes):
        return [{(type(dep), dep.name) for dep in node.unmet_dependencies} for node in nodes]

    def recompute(nodes):
        seen.append(waits_for(nodes))
        for node in nodes:
            if isinstance(node, SchedulerNode):
                node.recompute_size_and_body()
        seen.append(waits_for(nodes))
        return nodes

    seen = []
    with config.patch(_pre_fusion_custom_pass=recompute):
        assert_matches_eager(fn, torch.randn(64), torch.tensor([3]), torch.randn(1))
    before, after = seen
    assert before == after and any(before)

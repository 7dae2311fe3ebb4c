"""A tuple of results never crosses the border of a partition."""

import contextlib

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.scheduler import register_should_partition_rule
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
    on_each_device,
    partitioned_on_cpu,
)


def pair(x: Tensor) -> tuple[Tensor, Tensor]:
    return x + 1, x + 2


def add(total: Tensor, x: Tensor) -> None:
    total.add_(x)


@on_each_device
@config.patch({"triton.reorder_for_reducing_graph_partitions": False})
def test_a_result_that_is_first_used_after_a_split_is_unpacked_before_it(device):
    pair_op, add_op = define_op(pair), define_op(add, ["total"], fake=lambda total, x: None)
    register_should_partition_rule(add_op, lambda total, x: True)

    def unpack_late(nodes):
        is_late = lambda node: isinstance(node.node, torch._inductor.ir.MultiOutput)
        return [*(n for n in nodes[:-1] if not is_late(n)), *filter(is_late, nodes), nodes[-1]]

    def fn(x, y):
        a, b = pair_op(x)
        total = y * 2
        add_op(total, x)
        return a * total + b

    on_cpu, x = device == "cpu", torch.randn(8, device=device)
    late = config.patch(_post_fusion_custom_pass=unpack_late, reorder_for_peak_memory=False)
    compiled = torch.compile(fn, fullgraph=True, mode=None if on_cpu else "reduce-overhead")
    with late, partitioned_on_cpu() if on_cpu else contextlib.nullcontext() as partitions:
        for call in range(4):
            assert_matches_eager(fn, x + call, x - call, compiled=compiled)
    assert not on_cpu or partitions.runs[:2] == [(0, 2), (1, 2)]

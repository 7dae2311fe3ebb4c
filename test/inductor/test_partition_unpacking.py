"""A tuple of results never crosses the border of a partition."""

from unittest import mock

import pytest

import torch
from torch import Tensor
from torch._inductor import config, ir, scheduler, utils


@torch.library.custom_op("test::two_results", mutates_args=())
def pair(x: Tensor) -> tuple[Tensor, Tensor]:
    return x + 1, x + 2


@torch.library.custom_op("test::add_between", mutates_args=["total"])
def add(total: Tensor, x: Tensor) -> None:
    total.add_(x)


pair.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))


@pytest.fixture
def partitions(monkeypatch):
    """Partition CPU kernels as if they could be captured. Yields the partitions that run."""
    ran, decide = [], scheduler.Scheduler.should_partition

    def as_if_on_gpu(self, node):
        with mock.patch.object(type(node), "is_gpu", lambda self: True):
            return decide(self, node)

    def wrap(partition, metadata):
        return lambda args: ran.append(list(args)) or partition(args)

    monkeypatch.setattr(scheduler.Scheduler, "should_partition", as_if_on_gpu)
    monkeypatch.setattr(utils._unstable_customized_partition_wrapper, "wrapper", wrap)
    with config.patch(graph_partition=True, fx_graph_cache=False):
        yield ran


def unpack_late(nodes):
    late = [node for node in nodes if isinstance(node.node, ir.MultiOutput)]
    return [*(node for node in nodes[:-1] if node not in late), *late, nodes[-1]]


@config.patch(custom_should_partition_ops=["test::add_between"])
@config.patch({"triton.reorder_for_reducing_graph_partitions": False})
@config.patch(_post_fusion_custom_pass=unpack_late, reorder_for_peak_memory=False)
def check_steps(device, mode):
    def fn(x, y):
        a, b = pair(x)
        total = y * 2
        add(total, x)
        return a * total + b

    compiled = torch.compile(fn, fullgraph=True, mode=mode)
    for _ in range(4):
        x, y = torch.randn(8, device=device), torch.randn(8, device=device)
        torch.testing.assert_close(compiled(x, y), fn(x, y))


def test_a_result_that_is_first_used_after_a_split_is_unpacked_before_it(partitions):
    check_steps("cpu", None)
    assert len(partitions) == 8
    assert all(torch.is_tensor(x) for arguments in partitions for x in arguments)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_such_a_result_survives_a_replay():
    check_steps("cuda", "reduce-overhead")

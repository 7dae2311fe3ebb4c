from unittest import mock

import pytest

import torch
from torch import Tensor
from torch._inductor import config, scheduler, utils


@torch.library.custom_op("test::between_pieces", mutates_args=())
def between(x: Tensor) -> Tensor:
    return x + 1


between.register_fake(torch.empty_like)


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


@config.patch(custom_should_partition_ops=["test::between_pieces"])
@config.patch({"triton.reorder_for_reducing_graph_partitions": False})
def test_a_cat_keeps_the_pieces_that_earlier_partitions_wrote(partitions):
    def fn(x):
        first = x @ x
        return torch.cat([first, between(first.sin()) @ x])

    x = torch.randn(8, 8)
    torch.testing.assert_close(torch.compile(fn, fullgraph=True)(x), fn(x))
    assert len(partitions) == 2

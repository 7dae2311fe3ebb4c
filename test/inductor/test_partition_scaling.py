from unittest import mock

import pytest

import torch
from torch import Tensor
from torch._inductor import config, scheduler, utils
from torch._inductor.codegen import wrapper


@torch.library.custom_op("test::between_partitions", mutates_args=())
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


@config.patch(custom_should_partition_ops=["test::between_partitions"])
def test_the_graphs_memory_is_not_estimated_again_for_each_partition(partitions):
    def fn(x):
        for _ in range(6):
            x = between(x @ x).tanh()
        return x

    x, estimate = torch.randn(8, 8), wrapper.EfficientPeakEstimate
    with mock.patch.object(wrapper, estimate.__name__, side_effect=estimate) as made:
        torch.testing.assert_close(torch.compile(fn, fullgraph=True)(x), fn(x))
    assert len(partitions) == 7 and 0 < made.call_count <= 2

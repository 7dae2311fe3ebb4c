import pytest
import torch
import torch.distributed as dist
from torch._inductor import decisions
from torch.compiler import nested_compile_region as region
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    isolated,  # noqa: F401
)
from torch.testing._internal.two_tensor import TwoTensor


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@torch._dynamo.config.patch(strict_compile_regions=True)
def test_tensor_subclasses(grad):
    block = region(lambda x, w: (x @ w).tanh())
    fn = lambda x, w: block(block(x, w), w)
    results = []
    for run in (fn, torch.compile(fn, fullgraph=True)):
        torch.manual_seed(0)
        x, w = (TwoTensor(torch.randn(8, 8), torch.randn(8, 8)).requires_grad_(grad) for _ in "xw")
        with decisions.collect() as records:
            y = run(x, w)
        grads = torch.autograd.grad(y, (x, w), y.detach()) if grad else ()
        results.append([(t.a, t.b) for t in (y, *grads)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert (records[0]["calls"], records[0]["bodies"]) == (2, 1)


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@torch._dynamo.config.patch(strict_compile_regions=True)
def test_dtensors(mesh):
    block = region(lambda x, w: (x @ w).redistribute(mesh, [Replicate()]).tanh())

    def fn(x, w):
        x, w = DTensor.from_local(x, mesh, [Replicate()]), DTensor.from_local(w, mesh, [Shard(1)])
        return block(block(x, w), w).to_local()

    assert_matches_eager(fn, *(torch.randn(4, 4, requires_grad=True) for _ in "xw"))

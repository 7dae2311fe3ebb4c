import pytest

import torch
import torch.distributed as dist
from torch import nn
from torch._higher_order_ops.regions.graphs import calls_by_body
from torch._inductor import decisions
from torch._inductor.utils import run_and_get_code
from torch.compiler import nested_compile_region as region
from torch.distributed.tensor import (
    DTensor,
    init_device_mesh,
    Partial,
    Replicate,
    Shard,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    RowwiseParallel,
)
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)
from torch.testing._internal.two_tensor import TwoTensor


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@torch._dynamo.config.patch(strict_compile_regions=True)
def test_tensor_subclasses(grad):
    block = region(lambda x, w: (x @ w).tanh())

    def fn(x, w):
        return block(block(x, w), w)

    results = []
    for run in (fn, torch.compile(fn, fullgraph=True)):
        torch.manual_seed(0)
        x, w = (
            TwoTensor(torch.randn(8, 8), torch.randn(8, 8)).requires_grad_(grad)
            for _ in "xw"
        )
        with decisions.collect() as records:
            y = run(x, w)
        grads = torch.autograd.grad(y, (x, w), y.detach()) if grad else ()
        results.append([(t.a, t.b) for t in (y, *grads)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert (records[0]["calls"], records[0]["bodies"]) == (2, 1)


@pytest.mark.parametrize("is_plain", [True, False])
@torch._dynamo.config.patch(strict_compile_regions=True)
def test_a_plain_cache_beside_subclass_weights_is_not_copied(is_plain):
    @region
    def block(x, w, cache):
        cache[2] = x[0]
        return (x @ w).tanh() + cache.sum(0)

    def fn(x, w, caches):
        return block(block(x, w, caches[0]).cos(), w, caches[1])

    def two(*shape):
        return TwoTensor(torch.randn(shape), torch.randn(shape))

    def plain(x, w, caches):
        return sum(block(x * index, w, cache) for index, cache in enumerate(caches))

    results, fn = [], plain if is_plain else fn
    for run in fn, torch.compile(fn, fullgraph=True):
        torch.manual_seed(0)
        make = torch.randn if is_plain else two
        caches = [make(77, 8) for _ in range(2)]
        y, code = run_and_get_code(run, make(1, 8), two(8, 8), caches)
        results.append([y.a, y.b, *(getattr(x, "b", x) for x in caches)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert ("empty_strided_cpu((77, 8)" in code[0]) != is_plain


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@torch._dynamo.config.patch(strict_compile_regions=True)
def test_dtensors(mesh):
    block = region(lambda x, w: (x @ w).redistribute(mesh, [Replicate()]).tanh())

    def fn(x, w):
        x, w = (
            DTensor.from_local(x, mesh, [Replicate()]),
            DTensor.from_local(w, mesh, [Shard(1)]),
        )
        return block(block(x, w), w).to_local()

    assert_matches_eager(fn, *(torch.randn(4, 4, requires_grad=True) for _ in "xw"))


@torch._dynamo.config.patch(strict_compile_regions=True)
def test_tangents_with_other_placements_share_a_forward(mesh):
    block = region(lambda x, w: (x * w).tanh())

    def fn(x, w):
        w = DTensor.from_local(w, mesh, [Replicate()])
        for placement in Replicate(), Partial(), Replicate():
            x = DTensor.from_local(x, mesh, [Replicate()])
            x = block(x, w).to_local(grad_placements=[placement])
        return x

    with decisions.collect() as records:
        assert_matches_eager(fn, *(torch.randn(4, 4, requires_grad=True) for _ in "xw"))
    bodies = {record["graph"]: record["bodies"] for record in records}
    assert bodies == {"forward": 1, "backward": 2}


@torch._dynamo.config.patch(strict_compile_regions=True)
def test_an_unused_dtensor_result(mesh):
    block = region(lambda x, w: (x * w, (x + w).tanh()))

    def fn(x, w):
        x, w = (DTensor.from_local(t, mesh, [Shard(0)]) for t in (x, w))
        return sum(block(block(x, w)[0], w)).to_local()

    assert_matches_eager(fn, *(torch.randn(4, 4, requires_grad=True) for _ in "xw"))


@torch._dynamo.config.patch(strict_compile_regions=True)
def test_a_dtensor_result_that_wraps_an_input(mesh):
    block = region(
        lambda x, w: (DTensor.from_local(x, mesh, [Shard(0)]), (x * w).tanh())
    )

    def fn(x, w):
        wrapped, y = block(x * 2, w)
        return (wrapped * 2).to_local() + block(y, w)[1]

    assert_matches_eager(fn, *(torch.randn(4, 4, requires_grad=True) for _ in "xw"))


@torch._dynamo.config.patch(strict_compile_regions=True)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_tensor_parallel_layers_share_one_body(mesh, compiler):
    layers = [
        nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(5)
    ]
    for layer in layers:
        parallelize_module(
            layer, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
    block, bodies = region(lambda layer, x: x + layer(x)), []

    def backend(gm, inputs):
        bodies.extend(map(len, calls_by_body(gm).values()))
        return torch._dynamo.lookup_backend(compiler)(gm, inputs)

    def fn(x):
        for layer in layers:
            x = block(layer, x)
        return x

    assert_matches_eager(fn, torch.randn(3, 4, requires_grad=True), backend=backend)
    assert bodies == [len(layers)]


def assert_pairs_match_eager(fn):
    results = []
    for run in (fn, torch.compile(fn, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        x, w = (
            TwoTensor(torch.randn(4, 4), torch.randn(4, 4)).requires_grad_()
            for _ in "xw"
        )
        y = run(x, w)
        results.append(
            [(t.a, t.b) for t in (y, *torch.autograd.grad(y, (x, w), y.detach()))]
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@torch._dynamo.config.patch(strict_compile_regions=True)
def test_calls_that_leave_different_results_unused():
    block = region(lambda x, w: (x * w, (x + w).tanh()))
    assert_pairs_match_eager(lambda x, w: block(block(x, w)[0], w)[1])


@torch._dynamo.config.patch(strict_compile_regions=True)
def test_nested_regions():
    inner = region(lambda x, w: (x + w, w.sin()))
    outer = region(lambda x, w: inner(*inner(x @ w / 2, w)))
    assert_pairs_match_eager(lambda x, w: outer(*outer(x, w))[0])


@torch._dynamo.config.patch(strict_compile_regions=True)
def test_tangents_of_another_kind_get_their_own_backward():
    class Averaged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return (grad.a + grad.b) / 2

    torch._dynamo.allow_in_graph(Averaged)
    block = region(lambda x, w: (x * w).tanh())
    assert_pairs_match_eager(lambda x, w: block(Averaged.apply(block(x, w)), w))

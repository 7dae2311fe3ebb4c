import torch
from torch._dynamo.utils import counters
from torch._inductor import decisions
from torch._inductor.lowering import lowerings, register_lowering
from torch.testing._internal.compile_controls import (
    define_op,
    graph_caches,
    isolated,  # noqa: F401
)


def test_a_warm_start_publishes_what_the_cold_one_recorded():
    def negate(x: torch.Tensor) -> torch.Tensor:
        return -x

    op = define_op(negate)

    @register_lowering(op._opoverload)
    def lower(x):
        decisions.record("partitions", partitions=[])
        return lowerings[torch.ops.aten.neg.default](x)

    with graph_caches(), decisions.collect() as records:
        for _ in range(2):
            torch.compiler.reset()
            torch.compile(lambda x: op(x))(torch.ones(2))
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert (
        records == [{"kind": "partitions", "graph": "inference", "partitions": []}] * 2
    )

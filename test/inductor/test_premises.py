"""A cached graph is used only while the answers that it rests on stay the same."""

import os

import torch
from torch._dynamo.utils import counters
from torch._inductor.lowering import lowerings, register_lowering
from torch.compiler._cache_keys import premises
from torch.testing._internal.compile_controls import (
    define_op,
    graph_caches,
    isolated,  # noqa: F401
)


def test_a_changed_answer_passes_over_the_cached_graph(monkeypatch):
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * int(os.environ["FACTOR"])

    op = define_op(scale)

    @register_lowering(op._opoverload)
    def lower(x):
        premises.note_question(os.getenv, "FACTOR", {})
        return lowerings[torch.ops.aten.mul.Tensor](x, int(os.environ["FACTOR"]))

    with graph_caches():
        for factor, hits in (2, 0), (2, 1), (3, 1), (2, 2):
            monkeypatch.setenv("FACTOR", str(factor))
            torch.compiler.reset()
            assert torch.compile(lambda x: op(x))(torch.ones(2))[0] == factor
            assert counters["inductor"]["fxgraph_cache_hit"] == hits

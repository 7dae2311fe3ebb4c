import pytest

import torch
import torch.nn.functional as F
from torch._inductor import config, metrics


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("split_reductions", [True, False])
def test_each_chunk_of_a_table_gets_its_gradient(split_reductions):
    def fn(x, table):
        rows = table.chunk(4, dim=1)
        for gain, shift in rows[:2], rows[2:]:
            x = F.layer_norm(x, [1024]) * (1 + gain) + shift
        return x

    x, upstream = torch.randn(2, 1, 8192, 1024, device="cuda")
    table = torch.randn(1, 4, 1024, device="cuda") / 10
    inputs = x.requires_grad_(), table.requires_grad_()
    metrics.reset()
    with config.patch(split_reductions=split_reductions, fx_graph_cache=False):
        got, want = (
            torch.autograd.grad(run(*inputs), inputs, upstream)
            for run in (torch.compile(fn, fullgraph=True), fn)
        )
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-2)
    assert metrics.codegen_mix_order_reduction
    torch.compiler.reset()

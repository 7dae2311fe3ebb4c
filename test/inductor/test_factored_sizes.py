import pytest

import torch
import torch.nn.functional as F


def fn(x):
    padded = F.pad(x, (0, 2))
    grid = padded[:, :, None, None] * padded[:, None, :, None]
    sums = (grid + torch.arange(512, device=x.device)).sin().sum(-1)
    return sums, (sums > 0).int(), (sums.mT > 1).int().contiguous()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_an_op_over_a_squared_sum_follows_a_reduction():
    x = torch.randn(2, 5, device="cuda")
    torch._dynamo.mark_dynamic(x, 1)
    got = torch.compile(fn, fullgraph=True)(x)
    torch.testing.assert_close(got, fn(x), rtol=1e-3, atol=1e-3)
    torch.compiler.reset()

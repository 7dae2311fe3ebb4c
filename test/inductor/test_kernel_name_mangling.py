import pytest

import torch


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_kernel_may_start_with_two_underscores():
    import triton
    import triton.language as tl

    @triton.jit
    def __negate(source, target, SIZE: tl.constexpr):
        places = tl.arange(0, SIZE)
        tl.store(target + places, -tl.load(source + places))

    def fn(x):
        __negate[(1,)](x.sin(), out := torch.empty_like(x), 8)
        return out

    compiled = torch.compile(fn, fullgraph=True, options={"graph_partition": True})
    x = torch.randn(8, device="cuda")
    torch.testing.assert_close(compiled(x), fn(x))

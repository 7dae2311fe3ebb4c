import pytest

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_marked_range_may_span_the_decoding_kernels_limit():
    @torch.compile(fullgraph=True)
    def attend(x):
        return flex_attention(x, x, x, kernel_options={"BACKEND": "TRITON"})

    for length, stance in (300, "default"), (17, "fail_on_recompile"):
        x = torch.randn(1, 2, length, 16, device="cuda", dtype=torch.float16)
        torch._dynamo.mark_dynamic(x, 2, min=16, max=512)
        with torch.compiler.set_stance(stance):
            got = attend(x)
        want = F.scaled_dot_product_attention(x, x, x)
        torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-2)
    torch.compiler.reset()

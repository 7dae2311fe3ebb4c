import torch
from torch._inductor.fx_passes.reinplace import canonicalize_view_scatter_ops
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx


def test_a_fused_scatter_comes_after_the_view_that_it_writes_to():
    def fn(x, values):
        inner = x.view(8, 2)[2:6].slice_scatter(values, 0, 1, 3)
        return x.view(8, 2).slice_scatter(inner, 0, 2, 6)

    inputs = torch.randn(16), torch.randn(2, 2)
    with FakeTensorMode() as mode, V.set_fake_mode(mode):
        gm = make_fx(fn)(*map(mode.from_tensor, inputs))
        canonicalize_view_scatter_ops(gm.graph)
    gm.graph.lint()
    torch.testing.assert_close(torch.fx.Interpreter(gm).run(*inputs), fn(*inputs))

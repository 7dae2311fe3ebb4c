import torch


def test_a_constant_made_in_a_region_reaches_the_generated_module():
    @torch.compiler.nested_compile_region
    def block(x):
        return x * torch.tensor([[float(i + j) for i in range(8)] for j in range(8)])

    def fn(x):
        return block(block(x).sin())

    x = torch.randn(8, 8) / 8
    torch.testing.assert_close(torch.compile(fn, fullgraph=True)(x), fn(x))

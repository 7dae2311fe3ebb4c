import torch
from torch import nn


class Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.register_buffer("shift", shift)

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return (x + self.shift).sin()


class Stack(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.layers = nn.ModuleList(Shifted(shift) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_regions_that_share_a_buffer_can_be_exported():
    model, x = Stack(torch.randn(4)), torch.randn(4, 4)
    program = torch.export.export(model, (x,), strict=True)
    torch.testing.assert_close(program.module()(x), model(x))

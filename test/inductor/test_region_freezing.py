"""Under freezing, what a region computes from weights alone is computed once."""

import pytest

import torch
from torch import nn, Tensor
from torch._inductor import config, decisions
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


@pytest.mark.parametrize("nested", [False, True])
@config.patch(freezing=True)
@torch.no_grad()
def test_work_on_weights_is_folded_for_each_layer(nested):
    runs = []

    def prepare(weight: Tensor) -> Tensor:
        runs.append(weight.shape)
        return weight.contiguous().flip(0)

    prepare_op = define_op(prepare, fake=lambda weight: weight.new_empty(weight.shape))
    inner = region(
        lambda layer, x: x @ prepare_op(layer.weight.t() * 2) @ prepare_op(x[:4])
    )
    block = region(lambda layer, x: inner(layer, inner(layer, x))) if nested else inner

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            for layer in self.layers:
                x = block(layer, x).tanh()
            return x

    model, x = Model().eval(), torch.randn(8, 4)
    compiled = torch.compile(model, fullgraph=True)
    with decisions.collect() as records:
        assert_matches_eager(model, x, compiled=compiled.forward)
    assert {record["bodies"] for record in records if record["kind"] == "region"} == {1}
    runs.clear()
    compiled(x)
    assert len(runs) == (6 if nested else 3)  # those on x, and none on a weight

import pytest

import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend


@pytest.mark.parametrize("change", [nn.Module.requires_grad_, nn.Module.double])
def test_a_parameter_that_changes_in_place_gets_a_new_graph(change):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].requires_grad_(False)
    ids = torch.arange(4)
    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda: model(ids).sum(), backend=backend)

    def step(run):
        model.zero_grad()
        (loss := run()).backward()
        return loss, [weight.grad for weight in model.parameters()]

    for _ in range(3):
        step(compiled)
    change(model)
    torch.testing.assert_close(step(compiled), step(lambda: model(ids).sum()))
    assert backend.frame_count == 2

"""A model's guards are skipped while it is unchanged, and every change is still noticed."""

import copy
import gc
import weakref

import pytest

import torch
from torch import nn
from torch._dynamo import settled_guards
from torch._dynamo.settled_guards.snapshot import can_take_snapshots, Snapshots
from torch._dynamo.utils import counters
from torch.testing._internal.compile_controls import isolated  # noqa: F401
from torch.testing._internal.two_tensor import TwoTensor


pytestmark = pytest.mark.skipif(not can_take_snapshots(), reason="needs dict versions")


def shifted(forward, offset=0):
    return lambda self, x: forward(self, x) + offset


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act, self.gain = nn.Linear(4, 4), nn.Tanh(), 2.0
        self.table, self.factors = {"shift": 1}, [1.0]

    @shifted
    def forward(self, x):
        y = self.act(self.linear(x.to(self.linear.weight.dtype)))
        return y.float() * self.gain * self.factors[0] + self.table["shift"]


class Negated(Layer):
    def forward(self, x):
        return -super().forward(x)


@pytest.fixture(autouse=True)
def whole_checks(monkeypatch):
    """Lists the runs of the whole tree of guards."""
    runs, init = [], Snapshots.__init__

    def counting(self, steps, check_all, scope):
        init(self, steps, lambda L: runs.append(1) or check_all(L), scope)

    monkeypatch.setattr(Snapshots, "__init__", counting)
    monkeypatch.setattr(settled_guards, "_WORTH_A_SNAPSHOT", 8)
    return runs


def compiled_twice(model):
    run, x = (
        torch.compile(lambda model, x: model(x), backend="aot_eager"),
        torch.randn(4),
    )
    for _ in range(2):
        run(model, x)
    assert counters["guards"]["snapshots"]
    return run, x


def stack():
    model = nn.Sequential(Layer(), Layer(), Layer())
    model[2].linear.weight = model[0].linear.weight
    model[1].linear.bias.requires_grad_(False)
    return model


def retype(layer):
    for parameter in layer.parameters():
        parameter.data = parameter.data.double()


CHANGES = {
    "a number": lambda x: setattr(x, "gain", 3.0),
    "an item": lambda x: x.table.update(shift=5),
    "a list": lambda x: x.factors.insert(0, 4.0),
    "a submodule": lambda x: setattr(x, "act", nn.ReLU()),
    "a class": lambda x: setattr(x, "__class__", Negated),
    "a __dict__": lambda x: setattr(x, "__dict__", vars(x) | {"gain": 5.0}),
    "a forward": lambda x: setattr(x.act, "forward", torch.sin),
    "no bias": lambda x: setattr(x.linear, "bias", None),
    "a dtype": retype,
    "strides": lambda x: setattr(x.linear.weight, "data", x.linear.weight.data.T),
    "a swap": lambda x: torch.utils.swap_tensors(
        x.linear.bias, nn.Parameter(torch.ones(1))
    ),
    "a history": lambda x: x.linear.bias.add_(x.linear.weight[0]),
    "unfreezing": lambda x: x.requires_grad_(),
    "a hook": lambda x: x.linear.register_forward_hook(lambda *args: args[2] * 2),
}


@pytest.mark.parametrize("name", CHANGES)
@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
def test_a_change_is_noticed(name):
    run, x = compiled_twice(model := stack())
    CHANGES[name](model[1])
    trained = [p for p in model.parameters() if p.requires_grad]
    got, want = (
        (y, torch.autograd.grad(y.sum(), trained)) for y in (run(model, x), model(x))
    )
    torch.testing.assert_close(got, want)
    assert counters["stats"]["unique_graphs"] > 1


def test_a_change_to_a_class_is_noticed(monkeypatch):
    run, x = compiled_twice(model := stack())
    monkeypatch.setattr(Layer.forward.__closure__[1], "cell_contents", 7)
    torch.testing.assert_close(run(model, x), model(x))


def test_unchanged_models_are_not_checked_again(whole_checks):
    run, x = compiled_twice(model := stack())
    other = copy.deepcopy(model)
    model[1].linear.weight = nn.Parameter(torch.randn(4, 4))
    gc.disable()
    try:
        for _ in range(2):
            whole_checks.clear()
            for own in model, other:
                torch.testing.assert_close(run(own, x), own(x))
    finally:
        gc.enable()
    assert not whole_checks and counters["stats"]["unique_graphs"] == 1


def test_a_model_that_keeps_changing_gets_few_snapshots():
    run, x = compiled_twice(model := stack())
    for model[0].unread in range(50):
        run(model, x)
    assert counters["guards"]["snapshots"] < 10


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_snapshot_keeps_no_weight_alive(has_cycle):
    model = stack()
    model[0].owner = [model] * has_cycle
    compiled_twice(model)
    gc.collect()
    compiled_twice(model)
    weight = weakref.ref(model[1].linear.weight)
    del model
    if has_cycle:
        gc.collect()
    assert weight() is None


@torch.no_grad()
def test_a_change_inside_a_subclass_is_noticed(whole_checks):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))
    for layer in model:
        layer.weight = nn.Parameter(TwoTensor(*(torch.randn(4, 4) for _ in "ab")))
    run, x = compiled_twice(model)
    whole_checks.clear()
    run(model, x)
    assert not whole_checks
    model[2].weight.b = torch.randn(4, 4)
    torch.testing.assert_close(run(model, x).b, model(x).b)
    assert len(whole_checks) == 1
    model[2].weight.b.t_()
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        pytest.raises(RuntimeError, match="stride"),
    ):
        run(model, x)

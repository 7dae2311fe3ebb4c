"""With real CUDA graphs, an op that reads host state must run on every call."""

import pytest

import torch
from torch import nn, Tensor
from torch._dynamo.utils import counters
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._inductor import config, cudagraph_trees
from torch._inductor.scheduler import register_should_partition_rule
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    define_op,
    gpu,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


host = {"step": 0}


def add_step(x: Tensor) -> Tensor:
    return x + host["step"]


def add_step_into(x: Tensor, out: Tensor) -> None:
    out.copy_(x + host["step"])


def step_pair(x: Tensor) -> tuple[Tensor, Tensor]:
    return x + host["step"], x * host["step"]


def stack(call, wrap, layers=3):
    layer = wrap(lambda linear, x: call(linear(x).sin()).cos() + x)
    linears = [nn.Linear(32, 32, device="cuda") for _ in range(layers)]

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.linears = nn.ModuleList(linears)

        def forward(self, x):
            for linear in self.linears:
                x = layer(linear, x)
            return x

    return Stack()


def check_steps(model, training=False, rows=(8,) * 5, **options):
    compiled = torch.compile(
        model, **{"mode": "reduce-overhead", "fullgraph": True, **options}
    )
    for host["step"], n in enumerate(rows):
        x, results = torch.randn(n, 32, device="cuda", requires_grad=training), []
        for run in (compiled, model):
            torch.compiler.cudagraph_mark_step_begin()
            with torch.set_grad_enabled(training):
                y = run(x)
            grads = (
                torch.autograd.grad(y.sum(), [x, *model.parameters()])
                if training
                else ()
            )
            results.append([t.detach().clone() for t in (y, *grads)])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def recordings():
    manager = cudagraph_trees.get_manager(0, create_if_none_exists=False)
    pending, found = list(manager.get_roots()) if manager else [], []
    while pending:
        found.append(pending.pop())
        pending.extend(
            child for children in found[-1].children.values() for child in children
        )
    return found


def flat(fn):
    return fn


def nested(fn):
    return nested_compile_region(
        lambda *a, inner=nested_compile_region(fn): inner(*a) * 1.5
    )


everywhere = pytest.mark.parametrize(
    "wrap", [flat, nested_compile_region, nested], ids=["flat", "region", "nested"]
)


@gpu
@everywhere
@pytest.mark.parametrize("by", ["rule", "name", "tag"])
def test_the_op_runs_each_step_and_the_rest_is_replayed(by, wrap):
    op = define_op(add_step, tags=[torch.Tag.cudagraph_unsafe] * (by == "tag"))
    if by == "rule":
        register_should_partition_rule(op, lambda x: True)
    with config.patch(custom_should_partition_ops=[op._qualname] * (by == "name")):
        check_steps(stack(op, wrap))
    nodes = recordings()
    assert len(nodes) == 4 and not counters["inductor"]["cudagraph_skips"]
    # Two weights a layer, which are not copied.
    assert sum(len(node.wrapped_function.static_input_idxs) for node in nodes) == 6


@gpu
@everywhere
def test_mutating_ops_and_several_outputs(wrap):
    into, pair = define_op(add_step_into, mutates=["out"]), define_op(step_pair)
    for op in (into, pair):
        register_should_partition_rule(op, lambda *args: True)

    def call(x):
        out = torch.empty_like(x)
        into(x, out)
        return torch.sub(*pair(out.tanh()))

    check_steps(stack(call, wrap))
    assert len(recordings()) == 7


@gpu
@everywhere
def test_backward_splits_too(wrap):
    def scale(x: Tensor) -> Tensor:
        return x * (1 + host["step"])

    op = define_op(scale)
    op.register_autograd(lambda ctx, grad: op(grad))
    register_should_partition_rule(op, lambda x: True)
    check_steps(stack(op, wrap, layers=2), training=True)
    assert len(recordings()) == 6


@gpu
def test_a_rule_can_split_above_a_batch_size_only():
    def add_step_if_large(x: Tensor) -> Tensor:
        return x + host["step"] * (x.shape[0] > 8)

    op = define_op(add_step_if_large, fake=torch.empty_like)
    register_should_partition_rule(op, lambda x: x.shape[0] > 8)
    check_steps(stack(op, nested_compile_region), rows=[4, 16] * 4, dynamic=True)
    assert len(recordings()) == 1 + 4


@gpu
@pytest.mark.parametrize("wrap", [flat, nested_compile_region], ids=["flat", "region"])
@config.patch(graph_partition=False)
def test_without_partitioning_nothing_is_captured(wrap):
    op = define_op(add_step)
    register_should_partition_rule(op, lambda x: True)
    check_steps(stack(op, wrap))
    assert not recordings() and counters["inductor"]["cudagraph_skips"] == 1


def cudagraphs(on):
    options = NestedCompileRegionOptions(inductor_configs={"triton.cudagraphs": on})
    return nested_compile_region(backend_options=options)


@gpu
def test_a_region_with_cudagraphs_off_stays_out_whole():
    check_steps(
        stack(
            define_op(add_step),
            lambda fn: lambda *a, r=cudagraphs(False)(fn): r(*a) * 2,
        )
    )
    assert len(recordings()) == 3


@gpu
@pytest.mark.parametrize("training", [False, True])
def test_a_region_with_cudagraphs_on_is_replayed_alone(training):
    op = define_op(add_step)
    op.register_autograd(lambda ctx, grad: grad)
    model = stack(
        torch.tanh, lambda fn: lambda *a, r=cudagraphs(True)(fn): op(r(*a)), layers=2
    )
    check_steps(model, training, mode=None)
    assert len(recordings()) >= 2 + training

"""Checkpoints and budgets around regions save what they save without regions."""

import functools

import pytest

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._inductor import decisions
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    gpu,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


LAYERS = 4
checkpointed = functools.partial(checkpoint, use_reentrant=False)


def mlp(x, up, down, p=0.0):
    return x + F.dropout(F.gelu(x @ up), p) @ down


def stack(block, call=lambda block, *args: block(*args)):
    def run(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = call(block, x, up, down)
        return x

    return run


def inputs(device="cpu"):
    shapes = [(64, 8), *[(8, 32), (32, 8)] * LAYERS]
    return [
        (torch.randn(shape, device=device) / 4).requires_grad_() for shape in shapes
    ]


def cost(fn):
    """Return the bytes that a step saves beside its inputs, and how many matmuls it runs."""
    torch.compiler.reset()

    def boxed(gm, _):
        return torch._functorch.aot_autograd.make_boxed_func(gm)

    backend = aot_autograd(
        fw_compiler=boxed, partition_fn=min_cut_rematerialization_partition
    )
    compiled, args = torch.compile(fn, backend=backend, fullgraph=True), inputs()
    assert_matches_eager(fn, *args, compiled=compiled)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU]
    ) as profile:
        y = compiled(*args)
        saved = {
            t.untyped_storage().data_ptr(): t.untyped_storage()
            for t in y.grad_fn.saved_tensors
        }
        y.sum().backward()
    own = saved.keys() - {x.data_ptr() for x in args}
    matmuls = sum(event.name == "aten::mm" for event in profile.events())
    # A generator's state takes a few kilobytes, whatever the batch.
    state = torch.get_rng_state().nbytes
    return sum(
        saved[key].nbytes() for key in own if saved[key].nbytes() != state
    ), matmuls


def saving_matmuls(ctx, op, *args, **kwargs):
    is_matmul = op is torch.ops.aten.mm.default
    return (
        CheckpointPolicy.MUST_SAVE if is_matmul else CheckpointPolicy.PREFER_RECOMPUTE
    )


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, saving_matmuls)


@pytest.mark.parametrize(
    ("block", "call"),
    [
        (mlp, checkpointed),
        (functools.partial(mlp, p=0.25), checkpointed),
        (mlp, functools.partial(checkpointed, context_fn=SELECTIVE)),
    ],
    ids=["plain", "dropout", "selective"],
)
def test_a_checkpoint_around_a_region_costs_what_it_does_without(block, call):
    wanted, got = cost(stack(block, call)), cost(stack(region(block), call))
    assert got == wanted
    assert got[0] < cost(stack(region(block)))[0] * 0.6


@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_around_several_calls_saves_only_its_input(nested):
    def twice(block):
        def pair(x, up, down):
            return block(block(x, up, down), up, down)

        return region(pair) if nested and block is not mlp else pair

    wanted, got = (
        cost(stack(twice(block), checkpointed)) for block in (mlp, region(mlp))
    )
    assert got == wanted


def test_only_the_checkpointed_calls_recompute():
    def half(block):
        first, second = stack(block, checkpointed), stack(block)
        return lambda x, *weights: second(
            first(x, *weights[:LAYERS]), *weights[LAYERS:]
        )

    # The result of the last checkpoint is saved, where stock runs a matmul to get it again.
    (saved, matmuls), activation = cost(half(mlp)), inputs()[0].nbytes
    assert cost(half(region(mlp))) == (saved + activation, matmuls - 1)


def test_dropout_keeps_its_mask_when_later_ops_in_the_checkpoint_need_the_result():
    block = region(functools.partial(mlp, p=0.25))
    fn = stack(lambda *args: block(*args).sin(), checkpointed)
    assert_matches_eager(fn, *inputs(), backend="aot_eager")


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_the_global_budget_applies_once(budget):
    own = NestedCompileRegionOptions(activation_memory_budget=budget)
    wanted = cost(stack(region(mlp, backend_options=own)))
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert cost(stack(region(mlp))) == wanted
    assert wanted[0] < cost(stack(region(mlp)))[0]


def test_a_regions_budget_wins_over_the_global_one():
    block = region(
        mlp, backend_options=NestedCompileRegionOptions(activation_memory_budget=1.0)
    )
    wanted = cost(stack(block))
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert cost(stack(block)) == wanted


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        y = F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1))
        return x + y * torch.rand_like(y)


def check_blocks(device, mode):
    blocks = nn.ModuleList(Block() for _ in range(3)).to(device)

    def fn(x):
        for block in blocks:
            x = checkpointed(block, x)
        return x

    x = torch.randn(2, 2, 8, 16, device=device, requires_grad=True)
    with (
        torch._inductor.config.patch(fallback_random=True),
        decisions.collect() as records,
    ):
        assert_matches_eager(fn, x, tol=1e-3, mode=mode)
    regions = [record for record in records if record["kind"] == "region"]
    assert [(record["calls"], record["bodies"]) for record in regions] == [
        (3, 1),
        (3, 1),
    ]


@on_each_device
def test_checkpointed_blocks_that_the_mode_finds_share_a_body(device):
    check_blocks(device, "regional")


@gpu
def test_checkpointed_dropout_keeps_its_mask_under_cuda_graphs():
    block = region(lambda x, w: F.dropout(x * w, 0.5) * w)
    fn = torch.compile(
        lambda x, w: checkpointed(block, checkpointed(block, x, w), w),
        mode="reduce-overhead",
    )
    for _ in range(4):
        x, w = (torch.ones(4096, device="cuda", requires_grad=True) for _ in range(2))
        y = fn(x, w)
        wanted = y.clone()
        y.sum().backward()
        assert wanted.std() > 0.1 and torch.equal(x.grad, wanted)

"""Custom ops and patterns that are tuned together with their backward."""

import time

import pytest

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import decisions
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
    register_pattern_autotuning,
)
from torch._inductor.op_tuning.errors import TuningWarning
from torch.testing._internal.compile_controls import (  # noqa: F401
    assert_matches_eager,
    define_op,
    graph_caches,
    isolated,
    on_each_device,
)


OPTIONS = {"tune_with_gradients": True}
slow_calls = []


@pytest.fixture
def records():
    with decisions.collect() as collected:
        yield collected


def joint_records(records):
    return [
        r
        for r in records
        if r["kind"] == "tuning" and r["name"].endswith(" with backward")
    ]


def verdicts(records):
    (record,) = joint_records(records)
    return {row["name"]: row["verdict"] for row in record["candidates"]} | {
        record["winner"]: "winner"
    }


def slow_copy(x: Tensor) -> Tensor:
    slow_calls.append(1)
    time.sleep(0.005)
    return x.clone()


slow = define_op(slow_copy, fake=torch.empty_like)


def product(x: Tensor, y: Tensor, factor: float = 2.0) -> Tensor:
    return x.sin() * y * factor


def op_with_slow_backward(forward=product):
    op = define_op(forward)

    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        gradient = slow(gradient) * ctx.factor
        return gradient * x.cos() * y, (gradient * x.sin()).sum(0), None

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.factor = inputs[2]

    op.register_autograd(backward, setup_context=setup_context)
    return op


def inputs(device="cpu", rows=6):
    return [
        torch.randn(size, device=device, requires_grad=True)
        for size in ((rows, 8), (8,))
    ]


def wrong_gradient(x, y, factor):
    return product(x.detach() + (x - x.detach()) * 1.05, y, factor)


def no_backward(x, y, factor):
    return product(x, y, factor).detach()


@on_each_device
def test_the_winner_brings_its_backward_and_wrong_gradients_are_dropped(
    device, records
):
    op = op_with_slow_backward()
    register_custom_op_autotuning(
        op, [*map(CustomOpConfig, [wrong_gradient, no_backward, product])]
    )
    compiled = torch.compile(lambda x, y: op(op(x, y, 3.0), y, 3.0), options=OPTIONS)
    with pytest.warns(TuningWarning, match="with backward.*drops wrong_gradient"):
        assert_matches_eager(
            lambda x, y: op(op(x, y, 3.0), y, 3.0), *inputs(device), compiled=compiled
        )
    assert verdicts(records) == {
        "wrong_gradient": "wrong",
        "no_backward": "left out",
        "product": "winner",
        "the op itself": "passed",
    }
    assert joint_records(records)[0]["calls"] == 2
    slow_calls.clear()
    compiled(*inputs(device)).sum().backward()
    assert not slow_calls


def test_a_fast_forward_with_a_slow_backward_loses(records):
    class SlowBackward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: slow(slow(slow(gradient))))

    def slower(x, y, factor):
        return SlowBackward.apply(product(x, y, factor))

    op = op_with_slow_backward()
    register_custom_op_autotuning(op, [CustomOpConfig(slower)])
    assert_matches_eager(lambda x, y: op(x, y), *inputs(), options=OPTIONS)
    assert verdicts(records) == {"slower": "passed", "the op itself": "winner"}


@pytest.mark.parametrize(
    ("candidate", "options", "settings"),
    [
        (no_backward, {}, OPTIONS),
        (wrong_gradient, {"check": False}, OPTIONS),
        (product, {}, {}),
    ],
)
def test_otherwise_only_forward_is_tuned(candidate, options, settings, records):
    op = op_with_slow_backward()
    register_custom_op_autotuning(op, [CustomOpConfig(candidate)], **options)
    assert_matches_eager(lambda x, y: op(x, y), *inputs(), options=settings)
    assert not joint_records(records)
    assert [record["kind"] for record in records] == ["tuning"]


def test_in_regions_and_checkpoints_with_dynamic_sizes(records):
    op = op_with_slow_backward()
    register_custom_op_autotuning(op, [CustomOpConfig()])
    block = torch.compiler.nested_compile_region(lambda x, y: op(x, y).tanh())

    def model(x, y):
        x = block(block(x, y), y)
        return torch.utils.checkpoint.checkpoint(
            lambda x: op(x, y), x, use_reentrant=False
        )

    compiled = torch.compile(model, options=OPTIONS, dynamic=True, fullgraph=True)
    for rows in (6, 11):
        assert_matches_eager(model, *inputs(rows=rows), compiled=compiled)
    assert {record["winner"] for record in joint_records(records)} == {"default"}
    slow_calls.clear()
    compiled(*inputs()).sum().backward()
    assert not slow_calls


def test_a_changed_backward_is_not_served_from_the_caches(records):
    op, scale = op_with_slow_backward(), [1.0]

    def candidate(x, y, factor):
        return product(x.detach() + (x - x.detach()) * scale[0], y, factor)

    register_custom_op_autotuning(op, [CustomOpConfig(candidate)])

    def run():
        torch.compiler.reset()
        records.clear()
        assert_matches_eager(lambda x, y: op(x, y), *inputs(), options=OPTIONS)
        return joint_records(records)[0]["basis"].split(",")[0], verdicts(records)[
            "candidate"
        ]

    with graph_caches():
        assert [run(), run()] == [("tuned", "winner"), ("stored", "winner")]
        assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1
        scale[0] = 2.0
        with pytest.warns(TuningWarning, match="drops candidate"):
            assert run() == ("tuned", "wrong")


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def one_matmul(x, gate, up):
    a, b = F.linear(x, torch.cat([gate, up])).chunk(2, -1)
    return F.silu(a) * b


def frozen_gate(x, gate, up):
    return gated(x, gate.detach(), up)


@on_each_device
@pytest.mark.parametrize("autocast", [False, True])
def test_a_pattern_whose_intermediates_backward_needs(device, autocast, records):
    def model(x, gate, up):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return gated(x.cos(), gate, up).float() + x.sum()

    examples = [torch.randn(size) for size in ((5, 8), (6, 8), (6, 8))]
    if autocast:
        examples = [x.bfloat16() for x in examples]
    sizes = (2, 7, 16), (12, 16), (12, 16)
    args = [(torch.randn(size, device=device) / 4).requires_grad_() for size in sizes]
    configs = [CustomOpConfig(one_matmul), CustomOpConfig(frozen_gate)]
    with register_pattern_autotuning(
        gated, examples, configs, min_speedup_threshold=0.01
    ):
        with pytest.warns(TuningWarning, match="drops frozen_gate"):
            assert_matches_eager(
                model, *args, options=OPTIONS, tol=0.1 if autocast else 1e-4
            )
    assert verdicts(records)["frozen_gate"] == "wrong"
    assert verdicts(records)["one_matmul"] in ("winner", "passed")


def test_a_pattern_is_replaced_unless_a_write_is_in_its_middle(records):
    def interrupted(x, gate, up):
        hidden = x.detach() * 2
        first = F.silu(F.linear(hidden, gate))
        hidden.add_(1)
        return (first * F.linear(hidden, up)), gated(x, gate, up)

    args = [torch.randn(size) for size in ((5, 8), (6, 8), (6, 8))]
    with register_pattern_autotuning(gated, args, [CustomOpConfig(one_matmul)]):
        with torch._inductor.config.patch(
            {"test_configs.force_custom_op_decomposition": True}
        ):
            x, gate, up = args
            assert_matches_eager(
                interrupted,
                x.requires_grad_(),
                gate,
                up.requires_grad_(),
                options=OPTIONS,
            )
    assert [(r["winner"], r["calls"]) for r in joint_records(records)] == [
        ("one_matmul", 1)
    ]


def test_a_gradient_of_zeros_is_not_one_of_none(records):
    def first(x: Tensor, y: Tensor) -> Tensor:
        return x.sin()

    op = define_op(first)
    op.register_autograd(
        lambda ctx, gradient: (gradient * ctx.saved_tensors[0].cos(), None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    )
    candidates = [CustomOpConfig(lambda x, y: x.sin() + 0 * y), CustomOpConfig(first)]
    register_custom_op_autotuning(op, candidates)
    x, y = (torch.randn(8, requires_grad=True) for _ in range(2))
    with pytest.warns(TuningWarning, match="other inputs get a gradient"):
        assert_matches_eager(lambda x, y: op(x, y), x, y, options=OPTIONS)
    assert verdicts(records)["<lambda>"] == "wrong"

"""The check finds candidates that are wrong on some data or sizes only, and keeps right ones."""

import pytest

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import decisions
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
)
from torch._inductor.op_tuning.errors import TuningWarning
from torch.testing._internal.compile_controls import (
    define_op,
    gpu,
    isolated,  # noqa: F401
)


pytestmark = pytest.mark.filterwarnings(
    "ignore::torch._inductor.op_tuning.errors.TuningWarning"
)


def verdicts(op, candidates, *args, dynamic=False, **options):
    """Under ``deterministic`` the op itself wins, so there is no kernel to build."""
    register_custom_op_autotuning(op, list(map(CustomOpConfig, candidates)), **options)
    torch.compiler.reset()
    with decisions.collect() as records:
        torch.compile(
            lambda *a: op(*a), dynamic=dynamic, options={"deterministic": True}
        )(*args)
    assert all(row["microseconds"] is None for row in records[0]["candidates"])
    return [row["verdict"] for row in records[0]["candidates"][:-1]]


def op_of(fn):
    def body(x: Tensor) -> Tensor:
        return fn(x)

    return define_op(body)


def masked(x):
    return x.masked_fill(torch.ones_like(x, dtype=torch.bool).triu(1), -1e9)


# The op, a right candidate and a wrong one.
FAULTS = {
    "beside a mask": (lambda x: masked(x * 0.125), lambda x: masked(x / 8), masked),
    "where the op is NaN at first": (
        lambda x: (x - 10).log(),
        lambda x: (x - 11).log1p(),
        lambda x: (x - 10).log2(),
    ),
    "on negative values, beside a root": (
        lambda x: x[0].relu() * x[1].rsqrt(),
        lambda x: x[0].relu() / x[1].sqrt(),
        lambda x: x[0] * x[1].rsqrt(),
    ),
    "on small values": (
        lambda x: F.rms_norm(x, [64], eps=1e-6),
        lambda x: x / (x.square().mean(-1, True) + 1e-6).sqrt(),
        lambda x: x / x.square().mean(-1, True).sqrt(),
    ),
    "on large values": (
        lambda x: x.softmax(-1),
        lambda x: (x - x.logsumexp(-1, True)).exp(),
        lambda x: x.exp() / x.exp().sum(-1, True),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_normal_values_hide_is_found(fault):
    op, *candidates = FAULTS[fault]
    assert verdicts(op_of(op), candidates, torch.randn(32, 64)) == ["passed", "wrong"]


def test_the_first_calls_values_are_used_and_left_alone():
    def scale(x: Tensor, out: Tensor) -> None:
        out.add_(x.masked_fill(x > 1000, 0))

    op, x, out = (
        define_op(scale, ["out"], lambda *a: None),
        torch.full([8], 1234.0),
        torch.ones(8),
    )
    candidates = [lambda x, out: (out.add_(x), None)[1], scale]
    assert verdicts(op, candidates, x, out) == ["wrong", "passed"]
    assert x.tolist() == [1234] * 8 and out.tolist() == [1] * 8


def test_a_candidate_that_breaks_ties_otherwise_is_kept():
    op = op_of(lambda x: x.sigmoid().topk(2).indices)
    assert verdicts(op, [lambda x: x.topk(2).indices], torch.randn(8, 64)) == ["passed"]


def first_rows(x):
    return (x * (torch.arange(x.shape[0]) < 64)[:, None]).sum(0)


def test_other_dynamic_sizes_are_tried_within_the_range_that_is_tuned():
    def in_two_parts(x):
        part = x.shape[0] // 4
        return x.narrow(0, 0, part).sum(0) + x.narrow(0, part, x.shape[0] - part).sum(0)

    op, x = op_of(lambda x: x.sum(0)), torch.randn(16, 5)
    assert verdicts(op, [in_two_parts, first_rows], x, dynamic=True) == [
        "passed",
        "wrong",
    ]
    by_size = {"dispatch_on": {"tensor_name": "x", "dim": 0}, "split_points": [64]}
    assert verdicts(op, [first_rows], x, dynamic=True, **by_size) == ["passed"]


def test_a_write_to_a_padded_slot_is_found():
    def write(k: Tensor, cache: Tensor, slots: Tensor) -> None:
        cache[slots[slots >= 0]] = k[slots >= 0]

    def unguarded(k, cache, slots):
        cache[slots] = k

    def guarded(k, cache, slots):
        spare = torch.cat([cache, cache[:1]])
        cache.copy_(spare.index_put([slots], k)[:-1])

    op = define_op(write, ["cache"], lambda *args: None)
    args = torch.randn(4, 8), torch.zeros(32, 8), torch.arange(4)
    assert verdicts(op, [guarded, unguarded], *args) == ["passed", "wrong"]


@pytest.mark.parametrize(
    ("dtype", "top"), [(torch.int8, 127), (torch.float8_e4m3fn, 448)]
)
def test_quantised_values_may_differ_by_one_rounding_and_no_more(dtype, top):
    def quantise(x, scale=top / 2, limit=top, nudge=1.0):
        scaled = (x.float() * scale * nudge).clamp(-limit, limit)
        return (scaled if dtype.is_floating_point else scaled.round()).to(dtype)

    candidates = [
        lambda x: quantise(x, nudge=1.0002),
        lambda x: quantise(x, scale=top / 1.9),
        lambda x: quantise(x, limit=top - (32 if dtype.is_floating_point else 1)),
    ]
    assert verdicts(op_of(quantise), candidates, torch.randn(64, 256)) == [
        "passed",
        "wrong",
        "wrong",
    ]


def test_a_comparison_of_nothing_but_zeros_is_no_pass():
    op = op_of(lambda x: x * (x > 1e6))
    with pytest.warns(
        TuningWarning, match="only zeros, NaNs or old values.*input_gen_fns"
    ):
        assert verdicts(op, [torch.zeros_like], torch.randn(8)) == ["not checked"]
    large = {"x": lambda x: x * 1e7}
    assert verdicts(op, [lambda x: x * 0], torch.randn(8), input_gen_fns=large) == [
        "wrong"
    ]


@gpu
def test_an_exact_convolution_is_kept_beside_one_in_tf32():
    def conv(x: Tensor, w: Tensor) -> Tensor:
        return F.conv2d(x, w, padding=1)

    def unfolded(x, w):
        return (w.flatten(1) @ F.unfold(x, 3, padding=1)).unflatten(2, x.shape[2:])

    x, w = (
        torch.randn(8, 64, 32, 32, device="cuda"),
        torch.randn(64, 64, 3, 3, device="cuda"),
    )
    assert verdicts(define_op(conv), [unfolded], x, w) == ["passed"]

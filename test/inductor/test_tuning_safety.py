"""A wrong candidate never wins, and tuning changes nothing of the user's."""

import pytest

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor.exc import InductorError
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
)
from torch._inductor.op_tuning.errors import TuningWarning
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)
from torch.testing._internal.tuned_ops import (
    double,
    matmul,
    norm_inputs,
    quietly,
    rms,
    slow_op,
    split_k,
    stall,
    THE_OP,
    tune,
    tuned,
    verdicts,
    winners,
)


def out_of_memory(x: Tensor) -> Tensor:
    raise torch.OutOfMemoryError("none left")


def failing(x: Tensor) -> Tensor:
    raise KeyError("at run time")


@on_each_device
def test_each_kind_of_failure_is_named_and_the_rest_compete(device):
    hungry, broken = (
        define_op(out_of_memory, fake=double),
        define_op(failing, fake=double),
    )
    candidates = {
        "forgets": (lambda x, w: rms(x, 1), "wrong"),
        "biased": (lambda x, w: rms(x, w) * 1.001, "wrong"),
        "unwritten": (lambda x, w: torch.empty_like(x), "wrong"),
        "transposed": (lambda x, w: rms(x, w).t(), "wrong"),
        "clobbers": (lambda x, w: x.copy_(rms(x, w)).clone(), "wrong"),
        "branches": (lambda x, w: rms(x, w) if x.sum() > 0 else x, "cannot be traced"),
        "raises": (lambda x, w: broken(x), "raises"),
        "hungry": (lambda x, w: hungry(x), "out of memory"),
    }
    for name, (fn, _) in candidates.items():
        fn.__name__ = name
    op = tune(slow_op(rms), rms, *(fn for fn, _ in candidates.values()))
    with pytest.warns(TuningWarning) as caught:
        (record,) = tuned(op, *norm_inputs(device))
    expected = {name: verdict for name, (_, verdict) in candidates.items()}
    assert verdicts(record) == {"rms": "passed", **expected, THE_OP: "passed"}
    for name, verdict in expected.items():
        assert sum(f"drops {name} ({verdict}): " in str(w.message) for w in caught) == 1


def test_no_valid_choice_is_an_error_without_the_op_itself():
    op = tune(define_op(double), lambda x: x * 3, include_fallback=False)
    with pytest.raises(InductorError, match=r"No valid choices .* <lambda> \(wrong\)"):
        tuned(op, torch.randn(8))


@on_each_device
def test_split_k_in_bfloat16_passes_and_a_lost_part_does_not(device):
    def loses_a_part(a, b):
        return a[:, 32:] @ b[32:]

    op = tune(slow_op(matmul), CustomOpConfig(split_k, splits=64), loses_a_part)
    a, b = (
        torch.randn(s, device=device, dtype=torch.bfloat16)
        for s in ((16, 4096), (4096, 16))
    )
    with quietly():
        (record,) = tuned(op, a / 64, b, tol=5e-2)
    assert (record["winner"], verdicts(record)["loses_a_part"]) == (
        "split_k, splits=64",
        "wrong",
    )


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"rtol": 0.02, "atol": 0}, True),
        ({"rtol": 0.005, "atol": 0}, False),
        ({"check": False}, True),
        ({"check": lambda got, want: (got.sign() == want.sign()).all()}, True),
        ({"check": torch.testing.assert_close}, False),
    ],
)
def test_users_can_set_tolerances_give_a_checker_or_turn_the_check_off(options, passes):
    op = tune(slow_op(double), lambda x: x * 2.02, **options)
    with quietly():
        assert winners(op, torch.randn(8), tol=0.1) == [
            "<lambda>" if passes else THE_OP
        ]


def test_a_check_is_not_emptied_by_nan_or_by_constant_indices():
    def root(x: Tensor) -> Tensor:
        return x.log().sum(0)

    def gather(table: Tensor, ids: Tensor) -> Tensor:
        return F.embedding(ids, table)

    roots = tune(slow_op(root), lambda x: x.log().sum(0) * 2)
    gathers = tune(slow_op(gather), lambda t, i: t[i * 0], lambda t, i: t[i])

    def fn(x, ids):
        return (roots(x), gathers(x, ids))

    with quietly():
        records = tuned(fn, torch.rand(40, 8) + 1, torch.randint(40, (100,)))
    assert [verdicts(record)["<lambda>"] for record in records] == ["wrong", "wrong"]
    assert records[1]["winner"] == "<lambda> #2"


def nibbles(packed, shift):
    return ((packed >> shift) & 15).float()


# The op, a candidate that is right only for small integers, and the integers.
INTEGER_USES = {
    "an index": (
        lambda x, n: x[:, n],
        lambda x, n: x[:, n * 0],
        torch.arange(16).flip(0),
    ),
    "positions": (
        lambda x, n: x * n.cos(),
        lambda x, n: x * (2 * n).cos(),
        torch.arange(16),
    ),
    "quantized": (
        lambda x, n: x * n,
        lambda x, n: x * n.abs(),
        torch.arange(-8, 8).char(),
    ),
    "packed": (
        lambda x, n: x * nibbles(n, 24),
        lambda x, n: x * nibbles(n, 20),
        torch.arange(16).int() << 24,
    ),
}


@pytest.mark.parametrize("use", INTEGER_USES)
@pytest.mark.parametrize("traceable", [True, False])
def test_integers_vary_beside_a_batch_of_one(use, traceable):
    right, wrong, integers = INTEGER_USES[use]

    def body(x: Tensor, n: Tensor) -> Tensor:
        return right(x, n if traceable else torch.from_numpy(n.numpy()))

    op = tune(define_op(body, fake=right), wrong, right, include_fallback=False)
    with quietly():
        (record,) = tuned(op, torch.randn(1, 16), integers)
    assert (verdicts(record)["<lambda>"], record["winner"]) == ("wrong", "<lambda> #2")


@pytest.mark.parametrize(
    "lookup",
    [
        lambda x, n: x[:, n.long() + 15],
        lambda x, n: x[:, (n.float() * 16).long()],
        lambda x, n: x * F.one_hot(n.long(), 1).t(),
        lambda x, n: x[:, stall(n, "", False).long()],
    ],
    ids=["shifted", "through a float", "one_hot", "through an opaque op"],
)
def test_integers_of_unknown_range_stay_valid_and_a_weak_check_is_reported(lookup):
    def body(x: Tensor, n: Tensor) -> Tensor:
        return lookup(x, n)

    op = tune(slow_op(body), lookup)
    with pytest.warns(TuningWarning, match="only zeros in n, .* input_gen_fns"):
        assert winners(op, torch.randn(1, 16), torch.zeros(16, dtype=torch.int8)) == [
            "<lambda>"
        ]


def test_a_winner_may_read_other_elements_of_what_it_writes():
    def reverse(x: Tensor) -> None:
        x.copy_(x.flip(0))

    op = tune(slow_op(reverse, ["x"]), reverse)

    def fn(x):
        y = x * 2
        op(y)
        op(y[2:])
        return y

    assert winners(fn, torch.randn(8)) == ["reverse"] * 2


@on_each_device
def test_tuning_leaves_the_users_tensors_and_random_state_alone(device):
    def bump(x: Tensor) -> None:
        x.add_(1)

    op = tune(slow_op(bump, ["x"]), bump, input_gen_fns={"x": torch.randn_like})

    def fn(x):
        return op(x) or stall(x, "", False)

    x = torch.zeros(8, device=device)
    torch.manual_seed(3)
    torch.compile(fn)(x)
    after = torch.rand(4, device=device)
    torch.manual_seed(3)
    assert torch.equal(after, torch.rand(4, device=device)) and x.tolist() == [1] * 8


def test_an_op_that_draws_random_numbers_is_tuned_only_without_the_check():
    def noisy(x: Tensor) -> Tensor:
        return x + torch.rand_like(x) * 1e-7

    op = tune(slow_op(noisy), noisy)
    with pytest.warns(TuningWarning, match="draws random numbers.*check=False"):
        assert winners(op, torch.randn(8)) == [THE_OP]
    torch.compiler.reset()
    assert winners(tune(op, noisy, check=False), torch.randn(8)) == ["noisy"]


def test_no_size_from_tuning_is_baked_in():
    def centre(x: Tensor) -> Tensor:
        return x - x.sum(0) / x.shape[0]

    def assumes(x):
        return x - x.sum(0) / int(x.shape[0])

    op = tune(slow_op(centre), assumes, centre)
    compiled = torch.compile(lambda x: op(x), dynamic=True, fullgraph=True)
    with pytest.warns(TuningWarning, match=r"assumes \(needs a guard\)"):
        assert winners(op, torch.randn(8, 4), compiled=compiled) == ["centre"]
    assert_matches_eager(op, torch.randn(1000, 5), compiled=compiled)
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["custom_op_decomp_guard_skips"] == 1


def test_a_candidate_may_equate_sizes_that_the_fake_function_does_not():
    op = define_op(rms, fake=lambda x, w: torch.empty_like(x))
    tune(op, rms, include_fallback=False)
    weight = torch.nn.Parameter(torch.randn(64), requires_grad=False)
    assert winners(lambda x: op(x, weight), torch.randn(8, 64), dynamic=True) == ["rms"]

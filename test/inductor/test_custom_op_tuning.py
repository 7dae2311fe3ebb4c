import contextlib
import functools
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.utils import counters
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._inductor import compat, config, decisions, metrics
from torch._inductor.exc import InductorError
from torch._inductor.kernel import custom_op
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    autotune_custom_op,
    register_custom_op_autotuning,
)
from torch._inductor.lowering import register_lowering, user_lowerings
from torch._inductor.op_tuning import launch_configs
from torch._inductor.op_tuning.errors import TuningWarning
from torch._inductor.scheduler import register_should_partition_rule
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    gpu,
    graph_caches,
    isolated,  # noqa: F401
    on_each_device,
    partitioned_on_cpu,
    strict_regions,  # noqa: F401
)

THE_OP = "the op itself"
ran = Counter()


@torch.library.custom_op("test::stall", mutates_args=())
def stall(x: Tensor, label: str, slow: bool) -> Tensor:
    """An opaque copy that notes its runs. If slow, it loses to anything by a wide margin."""
    ran[label] += 1
    if slow and x.is_cuda:
        torch.cuda._sleep(20_000_000)
    elif slow:
        time.sleep(0.05)
    return x.clone()


stall.register_fake(lambda x, label, slow: torch.empty_like(x))


def slow_op(fn, mutates=()):
    @functools.wraps(fn)
    def body(*args, **kwargs):
        stall(next(a for a in (*args, *kwargs.values()) if isinstance(a, Tensor)), "op", True)
        return fn(*args, **kwargs)

    return define_op(body, mutates, fake=fn)


def tune(op, *candidates, **options):
    configs = [c if isinstance(c, CustomOpConfig) else CustomOpConfig(c) for c in candidates]
    register_custom_op_autotuning(op, configs, **options)
    return op


def tuned(fn, *args, **options):
    """Checks the compiled function against eager, and returns the tuning records."""
    with decisions.collect() as records:
        assert_matches_eager(lambda *a: fn(*a), *args, **{"dynamic": False, **options})
    return [record for record in records if record["kind"] == "tuning"]


def winners(fn, *args, **options):
    return [record["winner"] for record in tuned(fn, *args, **options)]


def verdicts(record):
    return {row["name"]: row["verdict"] for row in record["candidates"]}


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TuningWarning)
        yield


def rms(x: Tensor, w: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w


def rms_slowly(x, w):
    return rms(stall(x, "slowly", True), w)


def double(x: Tensor) -> Tensor:
    return x * 2


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def split_k(a, b, splits):
    a, b = a.unflatten(1, (splits, -1)), b.unflatten(0, (splits, -1))
    return torch.bmm(a.transpose(0, 1), b).sum(0)


def norm_inputs(device="cpu", rows=8):
    return torch.randn(rows, 64, device=device), torch.randn(64, device=device)


# ---- registration


def test_config_has_its_parts_and_a_readable_repr():
    config = CustomOpConfig(functools.partial(split_k, splits=2), fast=True)
    assert repr(config) == "CustomOpConfig(split_k, splits=2, fast=True)"
    assert repr(CustomOpConfig(splits=4)) == "CustomOpConfig(default, splits=4)"
    assert (config.params, config.get_decomposition(rms)) == ({"fast": True}, config.decomposition)
    assert CustomOpConfig().get_decomposition(rms) is rms
    for mistake in (lambda: CustomOpConfig("rms"), CustomOpConfig().get_decomposition):
        with pytest.raises(TypeError):
            mistake()


ONE = {"configs": [CustomOpConfig(double)]}
BY_ROWS = {"dispatch_on": {"tensor_name": "x", "dim": 0}}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "either 'configs' or 'config_generator'"),
        ({**ONE, "config_generator": list}, ValueError, "both 'configs' and 'config_generator'"),
        ({"configs": []}, ValueError, "At least one config"),
        ({"configs": CustomOpConfig(double)}, TypeError, "list or tuple"),
        ({"configs": [double]}, TypeError, r"CustomOpConfig\(function\)"),
        ({**ONE, "input_gen_fns": {"x": 1}}, TypeError, "names to functions"),
        ({**ONE, **BY_ROWS}, ValueError, "Both dispatch_on and split_points"),
        ({**ONE, **BY_ROWS, "split_points": [8, 4]}, ValueError, "ascending"),
        ({**ONE, "rtol": -1}, ValueError, "rtol must be"),
        ({**ONE, "custom_op": double}, TypeError, "CustomOpDef or OpOverload"),
    ],
)
def test_mistakes_are_refused_at_registration(options, error, message):
    with pytest.raises(error, match=message):
        register_custom_op_autotuning(**{"custom_op": define_op(double), **options})


def test_what_pytorchs_own_tests_rely_on():
    op = tune(define_op(double), lambda x: x * 7)
    assert op._opoverload in user_lowerings
    make_choice = custom_op._create_fallback_choice
    assert make_choice(op._opoverload) is make_choice(op._opoverload)
    for forced, factor in ((True, 7), (False, 2)):
        torch.compiler.reset()
        with config.patch({"test_configs.force_custom_op_decomposition": forced}):
            assert torch.compile(lambda x: op(x))(torch.ones(1)).item() == factor


# ---- choosing


@on_each_device
def test_the_fastest_wins_and_fuses_and_equal_calls_are_tuned_once(device):
    op = tune(slow_op(rms), rms_slowly, rms)
    fn = lambda x, w: F.silu(op(F.silu(op(x + 1, w)) + 1, w))
    (record,) = tuned(fn, *norm_inputs(device))
    assert (record["winner"], record["calls"]) == ("rms", 2)
    assert record["name"] == f"{op._qualname}_autotuned"
    torch.compiler.reset()
    metrics.reset()
    _, (code,) = run_and_get_code(torch.compile(fn), *norm_inputs(device))
    assert code.count(".run(" if device == "cuda" else " = async_compile.cpp_pybinding(") == 1


def test_candidates_are_timed_with_their_neighbours():
    op = tune(slow_op(double), double)
    fn = torch.compile(lambda x: (op((x @ x).erf()).tanh() @ x).sigmoid())
    _, codes = run_and_get_code(fn, torch.randn(8, 8))
    assert "erf" in codes[0] and "tanh" in codes[0] and "extern_kernels.mm" not in codes[0]


def test_the_op_itself_competes_at_every_shape_unless_left_out():
    op = tune(define_op(rms), rms_slowly)
    assert (
        winners(lambda a, b, w: (op(a, w), op(b[:3], w)), torch.randn(8, 64), *norm_inputs())
        == [THE_OP] * 2
    )
    tune(op, rms_slowly, include_fallback=False)
    assert winners(op, *norm_inputs()) == ["rms_slowly"]


def test_a_candidate_must_beat_the_speedup_threshold():
    op = tune(slow_op(rms), rms, min_speedup_threshold=1e9)
    assert winners(op, *norm_inputs()) == [THE_OP]


def test_knobs_lambdas_and_partials():
    def scale(x: Tensor, algo: int = 0) -> Tensor:
        return stall(x, "algo", algo != 2) * 2

    op = tune(
        define_op(scale, fake=lambda x, algo=0: x * 2), *(CustomOpConfig(algo=n) for n in (1, 2))
    )
    assert winners(op, torch.randn(8)) == ["default, algo=2"]
    op = tune(slow_op(rms), lambda a, b: rms_slowly(a, b), lambda a, b: rms(a, b))
    assert winners(op, *norm_inputs()) == ["<lambda> #2"]
    op = tune(slow_op(matmul), functools.partial(split_k, splits=2))
    assert winners(op, torch.randn(4, 8), torch.randn(8, 4)) == ["split_k, splits=2"]


def test_a_body_that_cannot_be_traced_is_tuned_through_its_arguments():
    def scale(x: Tensor, algo: int = 0) -> Tensor:
        return torch.from_numpy(stall(x, "algo", algo != 2).numpy() * 2)

    op = tune(
        define_op(scale, fake=lambda x, algo=0: x * 2), *(CustomOpConfig(algo=n) for n in (1, 2))
    )
    assert winners(op, torch.randn(8)) == ["default, algo=2"]


def test_a_value_that_the_caller_passed_wins_with_a_warning():
    def scale(x: Tensor, factor: int = 1) -> Tensor:
        return x * factor

    op = tune(slow_op(scale), CustomOpConfig(scale, factor=2))
    with pytest.warns(TuningWarning, match="the caller passed factor"):
        assert winners(lambda x: op(x, 3), torch.randn(8)) == ["scale, factor=2"]
    with config.patch({"test_configs.force_custom_op_decomposition": True}):
        assert torch.compile(lambda x: op(x, factor=1))(torch.ones(1)).item() == 2


def test_config_generator_gets_fakes_by_name():
    def axpy(x: Tensor, alpha: float, y: Tensor) -> Tensor:
        return x * alpha + y

    op, seen = slow_op(axpy), {}
    register_custom_op_autotuning(
        op, config_generator=lambda t: seen.update(t) or (CustomOpConfig(axpy),)
    )
    assert winners(lambda x, y: op(x, 2.0, y), *norm_inputs()) == ["axpy"]
    assert {k: (type(v).__name__, v.shape) for k, v in seen.items()} == {
        "x": ("FakeTensor", (8, 64)),
        "y": ("FakeTensor", (64,)),
    }


def test_an_empty_config_generator_does_what_stock_does():
    op = define_op(double)
    register_custom_op_autotuning(op, config_generator=lambda tensors: [])
    if compat.ALLOWS_NO_CONFIGS:
        assert tuned(op, torch.randn(4)) == []
    else:
        with pytest.raises(InductorError, match=f"ValueError: .*empty list for {op._qualname}"):
            tuned(op, torch.randn(4))


def test_input_generators_by_either_name_and_an_unknown_one_warns():
    def peek(x: Tensor, w: Tensor) -> Tensor:
        seen.add((x[0, 0].item(), w[0].item()))
        return rms(x, w)

    seen, op = set(), define_op(peek, fake=rms)
    generators = {
        "rows": lambda t: torch.full_like(t, 7),
        "w": torch.ones_like,
        "z": torch.ones_like,
    }
    tune(op, lambda rows, gain: rms(rows, gain), input_gen_fns=generators)
    with pytest.warns(TuningWarning, match="Unknown argument name 'z'.* are x, w, rows, gain"):
        torch.compile(lambda x, w: op(x + 1, w))(*(t * 0 for t in norm_inputs()))
    assert seen - {(1, 0)} == {(7, 1)}


@gpu
def test_config_patches_reach_the_winners_kernels():
    op = slow_op(rms)
    tune(op, CustomOpConfig(rms, config_patches={"coordinate_descent_tuning": True}))
    fn = torch.compile(lambda x, w: (op(x, w), w.sin()[:7]))
    _, codes = run_and_get_code(fn, *norm_inputs("cuda"))
    assert codes[-1].count("'coordinate_descent_tuning': True") == 1


@gpu
def test_launch_configs_are_timed_back_to_back_only_around_a_tuned_op():
    op, args = tune(slow_op(double), double), [torch.randn(n, device="cuda") for n in (1 << 16, 99)]

    def fn(x, other):
        return op(x.add_(1)).sin(), other.cos()

    timer = mock.Mock(wraps=launch_configs.device_milliseconds)
    with config.patch(force_disable_caches=True):
        with mock.patch.object(launch_configs, "device_milliseconds", timer):
            assert_matches_eager(fn, *args)
        _, codes = run_and_get_code(torch.compile(fn), *args)
    kernels = codes[-1].split("inductor_meta=")[1:]
    assert timer.called
    assert {("cos(" in kernel, launch_configs.BACK_TO_BACK in kernel) for kernel in kernels} == {
        (False, True),
        (True, False),
    }


def test_config_patches_apply_while_the_winner_is_lowered():
    op = tune(slow_op(double), CustomOpConfig(double, config_patches={"fallback_by_default": True}))
    _, codes = run_and_get_code(torch.compile(lambda x: op(x).sin()), torch.randn(8))
    assert "= torch.ops.aten.mul" in codes[-1] and "= torch.ops.aten.sin" not in codes[-1]


@gpu
@pytest.mark.parametrize(("mode", "winner"), [("reduce-overhead", "waits"), (None, "works")])
def test_host_time_counts_only_without_cuda_graphs(mode, winner):
    def wait(x: Tensor) -> Tensor:
        time.sleep(0.02)
        return x * 2

    def work(x: Tensor) -> Tensor:
        torch.cuda._sleep(1_000_000)
        return x * 2

    wait_op, work_op = define_op(wait, fake=double), define_op(work, fake=double)

    def waits(x):
        return wait_op(x)

    def works(x):
        return work_op(x)

    op = tune(slow_op(double), waits, works)
    assert winners(op, torch.randn(8, device="cuda"), mode=mode) == [winner]


@gpu
def test_device_time_decides_among_candidates_that_the_host_hides():
    def costing(host_seconds, device_cycles):
        def run(x: Tensor) -> Tensor:
            torch.cuda._sleep(device_cycles)
            time.sleep(host_seconds)
            return x * 2

        return define_op(run, fake=double)

    light, heavy = costing(0.006, 1000), costing(0.004, 4_000_000)
    register_custom_op_autotuning(heavy, [CustomOpConfig(lambda x: light(x))])
    assert winners(heavy, torch.randn(8, device="cuda")) == ["<lambda>"]


@gpu
def test_only_calls_that_will_be_captured_are_timed_by_replay():
    op = tune(slow_op(double), double)
    options = NestedCompileRegionOptions(inductor_configs={"triton.cudagraphs": True})
    captured = torch.compiler.nested_compile_region(lambda x: op(x + 1), backend_options=options)
    with decisions.collect() as records, torch.no_grad():
        assert_matches_eager(lambda x: op(captured(x)[1:]), torch.randn(8, device="cuda"))
    timings = {r["arguments"]: r["basis"] for r in records if r["kind"] == "tuning"}
    assert "replay" in timings["x=float32[8]"] and "launch" in timings["x=float32[7]"]


@gpu
def test_another_thread_may_wait_for_the_device_during_tuning():
    value, stream = torch.ones((), device="cuda"), torch.cuda.Stream()

    def read():
        with torch.cuda.stream(stream):
            return value.item()

    def asking(x: Tensor) -> Tensor:
        with ThreadPoolExecutor(1) as pool:
            return x * 2 * pool.submit(read).result()

    helper = define_op(asking, fake=double)
    op = tune(slow_op(double), lambda x: helper(x))
    assert winners(op, torch.randn(8, device="cuda"), mode="reduce-overhead") == ["<lambda>"]


@gpu
@pytest.mark.parametrize("sync", [lambda x: x.sum().item(), lambda x: torch.cuda.synchronize()])
def test_a_candidate_that_cannot_be_captured_is_dropped(sync):
    def syncing(x: Tensor) -> Tensor:
        sync(x)
        return x * 2

    helper = define_op(syncing, fake=double)
    op = tune(slow_op(double), lambda x: helper(x), double)
    with pytest.warns(TuningWarning, match="cannot be captured"):
        assert winners(op, torch.randn(8, device="cuda"), mode="reduce-overhead") == ["double"]
    assert torch.randn(8, device="cuda").isfinite().all()


# ---- never wrong


def out_of_memory(x: Tensor) -> Tensor:
    raise torch.OutOfMemoryError("none left")


def failing(x: Tensor) -> Tensor:
    raise KeyError("at run time")


@on_each_device
def test_each_kind_of_failure_is_named_and_the_rest_compete(device):
    hungry, broken = define_op(out_of_memory, fake=double), define_op(failing, fake=double)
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
    a, b = (torch.randn(s, device=device, dtype=torch.bfloat16) for s in ((16, 4096), (4096, 16)))
    with quietly():
        (record,) = tuned(op, a / 64, b, tol=5e-2)
    assert (record["winner"], verdicts(record)["loses_a_part"]) == ("split_k, splits=64", "wrong")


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
        assert winners(op, torch.randn(8), tol=0.1) == ["<lambda>" if passes else THE_OP]


def test_a_check_is_not_emptied_by_nan_or_by_constant_indices():
    def root(x: Tensor) -> Tensor:
        return x.log().sum(0)

    def gather(table: Tensor, ids: Tensor) -> Tensor:
        return F.embedding(ids, table)

    roots = tune(slow_op(root), lambda x: x.log().sum(0) * 2)
    gathers = tune(slow_op(gather), lambda t, i: t[i * 0], lambda t, i: t[i])
    fn = lambda x, ids: (roots(x), gathers(x, ids))
    with quietly():
        records = tuned(fn, torch.rand(40, 8) + 1, torch.randint(40, (100,)))
    assert [verdicts(record)["<lambda>"] for record in records] == ["wrong", "wrong"]
    assert records[1]["winner"] == "<lambda> #2"


def nibbles(packed, shift):
    return ((packed >> shift) & 15).float()


# The op, a candidate that is right only for small integers, and the integers.
INTEGER_USES = {
    "an index": (lambda x, n: x[:, n], lambda x, n: x[:, n * 0], torch.arange(16).flip(0)),
    "positions": (lambda x, n: x * n.cos(), lambda x, n: x * (2 * n).cos(), torch.arange(16)),
    "quantized": (lambda x, n: x * n, lambda x, n: x * n.abs(), torch.arange(-8, 8).char()),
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
        assert winners(op, torch.randn(1, 16), torch.zeros(16, dtype=torch.int8)) == ["<lambda>"]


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
    fn = lambda x: op(x) or stall(x, "", False)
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


# ---- any op


@on_each_device
def test_several_outputs_lists_optionals_and_scalars_anywhere(device):
    def mix(
        x: Tensor, n: int, rest: list[Tensor], bias: Tensor | None = None, *, eps: float = 0.5
    ) -> tuple[Tensor, Tensor]:
        total = sum(rest, x * n) + eps
        return total if bias is None else total + bias, total.sum(0)

    def renamed(a, times, others, offset=None, epsilon=9.0):
        return mix(a, times, others, offset, eps=epsilon)

    op = tune(slow_op(mix), renamed)
    fn = lambda x, w: (op(x, 3, [x, x.sin()]), op(x, 2, [w], w, eps=0.25))
    assert winners(fn, *norm_inputs(device)) == ["renamed"] * 2


def test_symbolic_scalars_and_constants_made_inside():
    def shift(x: Tensor, n: int) -> Tensor:
        return x + n + torch.arange(12.0)

    table = torch.arange(12.0) / 2
    op = tune(slow_op(shift), lambda x, n: x + n + table + torch.tensor([i / 2 for i in range(12)]))
    fn = lambda x: op(op(x, x.shape[0] * 2), 1)
    x = torch.randn(5, 12)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(fn, fullgraph=True)
    assert winners(fn, x, compiled=compiled) == ["<lambda>"] * 2
    assert_matches_eager(fn, torch.randn(9, 12), compiled=compiled)
    assert counters["stats"]["unique_graphs"] == 1


@on_each_device
def test_mutated_arguments_that_are_inputs_intermediates_or_slices(device):
    def add_into(total: Tensor, x: Tensor) -> Tensor:
        total.add_(x)
        return total * 2

    op = tune(slow_op(add_into, ["total"]), add_into, lambda total, x: (total + x) * 2)

    def fn(cache, x):
        own = x.t().sin()
        row, before = own[1], own + 1
        return op(cache[1], x), op(own, x), op(own[:, 2], x[0]), row * 1, before, own, cache.sum()

    with quietly():
        found = winners(fn, torch.randn(3, 8, 8, device=device), torch.randn(8, 8, device=device))
    assert found == ["add_into"] * 3


def test_a_mutated_argument_that_overlaps_another_runs_untuned():
    def shift_into(out: Tensor, x: Tensor) -> None:
        out[0] = 5.0
        out[1:] = x[:1].clone()

    op = tune(slow_op(shift_into, ["out"]), shift_into)
    with decisions.collect() as records:
        torch.compile(lambda x: op(x[1:], x), fullgraph=True)(torch.arange(4.0))
    assert records == []


@on_each_device
def test_the_caller_gets_new_buffers_with_the_declared_strides(device):
    def copy_by_columns(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.t().clone(memory_format=torch.contiguous_format).t(), x.contiguous() + 0

    op = tune(slow_op(copy_by_columns), lambda x: (x, x))
    fn = torch.compile(lambda x: op(x[:, 4:12]), fullgraph=True)
    x = torch.randn(8, 16, device=device)
    a, b = fn(x)
    assert (a.stride(), b.stride()) == ((1, 8), (8, 1))
    assert torch.equal(a, x[:, 4:12]) and torch.equal(b, a)
    assert len({t.untyped_storage().data_ptr() for t in (a, b, x)}) == 3


def test_a_candidate_that_reads_its_arguments_storage():
    def diagonal(x: Tensor) -> Tensor:
        return x.diagonal() * 2

    op = tune(slow_op(diagonal), lambda x: x.as_strided([4], [sum(x.stride())]) * 2)
    assert winners(lambda x: op((x + 1)[2:6, 1:5]), torch.randn(8, 8)) == ["<lambda>"]


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_empty_and_data_dependent_sizes():
    op = tune(slow_op(rms), rms)
    assert winners(op, *norm_inputs(rows=0)) == []
    assert winners(lambda x, w: op(x[x[:, 0] > 0], w), *norm_inputs()) == ["rms"]


def test_ops_from_a_library_from_aten_in_backward_and_in_a_region():
    with torch.library._scoped_library("test_library", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: stall(x, "op", True) * 2, "CompositeExplicitAutograd")
        twice = torch.ops.test_library.twice.default
        torch.library.register_autograd(twice, lambda ctx, grad: twice(grad), lib=library)
        tune(twice, lambda x: x + x)
        tune(torch.ops.aten.mm.default, CustomOpConfig(split_k, splits=2), include_fallback=False)
        layer = torch.compiler.nested_compile_region(lambda x: twice(x @ x).tanh())
        records = tuned(lambda x: layer(layer(x)), torch.randn(8, 8, requires_grad=True))
    assert {(record["graph"], record["winner"]) for record in records} == {
        (graph, winner)
        for graph in ("forward", "backward")
        for winner in ("<lambda>", "split_k, splits=2")
    }


@gpu
@pytest.mark.parametrize("wrap", [lambda kernel: kernel, torch.library.wrap_triton])
def test_triton_kernels_as_candidates(wrap):
    import triton
    import triton.language as tl

    globals()["tl"] = tl

    @triton.jit
    def scale_kernel(x, out, n, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) * FACTOR, at < n)

    kernel = wrap(scale_kernel)

    def launch(x, factor):
        out = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), factor, 128)
        return out

    op = tune(slow_op(double), *(CustomOpConfig(launch, factor=n) for n in (3, 2)))
    with quietly():
        found = winners(lambda x: op(x + 1).sin(), torch.randn(1000, device="cuda"))
    assert found == ["launch, factor=2"]


def test_a_tuned_op_that_a_rule_matches_stays_out_whoever_wins():
    op = tune(slow_op(double), double)
    register_should_partition_rule(op, lambda x: True)
    with partitioned_on_cpu() as partitions, decisions.collect() as records:
        assert_matches_eager(lambda x: op(x @ x) @ x, torch.randn(4, 4))
    assert records[0]["winner"] == "double" and partitions.runs == [(0, 2), (1, 2)]


def test_names_stay_text():
    op = slow_op(double)
    candidate = lambda x, note: x * 2
    candidate.__name__ = text = '"""\nraise SystemExit #../'
    tune(op, CustomOpConfig(candidate, note=text), name=text)
    assert tuned(op, torch.randn(8))[0]["name"] == text


# ---- by size


def slow_when(x: Tensor, few: bool) -> Tensor:
    return stall(x, "few" if few else "many", (x.shape[0] <= 8) == few)


slow_when_op = define_op(slow_when, fake=lambda x, few: torch.empty_like(x))


def by_size(mutating):
    def add(w: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return w * (x.add_(y) if mutating else x + y)

    op = slow_op(add, ["x"] * mutating)
    configs = [
        CustomOpConfig(lambda w, x, y, few: add(w, x, slow_when_op(y, few)), few=few)
        for few in (True, False)
    ]
    size = {"tensor_name": "y", "dim": 0, "range_upper_bound": 32}
    return tune(op, *configs, dispatch_on=size, split_points=[4, 8])


@on_each_device
@pytest.mark.parametrize("mutating", [False, True])
def test_each_range_gets_its_winner_from_one_compile(device, mutating):
    op = by_size(mutating)
    fn = lambda w, x, y: op(w, x, y.sin()) + 1
    compiled = torch.compile(fn, fullgraph=True)
    for rows, used in ((5, "many"), (2, "many"), (8, "many"), (9, "few"), (100, "few")):
        w, x, y = (torch.randn(s, device=device) for s in ((16,), (rows, 16), (rows, 16)))
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(y, 0)
        assert_matches_eager(fn, w, x, y, compiled=compiled)
        ran.clear()
        compiled(w, x, y)
        assert ran == {used: 1}
    assert counters["stats"]["unique_graphs"] == 1


@gpu
def test_ranges_are_replayed_from_cuda_graphs():
    op = by_size(mutating=False)
    fn = lambda w, x: op(w, x, x.sin()) + 1
    compiled = torch.compile(fn, fullgraph=True, dynamic=True, mode="reduce-overhead")
    w = torch.randn(16, device="cuda")
    for rows in (5, 20) * 3:
        x = torch.randn(rows, 16, device="cuda")
        want = fn(w, x)
        ran.clear()
        torch.testing.assert_close(compiled(w, x), want)
    assert not ran


def test_a_static_size_is_tuned_once_and_a_wrong_name_is_refused():
    op = by_size(mutating=False)
    args = torch.randn(16), torch.randn(20, 16), torch.randn(20, 16)
    assert winners(op, *args) == ["<lambda>, few=True"]
    torch.compiler.reset()
    tune(op, CustomOpConfig(), dispatch_on={"tensor_name": "z", "dim": 0}, split_points=[4])
    with pytest.raises(InductorError, match="dimension 0 of 'z'"):
        tuned(op, *args)


# ---- remembering


def test_another_graph_times_nothing_and_a_new_registration_is_never_served_stale():
    op = slow_op(double)

    def compile_with(label, fn=lambda x: op(x)):
        torch.compiler.reset()
        counters.clear()
        tune(op, lambda x: stall(x, label, False) * 2)
        ran.clear()
        torch.compile(fn)(torch.randn(8))
        return counters["aot_autograd"]["autograd_cache_hit"]

    with graph_caches():
        assert not compile_with("old") and ran["op"]
        assert compile_with("old") and ran == {"old": 1}
        assert not compile_with("old", lambda x: op(x) + 1) and ran == {"old": 1}
        assert not compile_with("new") and ran["op"] and not ran["old"]


def test_stored_only_makes_a_miss_an_error():
    op = tune(slow_op(double), double)
    tuned(op, torch.randn(8))
    torch.compiler.reset()
    with config.patch(custom_op_tuning_stored_only=True):
        assert tuned(op, torch.randn(8))[0]["basis"].startswith("stored")
        with pytest.raises(InductorError, match=r"No stored result for .*\(x=float32\[4, 4\]\)"):
            tuned(op, torch.randn(4, 4), dynamic=False)


# ---- from a lowering


def test_autotune_custom_op_on_ir_nodes():
    op, seen = slow_op(matmul), []

    @register_lowering(op._opoverload, type_promotion_kind=None)
    def _(a, b):
        arguments = "mm", [split_k] * 2, [a, b], [{"splits": 3}, {"splits": 2}], op._opoverload
        usual = autotune_custom_op(*arguments)
        result, choice = autotune_custom_op(*arguments, return_choice=True)
        seen.extend([isinstance(usual, tuple), choice.decomposition, choice.decomposition_kwargs])
        for change, error in (
            ({1: split_k}, TypeError),
            ({3: [{}]}, ValueError),
            ({2: []}, RuntimeError),
            ({1: [], 3: []}, RuntimeError),
        ):
            with pytest.raises(error):
                autotune_custom_op(*(change.get(i, value) for i, value in enumerate(arguments)))
        return result

    with quietly():
        assert_matches_eager(lambda a, b: op(a + 1, b), torch.randn(4, 8), torch.randn(8, 4))
    assert seen == [compat.ALWAYS_RETURNS_CHOICE, split_k, {"splits": 2}]


def test_a_winner_that_ends_in_a_cat_is_lowered_as_it_would_be_in_place():
    from torch._inductor import lowering

    def rotate(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * 2 - b, b * 2 + a], -1)

    op, seen, cat = define_op(rotate), [], lowering.lowerings[torch.ops.aten.cat.default]

    def watched(*args):
        seen.append(all(map(lowering.is_pointwise_use, lowering.V.current_node.users)))
        return cat(*args)

    register_custom_op_autotuning(op, [CustomOpConfig()], include_fallback=False)
    with mock.patch.dict(lowering.lowerings, {torch.ops.aten.cat.default: watched}):
        assert_matches_eager(lambda x: op(x) * 0.5, torch.randn(8, 8))
    assert seen and all(seen)

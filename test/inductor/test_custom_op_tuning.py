"""The fastest candidate wins, for each range of sizes, and is remembered."""

import functools
import time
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
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
)
from torch._inductor.op_tuning.errors import TuningWarning
from torch._inductor.op_tuning.timing import launch_configs
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    gpu,
    graph_caches,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)
from torch.testing._internal.tuned_ops import (
    double,
    matmul,
    norm_inputs,
    ran,
    rms,
    rms_slowly,
    slow_op,
    split_k,
    stall,
    THE_OP,
    tune,
    tuned,
    winners,
)


# ---- choosing


@on_each_device
def test_the_fastest_wins_and_fuses_and_equal_calls_are_tuned_once(device):
    op = tune(slow_op(rms), rms_slowly, rms)

    def fn(x, w):
        return F.silu(op(F.silu(op(x + 1, w)) + 1, w))

    (record,) = tuned(fn, *norm_inputs(device))
    assert (record["winner"], record["calls"]) == ("rms", 2)
    assert record["name"] == f"{op._qualname}_autotuned"
    torch.compiler.reset()
    metrics.reset()
    _, (code,) = run_and_get_code(torch.compile(fn), *norm_inputs(device))
    assert (
        code.count(".run(" if device == "cuda" else " = async_compile.cpp_pybinding(")
        == 1
    )


def test_candidates_are_timed_with_their_neighbours():
    op = tune(slow_op(double), double)
    fn = torch.compile(lambda x: (op((x @ x).erf()).tanh() @ x).sigmoid())
    _, codes = run_and_get_code(fn, torch.randn(8, 8))
    assert (
        "erf" in codes[0] and "tanh" in codes[0] and "extern_kernels.mm" not in codes[0]
    )


def test_the_op_itself_competes_at_every_shape_unless_left_out():
    op = tune(define_op(rms), rms_slowly)
    assert (
        winners(
            lambda a, b, w: (op(a, w), op(b[:3], w)), torch.randn(8, 64), *norm_inputs()
        )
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
        define_op(scale, fake=lambda x, algo=0: x * 2),
        *(CustomOpConfig(algo=n) for n in (1, 2)),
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
        define_op(scale, fake=lambda x, algo=0: x * 2),
        *(CustomOpConfig(algo=n) for n in (1, 2)),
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
        with pytest.raises(
            InductorError, match=f"ValueError: .*empty list for {op._qualname}"
        ):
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
    with pytest.warns(
        TuningWarning, match="Unknown argument name 'z'.* are x, w, rows, gain"
    ):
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
    op, args = (
        tune(slow_op(double), double),
        [torch.randn(n, device="cuda") for n in (1 << 16, 99)],
    )

    def fn(x, other):
        return op(x.add_(1)).sin(), other.cos()

    timer = mock.Mock(wraps=launch_configs.device_milliseconds)
    with config.patch(force_disable_caches=True):
        with mock.patch.object(launch_configs, "device_milliseconds", timer):
            assert_matches_eager(fn, *args)
        _, codes = run_and_get_code(torch.compile(fn), *args)
    kernels = codes[-1].split("inductor_meta=")[1:]
    assert timer.called
    assert {
        ("cos(" in kernel, launch_configs.BACK_TO_BACK in kernel) for kernel in kernels
    } == {
        (False, True),
        (True, False),
    }


def test_config_patches_apply_while_the_winner_is_lowered():
    op = tune(
        slow_op(double),
        CustomOpConfig(double, config_patches={"fallback_by_default": True}),
    )
    _, codes = run_and_get_code(torch.compile(lambda x: op(x).sin()), torch.randn(8))
    assert (
        "= torch.ops.aten.mul" in codes[-1] and "= torch.ops.aten.sin" not in codes[-1]
    )


@gpu
@pytest.mark.parametrize(
    ("mode", "winner"), [("reduce-overhead", "waits"), (None, "works")]
)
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
    captured = torch.compiler.nested_compile_region(
        lambda x: op(x + 1), backend_options=options
    )
    with decisions.collect() as records, torch.no_grad():
        assert_matches_eager(
            lambda x: op(captured(x)[1:]), torch.randn(8, device="cuda")
        )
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
    assert winners(op, torch.randn(8, device="cuda"), mode="reduce-overhead") == [
        "<lambda>"
    ]


@gpu
@pytest.mark.parametrize(
    "sync", [lambda x: x.sum().item(), lambda x: torch.cuda.synchronize()]
)
def test_a_candidate_that_cannot_be_captured_is_dropped(sync):
    def syncing(x: Tensor) -> Tensor:
        sync(x)
        return x * 2

    helper = define_op(syncing, fake=double)
    op = tune(slow_op(double), lambda x: helper(x), double)
    with pytest.warns(TuningWarning, match="cannot be captured"):
        assert winners(op, torch.randn(8, device="cuda"), mode="reduce-overhead") == [
            "double"
        ]
    assert torch.randn(8, device="cuda").isfinite().all()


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

    def fn(w, x, y):
        return op(w, x, y.sin()) + 1

    compiled = torch.compile(fn, fullgraph=True)
    for rows, used in ((5, "many"), (2, "many"), (8, "many"), (9, "few"), (100, "few")):
        w, x, y = (
            torch.randn(s, device=device) for s in ((16,), (rows, 16), (rows, 16))
        )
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

    def fn(w, x):
        return op(w, x, x.sin()) + 1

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
    tune(
        op,
        CustomOpConfig(),
        dispatch_on={"tensor_name": "z", "dim": 0},
        split_points=[4],
    )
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


def test_stored_only_serves_a_fixed_size_from_its_range():
    by_size = {"tensor_name": "x", "dim": 0, "range_upper_bound": 256}
    op = tune(slow_op(double), double, dispatch_on=by_size, split_points=[8, 64])
    torch._dynamo.mark_dynamic(x := torch.randn(40, 8), 0)
    ranges = tuned(op, x)
    with config.patch(custom_op_tuning_stored_only=True):
        for rows, index in (1, 0), (9, 1), (1000, 2):
            torch.compiler.reset()
            (record,) = tuned(op, torch.randn(rows, 8), dynamic=False)
            assert record["candidates"] == ranges[index]["candidates"]
        with pytest.raises(InductorError, match="No stored result"):
            tuned(op, torch.randn(1, 9), dynamic=False)


def test_stored_only_makes_a_miss_an_error():
    op = tune(slow_op(double), double)
    tuned(op, torch.randn(8))
    torch.compiler.reset()
    with config.patch(custom_op_tuning_stored_only=True):
        assert tuned(op, torch.randn(8))[0]["basis"].startswith("stored")
        with pytest.raises(
            InductorError, match=r"No stored result for .*\(x=float32\[4, 4\]\)"
        ):
            tuned(op, torch.randn(4, 4), dynamic=False)

"""memory_limit holds as sizes and limits change, and for the sum of a step's graphs."""

import copy
import json
import random
from unittest import mock

import pytest

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._functorch._aot_autograd.memory_limit import steps
from torch._functorch._aot_autograd.memory_limit.limit import MemoryLimitError
from torch._inductor import scheduler
from torch._inductor.memory_trace import working_memory
from torch._inductor.memory_trace.allocator import Allocator
from torch._inductor.runtime.benchmarking import benchmarker
from torch.testing._internal.compile_controls import (
    gpu,
    graph_caches,
    isolated,  # noqa: F401
    on_each_device,
    peak_bytes,
    run_script,
)
from torch.testing._internal.triton_on_cpu import replacing_constant, triton_on_cpu
from torch.utils.checkpoint import checkpoint


MIB = 2**20


@pytest.fixture(autouse=True)
def nothing_on_top(monkeypatch):
    """A first launch flushes the GPU's cache with a buffer, and a first matmul gets a workspace."""
    if torch.cuda.is_available():
        monkeypatch.setitem(vars(benchmarker), "L2_cache_size", 512)
        Net(depth=1).cuda()(batch(device="cuda")).backward()


class Block(nn.Sequential):
    def __init__(self, *more):
        super().__init__(nn.Linear(16, 128), nn.Tanh(), *more, nn.Linear(128, 16))

    def forward(self, x):
        return x + super().forward(x)


class Net(nn.Module):
    def __init__(self, more=tuple, depth=6):
        super().__init__()
        self.layers = nn.ModuleList(Block(*more()) for _ in range(depth))

    def forward(self, x, call=lambda layer, x: layer(x)):
        for layer in self.layers:
            x = call(layer, x)
        return x.sum(-1).square().mean()


def batch(*shape, device="cpu"):
    return torch.randn(*shape or [1024], 16, device=device, requires_grad=True)


def measure(model, loss, *args, device="cpu"):
    """Return a step's peak and gradients."""
    model.zero_grad()
    torch.manual_seed(1)
    peak = peak_bytes(lambda: loss(*args).backward(), device)
    return peak, [x.grad.clone() for x in model.parameters()]


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.fixture
def repeats():
    """Counts the forwards that are run again."""
    seen, restore = [], steps.Call._restore

    def counting(call, index):
        seen.extend([call] * (not call.restored))
        return restore(call, index)

    with mock.patch.object(steps.Call, "_restore", counting):
        yield seen


def check(model, compiled, limit, *args, eager=None, device="cpu"):
    want = measure(model, eager or model, *args)[1]
    with config.patch(memory_limit=limit):
        compiled(*args).backward()
        peak, got = measure(model, compiled, *args, device=device)
    assert peak <= limit
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    return peak


@on_each_device
@pytest.mark.parametrize("trades_rows", [False, True])
def test_sizes_in_any_order_take_three_compiles(device, trades_rows):
    model, draw, before = Net().to(device), random.Random(0), graphs()
    limit = measure(model, model, batch(4, 512, device=device), device=device)[0] // 2
    shapes = [(4, n) for n in [100, 64, *draw.sample(range(64, 512), 10), 512]]
    if trades_rows:
        shapes = [(n, 2048 // n) for n in (4, 8, 2, 32, 3, 100, 7)]
    compiled = torch.compile(model, mode="regional")
    peaks = [
        check(model, compiled, limit, batch(*x, device=device), device=device)
        for x in shapes
    ]
    assert graphs() - before == 3 - trades_rows
    if not trades_rows:  # a small batch still gets the plan that recomputes nothing
        assert (
            check(model, compiled, limit, batch(4, 64, device=device), device=device)
            == peaks[1]
        )
        with (
            config.patch(memory_limit=limit),
            pytest.raises(BackendCompilerFailed, match="smallest limit"),
        ):
            compiled(batch(4, 4096, device=device))


@pytest.mark.parametrize("limit", [None, "1GiB"])
def test_a_gpus_thresholds_for_fusing_reductions_add_no_compile(limit):
    norm, before = nn.RMSNorm(1024), graphs()
    compiled = torch.compile(lambda x: norm(x), dynamic=True)
    can_fuse = scheduler.MixOrderReduction.can_fuse.__func__
    checks_device = getattr(scheduler, "_is_gpu_triton_backend", can_fuse)
    on_gpus = checks_device, ("cuda", "xpu"), ("cpu",)
    with (
        triton_on_cpu(),
        replacing_constant(*on_gpus),
        config.patch(memory_limit=limit),
    ):
        for rows in 6000, 100:
            compiled(torch.ones(rows, 1024, requires_grad=True))
    assert graphs() - before == (1 if limit else 2)


def test_other_sizes_run_no_op_and_a_warm_start_knows_them_too():
    model = Net()
    limit = measure(model, model, batch(2048))[0] // 2
    with graph_caches(), config.patch(enable_autograd_cache=True):
        for _ in range(2):
            torch.compiler.reset()
            compiled = torch.compile(model, mode="regional", dynamic=True)
            check(model, compiled, limit, batch(300))
            with (
                mock.patch.object(working_memory, "_peak_of", side_effect=SystemExit),
                torch.compiler.set_stance("fail_on_recompile"),
            ):
                check(model, compiled, limit, batch(700))
            check(model, compiled, limit, batch(2048))
        assert counters["aot_autograd"]["autograd_cache_hit"] == 2
        torch.compiler.reset()
        compiled = torch.compile(model, mode="regional", dynamic=True)
        check(model, compiled, limit, batch(2048))
        with (
            config.patch(memory_limit=limit),
            pytest.raises(BackendCompilerFailed, match="smallest limit"),
        ):
            compiled(batch(16384))


def test_without_a_dry_run_sizes_are_bounded_all_the_same():
    model = Net()
    limit = measure(model, model, batch(2048))[0] * 2 // 3
    compiled = torch.compile(model, backend="aot_eager", dynamic=True)
    for rows in 300, 500, 2048:
        check(model, compiled, limit, batch(rows))


@pytest.mark.parametrize("first", [None, "1GiB"])
def test_another_limit_plans_again_and_none_keeps_the_last_plan(first):
    model, x = Net(), batch()
    compiled = torch.compile(model, backend="aot_eager")
    with config.patch(memory_limit=first):
        compiled(x).backward()
    peak = check(model, compiled, measure(model, compiled, x)[0] * 3 // 4, x)
    assert measure(model, compiled, x)[0] == peak


def test_a_function_never_falls_back_to_eager():
    compiled = torch.compile(lambda x, name: x.sin() * len(name), backend="aot_eager")
    with (
        config.patch(memory_limit="1MiB"),
        torch._dynamo.config.patch(suppress_errors=True, recompile_limit=2),
    ):
        with pytest.raises(BackendCompilerFailed, match="smallest limit"):
            compiled(batch(MIB // 16), "")
        compiled(batch(), "a"), compiled(batch(), "b")
        with pytest.raises(MemoryLimitError, match="recompile_limit allows"):
            compiled(batch(), "c")


def test_evaluation_is_under_the_limit_too():
    model, x = Net(), batch()
    compiled = torch.compile(model, mode="regional")
    with torch.no_grad():
        with (
            config.patch(memory_limit=1000),
            pytest.raises(BackendCompilerFailed) as caught,
        ):
            compiled(x)
        with config.patch(
            memory_limit=(limit := caught.value.inner_exception.smallest)
        ):
            torch.testing.assert_close(compiled(x), model(x))
            assert 0.9 * limit <= peak_bytes(lambda: compiled(x)) <= limit


def by_layer(model, **how):
    run = torch.compile(lambda layer, x: layer(x), **how or {"backend": "aot_eager"})
    return lambda x: model(x, run)


@on_each_device
@pytest.mark.parametrize("dropout", [False, True])
def test_layers_that_are_compiled_apart_share_the_limit_from_the_first_step(
    device, dropout, repeats
):
    model, x = (
        Net(lambda: [nn.Dropout()] * dropout, depth=10).to(device),
        batch(device=device),
    )
    compiled = by_layer(model)
    free, want = measure(model, compiled, x, device=device)
    state, before = torch.rand(1, device=device), graphs()
    for limit, fewest, most in (2 * free, 0, 0), (free * 3 // 4, 2, 6):
        with config.patch(memory_limit=limit):
            with torch.random.fork_rng():
                model.layers[0].zero_grad(), compiled(x)
            for _ in range(2):
                repeats.clear()
                peak, got = measure(model, compiled, x, device=device)
                assert peak <= limit and fewest <= len(repeats) <= most
                torch.testing.assert_close(got, want)
                assert torch.rand(1, device=device) == state
    assert graphs() - before == 2


def test_a_graph_break_settles_on_plans_that_repeat_no_forward(repeats):
    first, second, x = Net(), Net(depth=2), batch()
    model = nn.ModuleList([first, second])

    def loss(x):
        x = x * first(x)
        torch._dynamo.graph_break()
        return second(x)

    limit, compiled = (
        measure(model, loss, x)[0] * 2 // 3,
        torch.compile(loss, mode="regional"),
    )
    for _ in range(2):
        check(model, compiled, limit, x, eager=loss)
    repeats.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        check(model, compiled, limit, x, eager=loss)
    assert not repeats


@on_each_device
def test_two_forwards_before_one_backward(device, repeats):
    model, x = Net().to(device), batch(4096, device=device)
    limit, compiled = (
        measure(model, model, x, device=device)[0] * 3 // 4,
        torch.compile(model, mode="regional"),
    )

    def twice(fn):
        return lambda x: F.logsigmoid(fn(x) - 0.9 * fn(x))

    with config.patch(memory_limit_reserve=limit // 10):
        check(model, twice(compiled), limit, x, eager=twice(model), device=device)
        assert len(repeats) == 1  # in the first step


def test_backward_twice_through_an_evicted_call(repeats):
    model, x = Net(), batch()
    limit, want = measure(model, model, x)
    model.zero_grad()
    with config.patch(memory_limit=limit * 2 // 3, donated_buffer=False):
        loss = by_layer(model)(x) / 2
        loss.backward(retain_graph=True), loss.backward()
    torch.testing.assert_close([x.grad for x in model.parameters()], want)
    assert len(repeats) > len(set(repeats)) > 0


def test_a_forward_that_writes_is_never_run_again(repeats):
    model, x = Net(lambda: [nn.BatchNorm1d(128)]), batch()
    twin = copy.deepcopy(model)
    free, _ = measure(twin, twin, x)
    compiled = by_layer(model)
    with (
        config.patch(memory_limit=free // 2),
        pytest.raises(MemoryLimitError, match="smallest limit"),
    ):
        compiled(x).backward()
    assert not repeats and int(model.layers[0][2].num_batches_tracked) == 1


@pytest.mark.parametrize("is_early", [True, False])
def test_a_changed_input_is_never_read_again(is_early):
    model, x, offset = Net(), batch(), torch.ones(16)
    run = torch.compile(lambda layer, x, offset: layer(x + offset), backend="aot_eager")

    def loss(run):
        def call(layer, x):
            own = offset.clone() if is_early else offset
            result = run(layer, x, own)
            if is_early and layer is model.layers[0]:
                own.zero_()
            return result

        return model(x, call)

    free, want = measure(model, loss, lambda layer, x, offset: layer(x + offset))
    with config.patch(memory_limit=free * 3 // 4):
        if is_early:
            return torch.testing.assert_close(measure(model, loss, run)[1], want)
        value = loss(run)
        offset.zero_()
        with pytest.raises(RuntimeError, match="memory_limit has to run again"):
            value.backward()


def test_checkpoints_around_compiled_layers(repeats):
    model, x = Net(), batch()
    run = torch.compile(lambda layer, x: layer(x), backend="aot_eager")

    def loss(x):
        return model(x, lambda *args: checkpoint(run, *args, use_reentrant=False))

    check(model, loss, measure(model, model, x)[0] * 2 // 3, x)
    assert not repeats


def test_a_result_that_is_kept_is_no_part_of_later_steps(repeats):
    model, x = Net(), batch()
    limit, compiled = (
        measure(model, model, x)[0] * 3 // 4,
        torch.compile(model, backend="aot_eager"),
    )
    with config.patch(memory_limit=limit, memory_limit_reserve=limit // 10):
        kept = compiled(x)
        for _ in range(2):
            check(model, compiled, limit, x)
    assert kept.grad_fn is not None and not repeats


def test_gradients_count_in_their_own_dtype():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).bfloat16()
    x = torch.ones(2, 256).bfloat16()
    for weight in model.parameters():
        weight.grad_dtype = torch.float32
    compiled = torch.compile(lambda: model(x).sum(), backend="aot_eager")
    with (
        config.patch(memory_limit=MIB * 3 // 4),
        pytest.raises(Exception, match="smallest limit") as caught,
    ):
        compiled()
    limit = getattr(caught.value, "inner_exception", caught.value).smallest
    assert (
        check(model, compiled, limit + 4096, eager=lambda: model(x).sum()) > 0.8 * limit
    )


@gpu
def test_the_limit_holds_with_sizes_rounded_to_powers_of_two():
    model, x = Net().cuda(), batch(66000, device="cuda")
    torch.cuda.memory._set_allocator_settings("roundup_power2_divisions:2")
    try:
        assert set(Allocator.current().divisions) == {2}
        limit = measure(model, model, x, device="cuda")[0] * 2 // 3
        check(model, torch.compile(model, mode="regional"), limit, x, device="cuda")
        assert graphs() == 1
    finally:
        torch.cuda.memory._set_allocator_settings("")


@gpu
def test_eager_work_counts_from_the_second_step():
    model, x = Net().cuda(), batch(16384, device="cuda")
    limit, compiled = (
        measure(model, model, x, device="cuda")[0],
        torch.compile(model, mode="regional"),
    )
    kept = []

    def loss(x):
        value = compiled(x)
        kept.append(x.new_empty(limit // 12))
        value.register_hook(
            lambda _: torch.autograd.Variable._execution_engine.queue_callback(
                kept.clear
            )
        )
        return value

    check(model, loss, limit, x, device="cuda")


TRITON_SCRIPT = """
import json, torch
from torch._inductor import decisions
from torch.testing._internal.triton_on_cpu import triton_on_cpu

torch._functorch.config.memory_limit = "1GiB"
layer = torch.nn.Linear(8, 8)
step = torch.compile(lambda x, factor: layer(x).tanh() * factor)
with decisions.collect() as records, triton_on_cpu() as launches:
    for factor in 0.5, 0.25:
        step(torch.ones(8, 8), factor)
print(json.dumps([len(launches), [r["basis"] for r in records if r["kind"] == "memory"]]))
"""


def test_code_with_triton_kernels_and_a_changing_float_is_dry_run(tmp_path):
    pytest.importorskip("triton")
    launches, bases = json.loads(run_script(tmp_path, TRITON_SCRIPT).splitlines()[-1])
    assert launches and bases == ["from a dry run of the generated code"] * 2

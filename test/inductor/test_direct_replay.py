"""Direct replay stays right, and keeps replaying, under what a server does to it."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import torch
from torch import nn, Tensor
from torch._dynamo.utils import counters
from torch._inductor import config, cudagraph_trees, decisions
from torch._inductor.cudagraph_partition import direct_replay, replay_pool
from torch._inductor.scheduler import register_should_partition_rule
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    define_op,
    gpu,
    graph_caches,
    isolated,  # noqa: F401
    no_gradients,  # noqa: F401
    strict_regions,  # noqa: F401
)


DIRECT = {"triton.cudagraphs": True, "triton.cudagraph_direct_replay": True}
PARTITIONS = 4
host = {"step": 0}


@pytest.fixture
def replay():
    original = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as spy:
        spy.side_effect = original
        yield spy


def split_op(fn, **options):
    op = define_op(fn, **options)
    register_should_partition_rule(op, lambda *args: True)
    return op


def add_step(x: Tensor) -> Tensor:
    return x + host["step"] % 7


def add_step_into(x: Tensor, out: Tensor) -> None:
    out.copy_(add_step(x))


class Stack(nn.Module):
    def __init__(self, op=None, wrap=lambda fn: fn):
        super().__init__()
        op = op or split_op(add_step)
        self.layer = wrap(lambda linear, x: op(linear(x).sin()).cos() + x)
        self.linears = nn.ModuleList(nn.Linear(32, 32, device="cuda") for _ in range(3))

    def forward(self, x):
        for linear in self.linears:
            x = self.layer(linear, x)
        return x


def compiled(fn, **settings):
    return torch.compile(fn, options=DIRECT | settings, dynamic=True, fullgraph=True)


def steps(model, run, rows, replay):
    """Check each step against eager, and return how many graphs it replayed."""
    counts = []
    for n in rows:
        host["step"] += 1
        replay.reset_mock()
        x = torch.randn(n, 32, device="cuda")
        torch.testing.assert_close(run(x), model(x), rtol=1e-3, atol=1e-3)
        counts.append(replay.call_count)
    return counts


def reload(linear):
    linear.load_state_dict(nn.Linear(32, 32, device="cuda").state_dict(), assign=True)


def live_graphs():
    gc.collect()
    return sum(issubclass(type(x), torch.cuda.CUDAGraph) for x in gc.get_objects())


@gpu
@pytest.mark.parametrize(
    "wrap", [lambda fn: fn, nested_compile_region], ids=["flat", "region"]
)
@pytest.mark.parametrize("mutating", [False, True])
def test_each_size_is_replayed_from_its_second_call(wrap, mutating, replay):
    op = split_op(add_step_into, mutates=["out"]) if mutating else split_op(add_step)

    def call(x):
        out = torch.empty_like(x)
        return (op(x, out), out)[1] if mutating else op(x)

    model = Stack(call, wrap)
    counts = steps(model, compiled(model), [4, 16, 4, 16, 4, 4, 16], replay)
    assert counts == [0, 0, *[PARTITIONS] * 5]
    assert cudagraph_trees.get_manager(0, create_if_none_exists=False) is None


@gpu
def test_a_graph_from_the_cache_knows_its_sizes(replay):
    model = Stack()
    with graph_caches():
        for _ in range(2):
            torch.compiler.reset()
            assert (
                steps(model, compiled(model), [4, 9] * 3, replay)[2:]
                == [PARTITIONS] * 4
            )
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


@gpu
def test_results_last_and_keep_their_aliases(replay):
    model = Stack()

    def fn(x, state):
        return (y := model(x + state.add_(1)), y[1:], y.t() @ x)

    run, got, want = torch.compile(fn, options=DIRECT), [], []
    states = [torch.zeros(32, device="cuda") for _ in "ab"]
    for host["step"] in range(6):
        x = torch.randn(1, 32, device="cuda").expand(8, 32)
        got.append(run(x, states[0]))
        want.append(fn(x, states[1]))
    torch.testing.assert_close(
        (got, states[0]), (want, states[1]), rtol=1e-3, atol=1e-3
    )
    assert got[-1][1].data_ptr() == got[-1][0][1].data_ptr() and replay.called


@gpu
def test_training_is_left_to_cuda_graph_trees():
    linear, x = nn.Linear(32, 32, device="cuda"), torch.randn(8, 32, device="cuda")

    def fn(x):
        return linear(x).sin().sum()

    with torch.enable_grad():
        run, want = (
            torch.compile(fn, options=DIRECT),
            torch.autograd.grad(fn(x), linear.weight),
        )
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(torch.autograd.grad(run(x), linear.weight), want)
    assert list(cudagraph_trees.get_manager(0).get_roots())


@gpu
def test_only_the_listed_sizes_are_captured(replay):
    def fn(x):
        return x.sum(1).sin()

    run = torch.compile(fn, options=DIRECT | {"triton.cudagraph_capture_sizes": (4,)})

    def dynamic(x):
        torch._dynamo.mark_dynamic(x, 0)
        return run(x)

    assert steps(fn, dynamic, [4, 5] * 3, replay) == [0, 0, 1, 0, 1, 0]


@gpu
def test_recordings_are_bounded(replay, monkeypatch):
    monkeypatch.setattr(replay_pool, "GRAPHS_BYTES", 3 << 19)  # two recordings
    model, before = Stack(), live_graphs()
    run = compiled(model)
    counts = steps(model, run, [n for n in range(2, 12) for _ in range(3)], replay)
    assert counts[2::3] == [PARTITIONS] * 10
    assert live_graphs() - before <= 3 * PARTITIONS + 1  # one keeps the pool


@gpu
@pytest.mark.parametrize("which", [0, 2])
def test_it_records_again_after_each_reload_and_drops_the_old(which, replay):
    model, before = Stack(), live_graphs()
    run = compiled(model)
    for _ in range(12):
        assert steps(model, run, [8] * 8, replay)[2:] == [PARTITIONS] * 6
        reload(model.linears[which])
    assert live_graphs() - before <= 2 * PARTITIONS + 1


@gpu
def test_it_backs_off_only_while_weights_keep_moving(replay):
    model, kept = Stack(), []
    run, recorded = compiled(model), 0
    for _ in range(40):
        kept.append(model.state_dict())
        reload(model.linears[1])
        recorded += any(steps(model, run, [8] * 3, replay))
    assert 0 < recorded <= 3 and counters["inductor"]["cudagraph_skips"] == 1
    assert steps(model, run, [8] * 8, replay)[-1] == PARTITIONS


@gpu
def test_two_models_that_share_a_weight_both_replay(replay):
    first, second = Stack(op := split_op(add_step)), Stack(op)
    second.linears[0], second.layer = first.linears[0], first.layer
    runs = {model: compiled(model) for model in (first, second)}
    counts = [
        steps(model, run, [8], replay) for _ in range(8) for model, run in runs.items()
    ]
    assert counts[-4:] == [[PARTITIONS]] * 4 and counters["stats"]["unique_graphs"] == 1


@gpu
def test_graphs_share_a_pool_and_may_run_in_any_order(replay):
    first, second = Stack(), lambda x: (x @ x.t() @ x).tanh()
    runs = compiled(first), compiled(second)

    def both(fns):
        return lambda x: (a := fns[0](x), fns[1](a), fns[0](fns[1](x)))

    assert (
        steps(both((first, second)), both(runs), [8] * 4, replay)[-1]
        == 2 * PARTITIONS + 2
    )
    assert len({call.args[0].pool() for call in replay.call_args_list}) == 1


@gpu
def test_the_hundredth_request_through_generate_is_replayed(replay):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "vocab_size": 256,
    }
    shape = transformers.LlamaConfig(num_attention_heads=4, **sizes)
    model, kept = transformers.LlamaForCausalLM(shape).cuda().eval(), []
    ask = {
        "max_new_tokens": 8,
        "min_new_tokens": 8,
        "do_sample": False,
        "pad_token_id": 0,
    }
    ask |= {"output_logits": True, "return_dict_in_generate": True}
    how = transformers.CompileConfig(mode="regional-autotune")
    for _ in range(100):
        prompt = torch.randint(3, 256, (1, 5), device="cuda")
        replay.reset_mock()
        kept.append(
            model.generate(
                prompt, cache_implementation="static", compile_config=how, **ask
            )
        )
    assert replay.call_count >= 6
    want = model.generate(prompt, **ask).logits
    torch.testing.assert_close(kept[-1].logits, want, rtol=1e-3, atol=1e-3)


@gpu
@pytest.mark.parametrize("counts", [[3] * 5, [3, 4, 4, 4, 5, 6]])
def test_views_of_a_result_are_replayed_at_any_size(counts, replay):
    def fn(x, rows):
        y = x.sin()
        return y[None], y[1:].t(), y[0].expand(rows, -1)

    compiled = torch.compile(fn, options=DIRECT)
    calls = [(torch.randn(4, 4, device="cuda"), rows) for rows in counts]
    results = [compiled(*call) for call in calls]
    torch.testing.assert_close(results, [fn(*call) for call in calls])
    assert replay.call_count >= 2
    if len(set(counts)) == 1:
        with direct_replay.watching_calls() as watched:
            compiled(*calls[0])
        ((recording,),) = watched[0][0].recordings.values()
        assert "_skip_the_wrapper" in recording._call.__qualname__


@gpu
def test_a_partition_that_is_not_captured_is_logged():
    def fn(x, state):
        return state.add_(x).sin()

    x, states = torch.randn(8, device="cuda"), torch.zeros(2, 8, device="cuda")
    run = torch.compile(fn, options=DIRECT)
    with decisions.collect() as records:
        for _ in range(3):
            torch.testing.assert_close(run(x, states[0]), fn(x, states[1]))
    planned, skipped = map(decisions.describe, records)
    assert "0 captured" in planned and "mutated inputs" in skipped
    assert counters["inductor"]["cudagraph_skips"] == 1
    with config.patch({"triton.cudagraph_or_error": True}):
        torch.compiler.reset()
        run = torch.compile(fn, options=DIRECT)
        with pytest.raises(RuntimeError, match="mutated inputs"):
            for _ in range(3):
                run(x, states[0])


@gpu
def test_what_a_split_op_keeps_is_not_overwritten(replay):
    kept = []

    def keep(x: Tensor) -> Tensor:
        kept.append((x, x.clone()))
        return x + 1

    model = Stack(split_op(keep, fake=torch.empty_like))
    assert not any(steps(model, compiled(model), [8] * 4, replay))
    assert (
        all(torch.equal(*pair) for pair in kept)
        and counters["inductor"]["cudagraph_skips"]
    )


@gpu
def test_a_graph_that_is_dropped_during_a_capture_does_not_spoil_it(replay):
    doomed = [Stack()]
    run = compiled(doomed[0])
    assert steps(doomed[0], run, [8] * 3, replay)[-1]
    gc.collect()  # what earlier tests left may hold graphs that are not direct replay's
    doomed[:] = [x for x in gc.get_objects() if type(x) is direct_replay.DirectReplay]

    def collect(x: Tensor) -> Tensor:
        while torch.cuda.is_current_stream_capturing() and doomed:
            doomed.pop().drop_recordings()
            gc.collect()
        return x + 1

    op = define_op(collect, fake=torch.empty_like)

    def fn(x):
        return op(x.sin()) * 2

    assert steps(fn, compiled(fn), [8] * 3, replay) == [0, 1, 1] and not doomed


@gpu
def test_threads_on_their_own_streams_meet_new_sizes(replay):
    model = Stack()
    run = compiled(model)
    inputs = [torch.randn(n, 32, device="cuda") for n in range(3, 10)]
    wanted = [model(x) for x in inputs]
    run(inputs[0])
    torch.cuda.synchronize()

    def serve(first):
        with torch.no_grad(), torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [(i % 7, run(inputs[i % 7])) for i in range(first, first + 60)]
        stream.synchronize()
        return results

    # Threads race on the settings that dynamic=True patches.
    dynamo = torch._dynamo.config
    with dynamo.patch(assume_static_by_default=dynamo.assume_static_by_default):
        with ThreadPoolExecutor(4) as threads:
            served = [
                entry for results in threads.map(serve, range(4)) for entry in results
            ]
    for index, got in served:
        torch.testing.assert_close(got, wanted[index], rtol=1e-3, atol=1e-3)
    assert replay.call_count > 120 * PARTITIONS


@gpu
@pytest.mark.parametrize("first", [2, 3, 7, 20])
@pytest.mark.parametrize(
    "hold", [lambda x: x, lambda x: x[1:].detach()], ids=["itself", "a view"]
)
def test_what_a_split_op_keeps_on_a_later_call_is_not_overwritten(first, hold):
    kept, calls = [], iter(range(10**6))

    def keep(x: Tensor) -> Tensor:
        if next(calls) == first:
            kept.append((hold(x), hold(x).clone()))
        return x + 1

    model, other = Stack(split_op(keep, fake=torch.empty_like)), Stack()
    runs = compiled(model), compiled(other)
    for _ in range(12):
        x = torch.randn(8, 32, device="cuda")
        for run in runs:
            run(x)
    torch.cuda.empty_cache()
    torch.testing.assert_close(runs[0](x), model(x), rtol=1e-3, atol=1e-3)
    assert kept and all(torch.equal(*pair) for pair in kept)


@gpu
def test_deterministic_algorithms_do_not_overwrite_the_inputs(replay):
    def fn(x):
        return x * 2 + 1

    torch.use_deterministic_algorithms(True)
    try:
        assert steps(fn, compiled(fn), [8] * 4, replay) == [0, 1, 1, 1]
    finally:
        torch.use_deterministic_algorithms(False)


@gpu
def test_blocks_that_share_a_graph_are_all_replayed(replay):
    model = nn.Sequential(*(nn.Linear(32, 32, device="cuda") for _ in range(24)))
    block = torch.compile(lambda linear, x: linear(x).sin(), options=DIRECT)

    def through(step):
        return lambda x: [x := step(linear, x) for linear in model][-1]

    eager = through(lambda linear, x: linear(x).sin())
    assert steps(eager, through(block), [8] * 4, replay)[2:] == [24, 24]


@gpu
def test_sizes_that_grow_in_even_steps_are_not_all_recorded(replay):
    model, before = Stack(), live_graphs()
    run = compiled(model)
    steps(model, run, [*range(2, 30)] * 3, replay)
    assert live_graphs() - before <= 3 * PARTITIONS
    assert steps(model, run, [40] * 3, replay)[-1] == PARTITIONS


@gpu
def test_a_few_sizes_that_take_turns_are_all_replayed(replay):
    model, sizes = Stack(), [4, 8, 9, 65, 300, 17]
    run = compiled(model)
    steps(model, run, sizes * 3, replay)
    assert steps(model, run, sizes, replay) == [PARTITIONS] * len(sizes)


@gpu
def test_another_thread_draws_undisturbed_during_a_capture(replay):
    drawn = []

    def draw():
        drawn.append(torch.rand(4, device="cuda").cpu())

    def meanwhile(x: Tensor) -> Tensor:
        if torch.cuda.is_current_stream_capturing():
            (thread := threading.Thread(target=draw)).start()
            thread.join()
        return x + 1

    op = define_op(meanwhile, fake=torch.empty_like)
    run, x = compiled(lambda x: op(x.sin()) * 2), torch.ones(8, device="cuda")
    run(x)
    torch.manual_seed(1)
    torch.testing.assert_close(run(x), (x.sin() + 1) * 2)
    torch.manual_seed(1)
    draw()
    assert replay.called and torch.equal(*drawn)


@gpu
def test_a_graph_that_draws_is_replayed_with_new_numbers(replay):
    run, x = compiled(lambda x: x + torch.rand_like(x)), torch.ones(64, device="cuda")
    assert len({float(run(x).sum()) for _ in range(5)}) == 5 and replay.call_count == 4


@gpu
def test_a_capture_that_fails_costs_no_call(replay):
    failures = [1]

    def waiting(x: Tensor) -> Tensor:
        if torch.cuda.is_current_stream_capturing() and failures and failures.pop():
            torch.cuda.synchronize()
        return x + 1

    op = define_op(waiting, fake=torch.empty_like)

    def fn(x):
        return op(x.sin()) * 2

    assert steps(fn, compiled(fn), [8] * 8, replay)[-1] == 1 and not failures

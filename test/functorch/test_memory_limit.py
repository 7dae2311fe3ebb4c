"""A step stays within memory_limit, as measured, and gives eager's gradients."""

import contextlib
import functools
import gc
from unittest import mock

import pytest

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._functorch import config, partitioners
from torch._functorch._aot_autograd.memory_limit import plans, search
from torch._functorch._aot_autograd.memory_limit.estimate import Estimate
from torch._functorch._aot_autograd.memory_limit.limit import limit_in_bytes
from torch._functorch._aot_autograd.regions import repartition
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._higher_order_ops.regions.graphs import direct_calls
from torch._inductor import compile_fx, decisions
from torch._inductor.memory_trace import working_memory
from torch.compiler import mark_region
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.testing._internal.compile_controls import (
    gpu,
    graph_caches,
    isolated,  # noqa: F401
    on_each_device,
    peak_bytes,
    strict_regions,  # noqa: F401
)
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


ROWS, WIDTH = 1024, 32


class Block(nn.Module):
    def __init__(self, inner=128, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        self.dropout, self.run = dropout, lambda fn, x: fn(x)

    def body(self, x):
        return self.down(
            F.dropout(F.gelu(self.up(F.layer_norm(x, (WIDTH,)))), self.dropout)
        )

    def forward(self, x):
        return x + self.run(self.body, x)


class Job:
    def __init__(
        self, blocks=None, device="cpu", context=contextlib.nullcontext, **how
    ):
        self.model = nn.Sequential(*(blocks or (Block() for _ in range(6)))).to(device)
        self.x, self.device = torch.randn(ROWS, WIDTH, device=device), device
        self.how, self.context = how or {"mode": "regional"}, context

    def loss(self, x):
        return self.model(x).float().square().mean()

    def step(self, fn):
        torch.manual_seed(1)
        with self.context():
            loss = fn(self.x)
        loss.backward()

    def measure(self, fn):
        self.model.zero_grad()
        peak = peak_bytes(lambda: self.step(fn), self.device)
        return peak, [weight.grad.clone() for weight in self.model.parameters()]

    def compile(self, limit):
        torch.compiler.reset()
        if torch.cuda.is_available():
            gc.collect()  # an earlier test's CUDA graphs take cuBLAS's workspaces with them
        fn = torch.compile(self.loss, fullgraph=True, **self.how)
        with decisions.collect() as self.records, config.patch(memory_limit=limit):
            self.step(fn)
        return fn

    @functools.cached_property
    def free(self):
        return self.measure(self.compile(None))

    def fit(self, share=None, limit=None, against_eager=True, tolerance=1e-4):
        """Return the record of a compile under the limit."""
        limit = limit or int(self.free[0] * share)
        want = self.measure(self.loss)[1] if against_eager else self.free[1]
        self.fn = self.compile(limit)
        peak, got = self.measure(self.fn)
        (record,) = [record for record in self.records if record["kind"] == "memory"]
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
        assert peak <= limit and 0.95 * peak <= record["peak"] <= min(
            1.05 * peak, limit
        )
        assert "mode" not in self.how or "dry run" in record["basis"]
        return record


def budgets(record):
    return [call["budget"] for call in record["calls"]]


@on_each_device
def test_early_calls_recompute_and_no_more_of_them_than_needed(device):
    job = Job(device=device)
    record = job.fit(0.8)
    # The first call has a body of its own, since its input needs no gradient.
    recomputes = [budget is not None for budget in budgets(record)[1:]]
    assert (
        recomputes == sorted(recomputes, reverse=True)
        and recomputes[0]
        and not recomputes[-1]
    )
    # One is the forward's, and one the backward's.
    assert [r["kind"] for r in job.records].count("region") == 2
    assert "(Block.forward): as without a limit" in decisions.describe(record)
    tighter = job.fit(0.45)
    assert sum(call["saved_bytes"] for call in tighter["calls"]) < 0.4 * job.free[0]


@on_each_device
@pytest.mark.parametrize("share", [0.6, 0.35])
def test_a_graph_without_regions_fits(device, share):
    record = Job([Block() for _ in range(8)], device, mode="default").fit(share)
    assert record["budget"] < 1 and not record["calls"]


@pytest.mark.parametrize("regions", [False, True])
def test_a_backend_that_fuses_nothing_fits(regions):
    with torch._dynamo.config.patch(auto_compile_regions=regions):
        record = Job(backend="aot_eager").fit(0.5)
    assert (
        bool(record["calls"]) == regions
        and "as if nothing were fused" in record["basis"]
    )


def test_bodies_that_differ_in_their_plan_say_so():
    job = Job()
    job.x.requires_grad_()
    job.fit(0.8)
    forward, _ = (record for record in job.records if record["kind"] == "region")
    assert forward["differences"]
    assert all("bytes for backward" in x for x in forward["differences"])


@on_each_device
def test_a_result_that_is_written_in_place_costs_no_second_compile(device):
    job = Job([*(Block() for _ in range(6)), nn.Linear(WIDTH, 1024)], device)
    job.loss = lambda x: job.model(x).square().sum(1).log().mean()
    original = search.Search._next_plan
    with mock.patch.object(search.Search, "_next_plan", autospec=True) as compiled:
        compiled.side_effect = original
        assert None in budgets(job.fit(0.85))
    assert compiled.call_count == 1


@pytest.mark.parametrize("mode", ["default", "regional"])
def test_budgets_share_their_work_and_get_the_halves_that_they_would_alone(mode):
    shared, budgets_seen = repartition.Repartitioner.__call__, {}

    def compare(self, joint, *args, mark=lambda gm: None, **kwargs):
        alone = repartition.Repartitioner(compile_fx.partition_fn)
        want = shared(
            alone, search.copy_with_subgraphs(joint), *args, mark=mark, **kwargs
        )
        passes.reset_mock(), solves.reset_mock()
        got = shared(self, joint, *args, mark=mark, **kwargs)
        assert [half.code for half in got] == [half.code for half in want]
        budgets_seen.setdefault(self, []).append((passes.called, solves.call_count))
        return got

    def spy(owner, name):
        return mock.patch.object(owner, name, wraps=getattr(owner, name))

    with (
        mock.patch.object(repartition.Repartitioner, "__call__", compare),
        spy(compile_fx, "_recursive_joint_graph_passes") as passes,
        spy(partitioners, "get_default_op_list") as solves,  # once in each solve
    ):
        Job([Block() for _ in range(4)], mode=mode).fit(0.7)
    first, *others = max(budgets_seen.values(), key=len)
    assert first[0] and len(others) >= 4 and not any(ran for ran, _ in others)
    # Each has one solve of its own at most, and all share three.
    assert sum(count for _, count in others) <= len(others) + 3


def test_a_body_is_partitioned_once_for_each_budget():
    cut, seen = repartition.Repartitioner.__call__, []

    def note(self, joint, *args, **kwargs):
        if not direct_calls(joint):
            seen.append((joint.code, config.activation_memory_budget))
        return cut(self, joint, *args, **kwargs)

    with mock.patch.object(repartition.Repartitioner, "__call__", note):
        record = Job([Block() for _ in range(6)]).fit(0.85)
    assert len(set(budgets(record))) > 1
    assert len(seen) == len(set(seen)) > 1


@pytest.mark.parametrize(("limit", "recomputing"), [(250, 1), (245, 1), (100, 3)])
def test_a_peak_that_no_plan_lowers_is_no_reason_to_recompute_more(limit, recomputing):
    def of_call(budget):
        return Estimate([100 if budget is None else 10] * 2, 0, {}, budget is not None)

    step = Estimate([100, 200, 300, 300, 200, 100, 250], 3, {}, 10)
    spans = [(n, i > 2, range(i, i + 1)) for i, n in enumerate([0, 1, 2, 2, 1, 0])]
    outline, body = plans.Outline(step, spans), plans.Body(of_call, is_free=True)
    plan = plans.Planner([body] * 3, lambda _: outline, False).within(limit)
    assert sum(budget is not None for budget in plan.calls) == recomputing


def test_a_roomy_limit_changes_nothing():
    job = Job()
    record = job.fit(limit=1 << 30)
    assert record["budget"] is None and set(budgets(record)) == {None}
    assert job.measure(job.fn)[0] == job.free[0]


@on_each_device
@pytest.mark.parametrize("mode", ["regional", "default"])
def test_dropout_keeps_its_mask(device, mode):
    Job([Block(dropout=0.3) for _ in range(6)], device, mode=mode).fit(
        0.6, against_eager=False
    )


@on_each_device
def test_autocast(device):
    context = functools.partial(torch.autocast, device, torch.bfloat16)
    Job(device=device, context=context).fit(0.6, tolerance=2e-2)


def test_blocks_of_several_sizes_and_gradients_that_accumulate():
    job = Job([Block(inner) for inner in (64, 256, 64, 256, 64, 256)])
    record = job.fit(0.5)
    once = [weight.grad.clone() for weight in job.model.parameters()]
    assert peak_bytes(lambda: job.step(job.fn)) <= record["limit"]
    torch.testing.assert_close(
        [p.grad for p in job.model.parameters()], [2 * x for x in once]
    )


def test_a_region_keeps_its_own_budget_and_the_rest_is_planned_around_it():
    job = Job()
    options = NestedCompileRegionOptions(activation_memory_budget=1.0)
    mark_region(job.model[0], backend_options=options)
    first, *rest = job.fit(0.6)["calls"]
    assert first["budget"] is None and first["saved_bytes"] > 2 * rest[0]["saved_bytes"]


def test_what_a_checkpoint_must_save_is_saved():
    def policy(context, op, *args, **kwargs):
        is_matmul = op in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default)
        return (
            CheckpointPolicy.MUST_SAVE
            if is_matmul
            else CheckpointPolicy.PREFER_RECOMPUTE
        )

    job, contexts = (
        Job(),
        functools.partial(create_selective_checkpoint_contexts, policy),
    )

    def selective(fn, x):
        return checkpoint(fn, x, use_reentrant=False, context_fn=contexts)

    job.x.requires_grad_()  # or the first block has a body of its own, which may be inlined
    for block in job.model[:3]:
        block.run = selective
    calls = job.fit(0.8)["calls"]
    assert (
        min(call["saved_bytes"] for call in calls[:3])
        >= ROWS * 128 * 4
        > calls[3]["saved_bytes"]
    )


def test_regions_inside_regions():
    job = Job(
        [nn.Sequential(mark_region(Block()), mark_region(Block())) for _ in range(3)]
    )
    for pair in job.model:
        mark_region(pair)
    assert len(job.fit(0.5)["calls"]) == 3


@on_each_device
def test_too_small_a_limit_names_one_that_is_met(device):
    job = Job(device=device)
    with pytest.raises(
        BackendCompilerFailed, match=r"peak: \d+ of float32\[1024, "
    ) as caught:
        job.compile("1KB")
    smallest = caught.value.inner_exception.smallest
    assert f"{smallest:,} bytes" in str(caught.value) and smallest < 0.45 * job.free[0]
    job.fit(limit=smallest)


def test_a_plan_covers_a_declared_range():
    job = Job()
    torch._dynamo.mark_dynamic(job.x, 0, min=ROWS // 2, max=2 * ROWS)
    limit = job.free[0]
    fn, job.x = job.compile(limit), torch.randn(2 * ROWS, WIDTH)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert job.measure(fn)[0] <= limit


def test_a_warm_start_plans_nothing_and_reports_the_plan():
    job = Job()
    with graph_caches(), config.patch(enable_autograd_cache=True):
        cold = job.fit(0.6)
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        assert (
            job.fit(0.6) == cold
            and counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
        )
        assert job.fit(0.45)["peak"] < cold["peak"]


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("8GiB", 8 << 30),
        ("8GB", 8 * 10**9),
        (" 1.5 mib ", 3 << 19),
        ("100", 100),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes(value, size):
    with config.patch(memory_limit=value):
        assert limit_in_bytes() == size


@pytest.mark.parametrize(
    "value", ["plenty", "8G", "1,5GB", "", 0, -1, 0.5, True, float("nan")]
)
def test_a_value_that_is_no_size_is_a_value_error(value):
    with (
        config.patch(memory_limit=value),
        pytest.raises(ValueError, match="is no size"),
    ):
        torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(2))


@on_each_device
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_transformers_model(device, checkpointed):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            num_hidden_layers=4, vocab_size=128, use_cache=False, **sizes
        )
    )
    if checkpointed:
        model.gradient_checkpointing_enable()
    job = Job([model], device)
    job.x = torch.randint(128, (4, 128), device=device)
    job.loss = lambda tokens: model(tokens, labels=tokens).loss
    # With checkpoints there is little left to save, and the estimate errs upward.
    assert len(job.fit(1.01 if checkpointed else 0.55)["calls"]) == 4


@pytest.mark.parametrize("frozen", [None, "weight"])
def test_a_first_convolution_whose_input_needs_no_gradient(frozen):
    layer = nn.Conv1d(ROWS, 4, 3)
    layer.weight.requires_grad_(not frozen)
    job, trained = Job([layer], backend="aot_eager"), [layer.bias]
    want = torch.autograd.grad(job.loss(job.x), trained)
    job.compile("1GiB")
    torch.testing.assert_close([x.grad for x in trained], want)
    assert any(record["kind"] == "memory" for record in job.records)


@gpu
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["EFFICIENT", "FLASH", "CUDNN"])
def test_attentions_backward_is_measured_with_its_forwards_seeds(kind, dropout):
    q = torch.randn(4, 8, 1024, 64, device="cuda").bfloat16().requires_grad_()
    fn = torch.compile(
        lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=dropout).sum(),
        mode="regional",
    )
    with (
        sdpa_kernel(getattr(SDPBackend, f"{kind}_ATTENTION")),
        config.patch(memory_limit="1GiB"),
        mock.patch.object(working_memory, "_measured", {}) as measured,
        decisions.collect() as records,
    ):
        fn(q).backward()
        assert q.grad.isfinite().all()
        q.grad = None
        # What the allocator adds to a reused block depends on the tests that ran before.
        start = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        fn(q).backward()
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - start
    (record,) = (record for record in records if record["kind"] == "memory")
    assert any("attention_backward" in key for key in measured)
    assert 4 * q.nbytes < peak <= record["peak"]

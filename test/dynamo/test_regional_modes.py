import copy
import functools
import pickle
import warnings

import pytest

import torch
from torch import nn
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._dynamo.utils import counters
from torch._higher_order_ops.invoke_subgraph import (
    NestedCompileBackend,
    NestedCompileRegionOptions,
)
from torch._higher_order_ops.regions.graphs import direct_calls
from torch._inductor import decisions
from torch._inductor.async_compile import AsyncCompile
from torch.compiler import nested_compile_region
from torch.fx._analysis.values import graphs_in
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    gpu,
    isolated,  # noqa: F401
    on_each_device,
    run_script,
    strict_regions,  # noqa: F401
)
from torch.utils.checkpoint import checkpoint


MODES = ["regional", "regional-autotune", "regional-autotune-no-cudagraphs"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Other(Block):
    def forward(self, x, scale=2.0):
        return self.linear(x).sin() * scale


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        for layer in (
            self.layers.values() if hasattr(self.layers, "values") else self.layers
        ):
            x = layer(x)
        return x


def blocks(count=3, kind=Block):
    return [kind() for _ in range(count)]


def check(model, fn=None, **options):
    """Compares results and all gradients with eager's. Returns the decision records."""
    # If it needed no gradient, the first call would have a body of its own, which 2.13 inlines.
    x = torch.randn(4, 8, device=next(model.parameters()).device, requires_grad=True)
    fn = fn or model
    results = []
    with decisions.collect() as records, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*inlined")
        for run in fn, torch.compile(fn, **{"fullgraph": True, **options}):
            model.zero_grad()
            x.grad = None
            (y := run(x)).square().sum().backward()
            results.append([y.clone(), x.grad, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    return [record for record in records if record["kind"] != "traces"]


def calls_found(model, fn=None):
    """Returns the number of region calls in each body, the outer graph's first."""
    backend = AotEagerAndRecordGraphs()
    with torch._dynamo.config.patch(auto_compile_regions=True):
        check(model, fn, backend=backend)
    target = torch.ops.higher_order.invoke_subgraph
    counts = [
        len(m.graph.find_nodes(op="call_function", target=target))
        for m in backend.graphs[0].modules()
    ]
    return counts[0], sum(counts[1:])


def region_calls(records, graph="forward"):
    return [
        r["calls"] for r in records if r["kind"] == "region" and r["graph"] == graph
    ]


@on_each_device
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_trains_with_its_blocks_as_regions(device, mode):
    model = nn.Sequential(*blocks()).to(device)
    assert region_calls(check(model, mode=mode)) == [3]


def test_a_modes_settings_can_be_given_as_options_and_end_with_their_compile():
    assert set(MODES) <= set(torch._inductor.list_mode_options())
    model = nn.Sequential(*blocks())
    assert region_calls(
        check(model, options=torch._inductor.list_mode_options("regional"))
    ) == [3]
    assert region_calls(check(model)) == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(*blocks()),
        lambda: Stack(nn.ModuleList(blocks())),
        lambda: Stack(nn.ModuleDict(zip("abc", blocks(), strict=True))),
        lambda: Stack(nn.ModuleList([Block()] * 3)),
    ],
    ids=["Sequential", "ModuleList", "ModuleDict", "shared"],
)
def test_blocks_are_found_in_each_container_under_any_backend(make):
    assert calls_found(make()) == (3, 0)


def test_a_function_that_closes_over_the_model_and_slices_its_layers():
    model = Stack(nn.ModuleList(blocks(4, Other)))

    def fn(x):
        for layer in model.layers[1:]:
            x = layer(x, scale=3.0)
        return model.layers[0](x, scale=3.0)

    assert calls_found(model, fn) == (4, 0)


def test_a_class_that_occurs_once_is_no_block():
    assert calls_found(nn.Sequential(Block(), Other(), Block())) == (2, 0)
    assert calls_found(nn.Sequential(Block(), Other())) == (0, 0)


def test_only_the_outermost_blocks_count():
    stages = (Stack(nn.ModuleList(blocks())) for _ in range(2))
    assert calls_found(nn.Sequential(*stages)) == (2, 0)


def test_a_marked_region_keeps_its_options():
    options = NestedCompileRegionOptions(
        NestedCompileBackend.INDUCTOR, {"epilogue_fusion": False}
    )

    class Marked(Block):
        forward = nested_compile_region(Block.forward, backend_options=options)

    records = check(nn.Sequential(*blocks(2, Marked)), mode="regional")
    assert region_calls(records) == [2]
    assert all(
        "epilogue_fusion = False" in decisions.describe(record) for record in records
    )


def test_hooks_run_and_the_model_is_not_changed():
    model, forward = nn.Sequential(*blocks()), Block.forward
    before = [set(vars(module)) for module in model]
    assert calls_found(model) == (3, 0)
    assert Block.forward is forward and before == [
        set(vars(module)) for module in model
    ]
    hooked = pickle.loads(pickle.dumps(model))
    hooked[1].register_forward_pre_hook(lambda module, args: args[0] * 2)
    hooked[2].register_forward_hook(lambda module, args, y: y - args[0])
    torch.compiler.reset()
    assert calls_found(hooked) == (3, 0)


def test_a_block_that_cannot_be_a_region_is_inlined_without_a_warning():
    class Breaks(Block):
        def forward(self, x):
            torch._dynamo.graph_break()
            return self.linear(x)

    with torch._dynamo.config.patch(auto_compile_regions=True):
        records = check(
            nn.Sequential(*blocks(2, Breaks)), backend="aot_eager", fullgraph=False
        )
    assert "Breaks.forward is inlined, because" in decisions.describe(records[0])


def test_a_block_is_kept_under_a_checkpoint_and_inlined_under_another_operator():
    model = nn.Sequential(*blocks())

    def fn(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    with torch._dynamo.config.patch(auto_compile_regions=True):
        backend = AotEagerAndRecordGraphs()
        assert not check(model, fn, backend=backend)
        assert sum(len(direct_calls(gm)) for gm in graphs_in(backend.graphs[0])) == 3

        def branches(x):
            return torch.cond(
                x.sum() > 0, lambda y: model[0](y), lambda y: model[1](y), (x,)
            )

        records = check(model, lambda x: branches(x) + 1, backend="aot_eager")
    # Eager's cond compiles its branches too, and may add a record of its own.
    (cause,) = {record["cause"] for record in records}
    assert "under a higher-order operator" in cause


class Counts(Block):
    def __init__(self, seen=2):
        super().__init__()
        self.seen = seen

    def forward(self, x):
        self.seen += 1
        return self.linear(x) + torch.arange(8, device=x.device) + self.seen


@pytest.mark.parametrize("starts", [(2, 2, 2), (0, 0, 0), (2, 5, 2)], ids=str)
def test_an_int_that_the_code_advances_causes_no_recompile(starts):
    model, x = nn.Sequential(*map(Counts, starts)), torch.randn(4, 8)
    eager, compiled = (
        copy.deepcopy(model),
        torch.compile(model, fullgraph=True, mode=MODES[2]),
    )
    with torch.no_grad():
        for _ in range(5):
            torch.testing.assert_close(compiled(x), eager(x))
        assert counters["stats"]["unique_graphs"] == 1
        model[2].seen = eager[2].seen = 40
        torch.testing.assert_close(compiled(x), eager(x))
    assert [layer.seen for layer in model] == [layer.seen for layer in eager]


def test_without_a_mode_nothing_is_a_region():
    model = nn.Sequential(*blocks())
    with decisions.collect() as records:
        assert_matches_eager(model, torch.randn(4, 8))
    assert not records


@gpu
def test_the_first_attention_of_a_process_may_be_in_a_block(tmp_path):
    source = """
        import torch
        from torch._inductor import decisions

        class Block(torch.nn.Module):
            def forward(self, x):
                return x + torch.nn.functional.scaled_dot_product_attention(x, x, x)

        model = torch.nn.Sequential(Block(), Block(), Block())
        x = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.float16)
        with decisions.collect() as records:
            got = torch.compile(model, mode="regional")(x)
        torch.testing.assert_close(got, model(x), rtol=0.02, atol=0.02)
        print([(r["calls"], r["bodies"]) for r in records if r["kind"] == "region"])
    """
    assert run_script(tmp_path, source) == "[(3, 1)]"


def test_a_float_that_changes_compiles_as_often_as_on_stock_torch():
    layers = nn.ModuleList(blocks(kind=Other))

    def fn(x, scale):
        return sum(layer(x, scale) for layer in layers)

    compiled, x = torch.compile(fn, mode="regional"), torch.randn(4, 8)
    with torch.no_grad(), torch._dynamo.config.patch(strict_compile_regions=False):
        for step in range(5):
            torch.testing.assert_close(compiled(x, 1 + step / 8), fn(x, 1 + step / 8))
    assert counters["stats"]["unique_graphs"] == 2


def test_a_backend_that_fails_on_a_found_region_gets_the_graph_without():
    def backend(gm, inputs):
        if direct_calls(gm):
            raise NotImplementedError("no higher-order operators")
        return gm

    settings = {"auto_compile_regions": True, "verify_compile_regions": False}
    with (
        torch._dynamo.config.patch(**settings, strict_compile_regions=False),
        decisions.collect() as records,
    ):
        assert_matches_eager(
            nn.Sequential(*blocks()), torch.randn(4, 8), backend=backend
        )
    assert any("no higher-order operators" in x.get("cause", "") for x in records)


def test_two_embeddings_are_no_repeated_block():
    parts = nn.ModuleDict(
        {
            "tokens": nn.Embedding(50, 8),
            "positions": nn.Embedding(4, 8),
            "body": Stack(nn.ModuleList(blocks())),
        }
    )

    def run(tokens):
        return parts.body(parts.tokens(tokens) + parts.positions(torch.arange(4)))

    with (
        decisions.collect() as records,
        torch._dynamo.config.patch(auto_compile_regions=True),
    ):
        assert_matches_eager(run, torch.arange(4), backend="aot_eager")
    assert [r["name"] for r in records if "traced" in r] == ["Block.forward"]


def test_blocks_whose_forward_a_library_has_wrapped():
    model = Stack(nn.ModuleList(blocks()))
    for block in model.layers:
        block.inner = block.forward
        block.forward = functools.partial(lambda module, x: module.inner(x * 2), block)
    with (
        decisions.collect() as records,
        torch._dynamo.config.patch(auto_compile_regions=True),
    ):
        assert_matches_eager(
            model, torch.randn(2, 8, requires_grad=True), backend="aot_eager"
        )
    assert [(r["calls"], r["traced"]) for r in records if "traced" in r] == [(3, 1)]


@pytest.mark.parametrize(("starts", "traces"), [([3] * 4, 1), ([3, 3, 5, 3], 2)])
def test_blocks_that_count_share_a_trace_while_their_counts_are_equal(starts, traces):
    class Counting(Block):
        def forward(self, x):
            self.count += 1
            return super().forward(x) + self.count

    model = Stack(nn.ModuleList(blocks(4, Counting)))
    for block, start in zip(model.layers, starts, strict=True):
        block.count = start
    twin, x = copy.deepcopy(model), torch.randn(2, 8)
    compiled = torch.compile(
        model, options={"auto_compile_regions": True, "dynamic_counters": True}
    )
    with decisions.collect() as records, torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(compiled(x), twin(x))
        assert [r["traced"] for r in records if "traced" in r] == [traces]
        model.layers[1].count = twin.layers[1].count = 20
        torch.testing.assert_close(compiled(x), twin(x))
    assert [x.count for x in model.layers] == [x.count for x in twin.layers]


@gpu
def test_compile_workers_start_before_tracing_ends(monkeypatch):
    captured = []
    monkeypatch.setattr(
        AsyncCompile,
        "wakeup",
        lambda: captured.append(counters["stats"]["calls_captured"]),
    )
    counters.clear()
    model = Stack(nn.ModuleList([Block(), Block()])).cuda()
    torch.compile(model, mode="regional")(torch.randn(2, 8, device="cuda"))
    assert captured.count(0) == 1

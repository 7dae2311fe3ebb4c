"""What is inlined, what it keeps, and how faults of the compiler's own are told apart."""

import warnings
from unittest import mock

import pytest

import torch
from torch import Tensor
from torch._dynamo.regions import boundary, call
from torch._dynamo.regions.inlining import RegionInlinedWarning
from torch._dynamo.testing import EagerAndRecordGraphs
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._higher_order_ops.regions.graphs import direct_calls
from torch.compiler import nested_compile_region as region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    graph_caches,
    inlining_allowed,
    isolated,  # noqa: F401
    partitioned_on_cpu,
)


@pytest.fixture(autouse=True)
def may_inline():
    with inlining_allowed():
        yield


def with_settings(fn, settings):
    return region(
        fn, backend_options=NestedCompileRegionOptions(inductor_configs=settings)
    )


def test_a_namesake_of_an_inlined_region_is_kept():
    def make(transposes):
        def block(x):
            return (x.t_() if transposes else x).sin()

        return region(block)

    inlined, kept = make(True), make(False)
    backend = EagerAndRecordGraphs()
    with pytest.warns(RegionInlinedWarning, match="changes the shape"):
        assert_matches_eager(
            lambda x: kept(kept(inlined(x * 2))), torch.randn(4, 4), backend=backend
        )
    assert len(direct_calls(backend.graphs[0])) == 2


FAULTS = [(call, "snapshot_values"), (boundary, "writes_and_effects")]


@pytest.mark.parametrize("where", FAULTS, ids=["tracing", "boundary"])
def test_an_internal_error_asks_for_a_report_and_fails_a_test(where):
    block, x = region(lambda x: x.sin()), torch.randn(4)

    def fn(x):
        return block(block(x))

    with mock.patch.object(*where, side_effect=KeyError("planted")):
        with pytest.raises(Exception, match=r"KeyError: 'planted'.*Please report it"):
            with torch._dynamo.config.patch(verify_compile_regions=True):
                torch.compile(fn, backend="eager")(x)
        torch.compiler.reset()
        with pytest.warns(
            RegionInlinedWarning, match=r"KeyError: 'planted'.*Please report it"
        ):
            with torch._dynamo.config.patch(verify_compile_regions=False):
                assert_matches_eager(fn, x, backend="eager")


@pytest.mark.parametrize(
    ("skipped", "fault"),
    [
        ("_move_views_to_callers", "shares memory"),
        ("_move_writes_to_callers", "writes to an input under autograd"),
        ("_publish_mutations", "was left out"),
    ],
)
@torch._dynamo.config.patch(verify_compile_regions=True)
def test_the_verifier_notices_a_pass_that_did_nothing(skipped, fault):
    block = region(lambda x, y: (x.sin(), x.t(), y.add_(1).cos()))
    fn = torch.compile(lambda x: block(x, torch.zeros(4)), backend="eager")
    with mock.patch.object(boundary, skipped), pytest.raises(Exception, match=fault):
        fn(torch.randn(4, 4, requires_grad=True))


@pytest.mark.parametrize("cause", ["refusal", "graph break"])
def test_an_inlined_region_stays_out_of_cuda_graphs(cause):
    captured = {}

    def probe(x: Tensor, where: str) -> Tensor:
        captured[where] = partitions.running
        return x.clone()

    def count(total: Tensor) -> None:
        captured["write"] = partitions.running
        total.add_(1)

    probe_op = define_op(probe, fake=lambda x, where: torch.empty_like(x))
    count_op = define_op(count, mutates=["total"], fake=lambda total: None)

    def block(x):
        x = probe_op(x.t_(), "first")
        if cause == "graph break":
            torch._dynamo.graph_break()
        count_op(x)
        return probe_op(x, "second")

    # The two give the same graph, which the caches must tell apart.
    with partitioned_on_cpu() as partitions, graph_caches(), warnings.catch_warnings():
        warnings.simplefilter("ignore", RegionInlinedWarning)
        for settings in ({}, {"triton.cudagraphs": False}):
            torch.compiler.reset()
            inner = with_settings(block, settings)

            def fn(x, inner=inner):
                return probe_op(inner(probe_op(x, "before")), "after")

            assert_matches_eager(fn, torch.randn(4, 4), fullgraph=False)
            inside = dict.fromkeys(["first", "write", "second"], not settings)
            assert captured == {"before": True, **inside, "after": True}


def test_an_inlined_region_keeps_a_setting_that_guards_its_numerics():
    settings, seen = {"emulate_precision_casts": True, "max_fusion_size": 3}, []
    block = with_settings(lambda x: x.t_() @ x, settings)
    config = torch._inductor.config
    with (
        config.patch(
            post_grad_custom_pre_pass=lambda _: seen.append(config.get_config_copy())
        ),
        pytest.warns(RegionInlinedWarning, match="keeps .*emulate_precision_casts"),
    ):
        assert_matches_eager(lambda x: block(x @ x), torch.randn(4, 4))
    assert [key for key in settings if seen[0][key] == settings[key]] == [
        "emulate_precision_casts"
    ]


class Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.save_for_backward(total)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].add_(gradient)
        return gradient * 2, None


def test_a_write_in_backward_is_kept():
    block = region(lambda x, total: Accumulate.apply(x.sin(), total))
    x, total = torch.randn(4, requires_grad=True), torch.zeros(4)
    with pytest.warns(RegionInlinedWarning, match="its backward writes"):
        assert_matches_eager(
            lambda x, total: block(x, total), x, total, backend="aot_eager"
        )


def test_a_sparse_gradient_stays_sparse():
    tables = [torch.nn.Embedding(8, 4, sparse=True) for _ in range(2)]
    block, ids = region(lambda table, ids: table(ids).sin()), torch.tensor([1, 3])

    def gradients(loss):
        return torch.autograd.grad(loss(ids), [table.weight for table in tables])

    def loss(ids):
        return sum(block(table, ids).sum() for table in tables)

    with pytest.warns(RegionInlinedWarning, match="sparse gradient"):
        got = gradients(torch.compile(loss, backend="aot_eager"))
    torch.testing.assert_close(got, gradients(loss))


@pytest.mark.filterwarnings(
    "error::torch._dynamo.regions.inlining.RegionInlinedWarning"
)
def test_a_result_that_one_call_leaves_unused_gets_no_gradient():
    block = region(lambda x, w: (x.sin(), (x * w).cos()))

    def fn(x, first, last):
        return block(sum(block(x, first)), last)[0]

    inputs = (torch.rand(4, requires_grad=True) for _ in range(3))
    assert_matches_eager(fn, *inputs, backend="aot_eager")

import pytest

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._inductor import config, decisions, scheduler
from torch._inductor.exc import InductorError
from torch._inductor.scheduler import register_should_partition_rule
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensor
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
    partitioned_on_cpu,
    run_script,
    strict_regions,  # noqa: F401
)


registry = scheduler._custom_should_partition_fns


def always(*args, **kwargs):
    return True


def never(*args, **kwargs):
    return False


@pytest.fixture
def partitions():
    with partitioned_on_cpu() as watched:
        yield watched


def watched_op(partitions, **options):
    """An op, and for each of its compiled runs whether a CUDA graph would have captured it."""
    captured = []

    def halve(x: Tensor) -> Tensor:
        captured.append(partitions.running)
        return x / 2

    op = define_op(halve, fake=torch.empty_like, **options)
    op.register_autograd(lambda ctx, grad: op(grad))
    return op, captured


def run(fn, captured, *args, **options):
    compiled = torch.compile(fn, fullgraph=True, **options)
    assert_matches_eager(fn, *args, compiled=compiled)
    captured.clear()
    return compiled(*args)


def region(fn, **settings):
    options = NestedCompileRegionOptions(inductor_configs=settings)
    return nested_compile_region(fn, backend_options=options)


def double(x: Tensor) -> Tensor:
    return x * 2


def test_an_overload_a_packet_or_a_custom_op_can_be_named():
    op = define_op(double)
    for named in (op, op._opoverload, op._opoverload.overloadpacket):
        with register_should_partition_rule(named, always):
            assert registry == {op._opoverload: always}
        assert not registry
    register_should_partition_rule(torch.ops.aten.add, always)
    assert {torch.ops.aten.add.Tensor, torch.ops.aten.add.Scalar} <= registry.keys()


@pytest.mark.parametrize("op", [torch.ops.higher_order.cond, torch.add, "aten::add"])
def test_anything_else_is_a_type_error(op):
    with pytest.raises(TypeError, match="needs an operator"):
        register_should_partition_rule(op, always)


def test_registering_again_replaces_and_an_old_handle_removes_nothing():
    op = define_op(double)._opoverload
    old = register_should_partition_rule(op, always)
    new = register_should_partition_rule(op, never)
    old.remove()
    with register_should_partition_rule(op, always):
        assert registry[op] is always
    assert registry[op] is never
    new.remove()
    assert not registry


@pytest.mark.parametrize(("verdict", "runs"), [(True, 2), (False, 1)])
def test_the_verdict_decides_and_a_restored_registry_counts(partitions, verdict, runs):
    op, captured = watched_op(partitions)
    register_should_partition_rule(op, lambda x: verdict)
    saved = registry.copy()
    registry.clear()
    registry.update(saved)
    run(lambda x: op(x.sin()).cos(), captured, torch.randn(4))
    assert captured == [not verdict]
    assert partitions.runs[-runs:] == [(i, runs) for i in range(runs)]


def test_false_never_forces_an_unsafe_op_in(partitions):
    op, captured = watched_op(partitions, tags=[torch.Tag.cudagraph_unsafe])
    register_should_partition_rule(op, never)
    run(lambda x: op(x.sin()).cos(), captured, torch.randn(4))
    assert captured == [False]


def test_a_rule_gets_each_calls_arguments_once_in_the_schemas_form(partitions):
    def mix(
        x: Tensor,
        scale: float,
        rest: list[Tensor],
        bias: Tensor | None = None,
        *,
        n: int = 3,
    ) -> Tensor:
        real.append(x.stride())
        return (x * scale + sum(rest) + n).contiguous()

    real, seen = [], []
    op = define_op(mix, fake=lambda x, *args, **kwargs: x.new_empty(x.shape))
    register_should_partition_rule(
        op, lambda *args, **kwargs: bool(seen.append((args, kwargs)))
    )
    run(
        lambda x: op(op(x.sin().t(), 2.0, [x, x]), scale=1.0, rest=[x], n=5),
        real,
        torch.randn(4, 4),
    )
    (first, keywords), (second, other_keywords) = seen
    assert [type(a) for a in first] == [FakeTensor, float, list, type(None)]
    assert [type(a) for a in first[2]] == [FakeTensor] * 2
    assert (keywords, other_keywords, second[1]) == ({"n": 3}, {"n": 5}, 1.0)
    assert [first[0].stride(), second[0].stride()] == real == [(1, 4), (4, 1)]


def test_a_rule_sees_the_strides_that_inductor_chose(partitions):
    def note(x: Tensor) -> Tensor:
        real.append(x.stride())
        return x.sum(1)

    real, seen = [], []
    op = define_op(note, fake=lambda x: x.sum(1), tags=[torch.Tag.flexible_layout])
    register_should_partition_rule(op, lambda x: bool(seen.append(x.stride())))
    run(lambda x: op((x + 1).t().contiguous()), real, torch.randn(4, 8))
    assert seen == real == [(1, 8)]  # in eager, (4, 1)


def test_mutating_ops_and_ops_with_several_outputs(partitions):
    def write(x: Tensor, out: Tensor) -> None:
        captured.append(partitions.running)
        out.copy_(x / 2)

    def pair(x: Tensor) -> tuple[Tensor, Tensor]:
        captured.append(partitions.running)
        return x + 1, x - 1

    captured = []
    write_op = define_op(write, mutates=["out"], fake=lambda x, out: None)
    pair_op = define_op(pair, fake=lambda x: (x + 1, x - 1))
    register_should_partition_rule(write_op, lambda x, out: isinstance(out, FakeTensor))
    register_should_partition_rule(pair_op, always)

    def fn(x):
        out = torch.empty_like(x)
        write_op(x.sin(), out)
        a, b = pair_op(out.cos())
        return a * b

    run(fn, captured, torch.randn(4))
    assert captured == [False, False]
    assert all(
        isinstance(a, Tensor) for arguments in partitions.arguments for a in arguments
    )


@pytest.mark.parametrize("op", [torch.ops.aten.mm.default, torch.ops.aten.erf.default])
def test_rules_apply_to_ops_that_inductor_lowers_itself(partitions, op):
    register_should_partition_rule(op, lambda x, *rest: x.shape[0] == 4)
    with decisions.collect() as records:
        assert_matches_eager(
            lambda x: ((x.sin() @ x).erf() @ x)[:2].cos() @ x, torch.randn(4, 4)
        )
    outside = [p for p in records[0]["partitions"] if not p["captured"]]
    assert len(outside) == (2 if op is torch.ops.aten.mm.default else 1)


def test_a_rule_that_branches_on_a_size_adds_a_guard(partitions):
    op, captured = watched_op(partitions)
    register_should_partition_rule(op, lambda x: x.shape[0] > 8)
    fn = torch.compile(lambda x: op(x.sin()).cos(), dynamic=True, fullgraph=True)
    for rows in (4, 6, 16, 32, 8):
        fn(torch.randn(rows))
    assert captured == [True, True, False, False, True]
    assert counters["stats"]["unique_graphs"] == 2


def test_a_rule_that_cannot_be_decided_splits_and_says_why(partitions):
    op, captured = watched_op(partitions)
    register_should_partition_rule(op, lambda x: x.shape[0] > 8)
    x = torch.randn(4)
    torch._dynamo.decorators.mark_unbacked(x, 0)
    with decisions.collect() as records:
        run(lambda x: op(x.sin()).cos(), captured, x)
    assert captured == [False]
    assert "depends on data: u0 > 8" in decisions.describe(records[0])


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: 1, "returned 1. Return True or False"),
    ],
)
def test_a_broken_rule_is_named_with_its_op(partitions, rule, problem):
    op = define_op(double)
    register_should_partition_rule(op, rule)
    with pytest.raises(
        InductorError, match=f"rule <lambda> for {op._opoverload} {problem}"
    ):
        torch.compile(lambda x: op(x.sin()))(torch.randn(4))


def test_without_cuda_graphs_no_rule_is_asked_and_the_code_is_the_same():
    op, codes = define_op(double), []
    for _ in range(2):
        torch.compiler.reset()
        _, (code,) = run_and_get_code(
            torch.compile(lambda x: op(x.sin()).cos()), torch.randn(4)
        )
        codes.append(code.partition("\n")[2])
        register_should_partition_rule(op, lambda x: 1 / 0)
    assert codes[0] == codes[1]


def test_another_process_is_served_by_its_own_rule(tmp_path):
    source = """
        import sys, torch
        from torch._dynamo.utils import counters
        from torch._inductor.scheduler import register_should_partition_rule
        from torch.testing._internal.compile_controls import define_op, partitioned_on_cpu

        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        op = define_op(double)
        for limit in map(int, sys.argv[1:]):
            torch.compiler.reset()
            counters.clear()
            register_should_partition_rule(op, lambda x: x.shape[0] > limit)
            with partitioned_on_cpu() as partitions:
                torch.compile(lambda x: op(x.sin()).cos())(torch.ones(4))
            print(len(partitions.runs), counters["aot_autograd"]["autograd_cache_hit"], end="; ")
    """
    assert run_script(tmp_path, source, "8") == "1 0;"
    assert run_script(tmp_path, source, "2", "8") == "2 0; 1 1;"


@torch._dynamo.config.patch(
    capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
)
@pytest.mark.filterwarnings("ignore:The region .* was inlined")
@pytest.mark.parametrize("wrap", [lambda f: f, region], ids=["flat", "region"])
def test_a_size_from_a_split_op_enters_no_partition(partitions, wrap):
    def select(x: Tensor) -> Tensor:
        return x[x > 0]

    def fake(x):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    op = define_op(select, fake=fake)
    register_should_partition_rule(op, always)
    pick = wrap(lambda x: op(x.sin()))
    assert_matches_eager(lambda x: pick(x * 2).exp().sum() + x.cos(), torch.randn(16))
    shapes = {
        getattr(a, "shape", "a size") for args in partitions.arguments for a in args
    }
    assert partitions.runs and shapes <= {(16,), ()}


# ---- inside regions


@pytest.mark.parametrize("by", ["rule", "name", "tag"])
def test_regions_split_at_any_depth_in_both_directions(partitions, by):
    op, captured = watched_op(
        partitions, tags=[torch.Tag.cudagraph_unsafe] * (by == "tag")
    )
    if by == "rule":
        register_should_partition_rule(op, always)
    inner = region(lambda x, w: op((x @ w).t()[1:]).sin())
    outer = region(lambda x, w: x + torch.cat([inner(x.cos(), w), x[:1]]))

    def fn(x, w):
        return outer(outer(outer(x, w), w), w)

    with (
        config.patch(custom_should_partition_ops=[op._qualname] * (by == "name")),
        decisions.collect() as records,
    ):
        x, w = (torch.randn(4, 4, requires_grad=True) for _ in "xw")
        result = run(fn, captured, x, w)
    partitions.runs.clear()
    result.sum().backward()
    assert captured == [False] * 6
    # The end of one call shares a partition with the start of the next.
    assert partitions.runs == [(i, 4) for i in range(4)]
    assert {record["bodies"] for record in records if record["kind"] == "region"} == {1}


def test_a_split_op_that_writes_to_the_regions_inputs(partitions):
    def attend(x: Tensor, cache: Tensor, out: Tensor) -> None:
        captured.append(partitions.running)
        out.copy_(cache.add_(x))

    captured, op = (
        [],
        define_op(attend, mutates=["cache", "out"], fake=lambda *args: None),
    )
    register_should_partition_rule(op, always)

    @region
    def layer(x, cache):
        out = torch.empty_like(x)
        cache[0] = x.sum(0)
        op(x.sin()[1:], cache[1:], out[1:])
        return out[1:].sum(0) + cache

    with decisions.collect() as records:

        def fn(x, a, b):
            return layer(layer(x, a), b) + a

        run(fn, captured, *(torch.randn(4, 4) for _ in range(3)))
    assert captured == [False, False]
    text = decisions.describe(records[1])
    assert "3 captured, 2 outside" in text
    line = layer.__wrapped__.__wrapped__.__code__.co_firstlineno + 4
    assert f"{op._opoverload} at {__file__}:{line}: rule always" in text


def test_a_region_can_stay_out_or_be_the_only_one_in(partitions):
    op, captured = watched_op(partitions)
    out, inside = (
        region(lambda x: op(x.sin()), **{"triton.cudagraphs": v}) for v in (False, True)
    )
    with config.patch({"triton.cudagraphs": True}):
        run(lambda x: op(out(op(x))), captured, torch.randn(4))
    assert captured == [True, False, True]
    around = region(lambda x: op(inside(x)))
    run(lambda x: around(op(x)), captured, torch.randn(4))
    assert captured == [False, True, False]


@pytest.mark.parametrize("flow", ["cond", "while_loop"])
def test_an_op_in_control_flow_in_a_region_is_never_captured(partitions, flow):
    op, captured = watched_op(partitions)
    register_should_partition_rule(op, always)

    @region
    def block(x):
        x = x.sin() + 2
        if flow == "cond":
            return torch.cond(x.sum() > 0, lambda x: op(x), lambda x: x * 2, (x,)).cos()
        return torch.while_loop(lambda x: x.sum() > 1, lambda x: (op(x),), (x,))[
            0
        ].cos()

    run(lambda x: block(block(x)), captured, torch.randn(4))
    assert captured and not any(captured) and partitions.runs

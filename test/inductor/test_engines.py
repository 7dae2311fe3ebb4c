"""What a serving engine with its own splitter, passes and caches needs."""

import os
import time

import pytest
import triton
import triton.language as tl

import torch
from torch import Tensor
from torch._inductor import config, decisions, engines, standalone_compile
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
    register_pattern_autotuning,
)
from torch._inductor.scheduler import register_should_partition_rule
from torch._library.opaque_object import register_opaque_type
from torch._opaque_base import OpaqueBase
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    isolated,  # noqa: F401
    partitioned_on_cpu,
    run_script,
    strict_regions,  # noqa: F401
)


invoke_subgraph = torch.ops.higher_order.invoke_subgraph


class LayerName(OpaqueBase):
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return hash(self.value)

    def __fx_repr__(self):
        return f"LayerName({self.value!r})", {"LayerName": LayerName}


register_opaque_type(LayerName, typ="value", hoist=True)


def dynamic(*shape):
    torch._dynamo.mark_dynamic(x := torch.randn(shape), 0)
    return x


def halve(x: Tensor) -> Tensor:
    return x / 2


def halve_into(x: Tensor, out: Tensor) -> None:
    out.copy_(x / 2)


def slow_silu():
    def silu(x: Tensor) -> Tensor:
        time.sleep(0.02)
        return x * x.sigmoid()

    return define_op(silu, fake=torch.empty_like)


def test_layers_that_differ_in_a_name_share_a_body():
    def attend(x: Tensor, name: LayerName) -> Tensor:
        return x * int(name.value)

    op = define_op(attend, fake=lambda x, name: torch.empty_like(x))
    layer = nested_compile_region(lambda x, name: op(x.sin(), LayerName(name)) + x)
    with decisions.collect() as records:
        assert_matches_eager(
            lambda x: layer(layer(layer(x, "1"), "2"), "3"), torch.randn(4, 8)
        )
    assert [(r["calls"], r["bodies"]) for r in records if r["kind"] == "region"] == [
        (3, 1)
    ]


def test_a_dynamic_trace_is_compiled_for_one_size():
    layer, checked = nested_compile_region(lambda x: x.sin() + 1), []

    def backend(gm, inputs):
        fixed = [torch.randn(4, 8) if torch.is_tensor(x) else 4 for x in inputs]
        code = standalone_compile(gm, fixed, dynamic_shapes="from_example_inputs")
        checked.append(torch.testing.assert_close(list(code(*fixed)), list(gm(*fixed))))
        return gm

    torch.compile(lambda x: layer(layer(x)), backend=backend)(dynamic(16, 8))
    assert checked


@pytest.mark.parametrize(
    "kind", ["functional", "mutating", "nested", "training", "autocast"]
)
def test_lifted_ops_are_in_the_outermost_graph(kind):
    op = (
        define_op(halve_into, mutates=["out"])
        if kind == "mutating"
        else define_op(halve)
    )
    if kind == "training":
        op.register_autograd(lambda ctx, grad: grad / 2)

    def block(x, w):
        with (
            torch.autocast("cpu", enabled=True)
            if kind == "autocast"
            else torch.enable_grad()
        ):
            q = (x @ w).sin()
            out = torch.empty_like(q)
            y = (op(q, out), out)[1] if kind == "mutating" else op(q)
        return x + y.cos() * q

    inner, seen = nested_compile_region(block), []
    layer = (
        nested_compile_region(lambda x, w: inner(x, w) * 2)
        if kind == "nested"
        else inner
    )

    def backend(gm, inputs):
        engines.lift_ops_out_of_regions(gm, [op._qualname])
        seen.extend(gm.graph.nodes)
        return torch._inductor.compile(gm, inputs)

    weights = [
        torch.randn(8, 8).div(4).requires_grad_(kind == "training") for _ in range(3)
    ]

    def fn(x, w):
        return layer(layer(layer(x, w[0]), w[1]), w[2])

    x = dynamic(5, 8).requires_grad_(kind == "training")
    tol = 0.05 if kind == "autocast" else 1e-4
    assert_matches_eager(fn, x, weights, backend=backend, tol=tol)
    assert sum(node.target == op._opoverload for node in seen) == 3
    pieces = [node.args[1] for node in seen if node.target is invoke_subgraph]
    assert kind == "autocast" or len(pieces) == 3 * len(set(pieces)) >= 6


def test_a_setting_lifts_ops_before_any_backend():
    op, graphs = define_op(halve), []
    layer = nested_compile_region(lambda x: op(x.sin()).cos() + x)

    def backend(gm, inputs):
        return graphs.append(gm.graph) or gm

    with torch._dynamo.config.patch(ops_outside_regions=[op._qualname]):
        assert_matches_eager(lambda x: layer(layer(x)), torch.randn(8), backend=backend)
    assert len(graphs[0].find_nodes(op="call_function", target=op._opoverload)) == 2


@pytest.mark.parametrize(
    "ops", ["mylib::attention", ["attention"], [torch.ops.aten.sin]]
)
def test_ops_are_named_in_a_list(ops):
    with pytest.raises(ValueError, match="list of op names"):
        engines.lift_ops_out_of_regions(torch.fx.symbolic_trace(lambda x: x), ops)


@pytest.mark.parametrize("by_size", [False, True])
def test_without_guards_a_rule_on_a_size_splits_at_every_size(by_size, recwarn):
    def attend(x: Tensor) -> Tensor:
        captured.append(partitions.running)
        return x + 1

    op, captured = define_op(attend, fake=torch.empty_like), []
    register_should_partition_rule(op, lambda x: x.shape[0 if by_size else 1] < 8)
    options = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
    with partitioned_on_cpu() as partitions:
        run = torch.compile(
            lambda x: op(x.sin()).cos(), options=options, fullgraph=True
        )
        for x in (dynamic(512, 8), torch.randn(4, 8)):
            torch.testing.assert_close(run(x), (x.sin() + 1).cos())
    assert captured == [not by_size] * 2
    assert any("guards are dropped" in str(w.message) for w in recwarn) == by_size


def test_the_hash_follows_rules_registrations_and_winners():
    op, hashes = slow_silu(), [engines.controls_hash()]
    for limit in (1, 2):
        register_should_partition_rule(
            torch.ops.aten.sort, lambda x, limit=limit: len(x) > limit
        )
        hashes.append(engines.controls_hash())
    for candidate in (lambda x: x * x.sigmoid(), lambda x: x / (1 + (-x).exp())):
        register_custom_op_autotuning(op, [CustomOpConfig(candidate)])
        hashes.append(engines.controls_hash())
    assert_matches_eager(lambda x: op(x), torch.randn(8))
    assert len({*hashes, engines.controls_hash()}) == 6
    assert engines.controls_hash() == engines.controls_hash()


def setting():
    return float(os.environ.get("SCALE", 1))


def annotated(fn):
    def body(x: torch.Tensor) -> torch.Tensor:
        return fn(x)

    return body


@triton.heuristics({"BLOCK": lambda args: 8})
@triton.jit
def _copy(x, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)))


class Vouched:
    __name__ = "vouched"

    def __call__(self, x):
        return x * setting()

    def uuid(self):
        return "first"


@pytest.mark.parametrize("where", ["candidate", "supports", "body", "rule", "pattern"])
def test_the_hash_never_repeats_for_code_that_may_read_anything(where):
    def reading(x):
        return x * setting()

    op = define_op(
        annotated(reading if where == "body" else torch.sin), fake=torch.empty_like
    )
    configs = {
        "candidate": CustomOpConfig(reading),
        "supports": CustomOpConfig(torch.sin, supports=lambda x: setting() > 0),
    }
    register_custom_op_autotuning(op, [configs.get(where, CustomOpConfig())])
    if where == "rule":
        register_should_partition_rule(op, lambda x: setting() > 0)
    pattern = reading if where == "pattern" else torch.cos
    with register_pattern_autotuning(
        pattern, [torch.ones(2)], [CustomOpConfig(torch.sin)]
    ):
        assert engines.controls_hash() != engines.controls_hash()


def test_the_hash_repeats_for_a_triton_kernel_and_for_code_with_a_uuid():
    def launching(x):
        _copy[(1,)](x, out := torch.empty_like(x))
        return out

    configs = [CustomOpConfig(launching), CustomOpConfig(Vouched())]
    op = define_op(annotated(lambda x: x * setting()), fake=torch.empty_like)
    register_custom_op_autotuning(op, configs)
    with register_pattern_autotuning(torch.cos, [torch.ones(2)], configs):
        assert engines.controls_hash() == engines.controls_hash()


def test_the_hash_is_the_same_in_another_process(tmp_path):
    source = """
        import torch
        from torch._inductor import engines, scheduler
        from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning

        @torch.library.custom_op("mine::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        register_custom_op_autotuning(double, [CustomOpConfig(lambda x: x + x)])
        scheduler.register_should_partition_rule(double, lambda x: len(x) > 1)
        print(engines.controls_hash())
    """
    assert (
        run_script(tmp_path, source)
        == run_script(tmp_path, source)
        != engines.controls_hash()
    )


@pytest.mark.parametrize("size", [None, 64])
def test_a_graph_pass_tunes_and_later_passes_see_the_winner(size):
    op, seen, rows = slow_silu(), [], set()

    def engine_pass(graph):
        engines.tune_custom_ops(graph, size)
        seen.append({node.target for node in graph.nodes})

    def inputs(x):
        rows.add(len(x))
        return torch.randn_like(x)

    candidates = [CustomOpConfig(lambda x: x / (1 + (-x).exp()))]
    register_custom_op_autotuning(op, candidates, input_gen_fns={"x": inputs})
    with (
        config.patch(post_grad_custom_post_pass=engine_pass),
        decisions.collect() as records,
    ):
        assert_matches_eager(lambda x: op(op(x).cos()), dynamic(12, 8))
    (targets,) = seen
    assert op._opoverload not in targets and torch.ops.aten.exp.default in targets
    assert [r["calls"] for r in records if r["kind"] == "tuning"] == [2]
    assert (64 in rows) == (size == 64)


def test_each_range_is_tuned_at_the_size_given():
    op, rows = slow_silu(), set()

    def inputs(x):
        rows.add(len(x))
        return torch.randn_like(x)

    how = {
        "configs": [CustomOpConfig(lambda x: x * x.sigmoid())],
        "split_points": [16],
        "check": False,
    }
    where = {"tensor_name": "x", "dim": 0}
    with pytest.raises(ValueError, match="one size in each of the 2 ranges"):
        register_custom_op_autotuning(
            op, dispatch_on=where | {"tune_at": [20, 40]}, **how
        )
    where["tune_at"] = [5, 40]
    register_custom_op_autotuning(
        op, dispatch_on=where, input_gen_fns={"x": inputs}, **how
    )
    assert_matches_eager(lambda x: op(x), dynamic(12, 8))
    assert rows == {5, 40}

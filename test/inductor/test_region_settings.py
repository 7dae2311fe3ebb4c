import re
import threading

import pytest

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._functorch.partitioners import default_partition
from torch._higher_order_ops.invoke_subgraph import (
    NestedCompileBackend,
    NestedCompileRegionOptions,
)
from torch._inductor import config, decisions
from torch._inductor.utils import run_and_get_code, run_fw_bw_and_get_code
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    gpu,
    graph_caches,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)


def region(fn, settings, partitioner=None):
    options = NestedCompileRegionOptions(
        NestedCompileBackend.INDUCTOR, settings, partitioner
    )
    return nested_compile_region(fn, backend_options=options)


def leaf(device="cpu"):
    return torch.randn(8, 8, device=device, requires_grad=True)


def functions(code):
    """The generated Python functions: the regions' bodies in order, and the caller."""
    found = dict(re.findall(r"def (\w+)\((?:self, )?args\):\n((?: .*\n|\n)*)", code))
    return [text for name, text in found.items() if name != "call"], found["call"]


@on_each_device
def test_a_lowering_setting_applies_to_forward_and_backward_and_nothing_else(device):
    block = region(lambda x: x.sin(), {"fallback_by_default": True})

    def fn(x):
        return block(block(x.sin())).sin()

    _, (forward, backward) = run_fw_bw_and_get_code(
        lambda: torch.compile(fn)(leaf(device))
    )
    for code, op in ((forward, "torch.ops.aten.sin"), (backward, "torch.ops.aten.cos")):
        (body,), caller = functions(code)
        assert f"= {op}" in body and f"= {op}" not in caller
    assert_matches_eager(fn, leaf(device))


def test_a_backward_setting_applies_to_backward_alone():
    options = NestedCompileRegionOptions(
        backward_inductor_configs={"fallback_by_default": True}
    )
    block = nested_compile_region(lambda x: x.sin(), backend_options=options)

    def fn(x):
        return block(block(x.sin())).sin()

    _, (forward, backward) = run_fw_bw_and_get_code(lambda: torch.compile(fn)(leaf()))
    (body,), caller = functions(backward)
    assert "= torch.ops.aten.cos" in body and "= torch.ops" not in caller
    assert "= torch.ops.aten.sin" not in forward
    assert_matches_eager(fn, leaf())


def test_a_code_generation_setting_is_inherited_and_overridden():
    inherits = nested_compile_region(lambda x: x.cos())
    overrides = region(lambda x: x.tanh(), {"nan_asserts": False})
    outer = region(
        lambda x: overrides(inherits(inherits(x.sin()))), {"nan_asserts": True}
    )
    _, (code,) = run_and_get_code(torch.compile(lambda x: outer(x * 2)), torch.randn(8))
    bodies, caller = functions(code)
    # The inner two come first.
    assert ["isnan" in body for body in bodies] == [True, False, True]
    assert "isnan" not in caller


def test_a_scheduling_setting_applies_to_its_region_alone():
    def two_results(x):
        return x.sin(), x.cos()

    seen = []

    def spy(nodes):
        return seen.append(len(nodes)) or nodes

    block = region(two_results, {"_pre_fusion_custom_pass": spy})
    assert_matches_eager(lambda x: [y.sum() for y in block(x + 1)], torch.randn(64))
    assert seen == [2]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "phase",
    ["pre_grad_custom_pass", "joint_custom_pre_pass", "post_grad_custom_post_pass"],
)
def test_graph_passes_see_the_region_and_nothing_else(phase, training):
    seen = []
    block = region(lambda x: x.tanh(), {phase: lambda graph: seen.append(str(graph))})
    assert_matches_eager(
        lambda x: block(block(x.erf() + 1)), leaf().requires_grad_(training)
    )
    assert "tanh" in seen[0] and not any("erf" in graph for graph in seen)
    if training and phase != "pre_grad_custom_pass":
        assert any("tangents" in graph for graph in seen)


def tanh_by_exp(x):
    return 1 - 2 / ((2 * x).exp() + 1)


@pytest.mark.parametrize("training", [False, True])
def test_decompositions_apply_inside_a_region_on_top_of_the_callers(training):
    options = NestedCompileRegionOptions(
        decompositions={torch.ops.aten.tanh.default: tanh_by_exp}
    )
    inherits = nested_compile_region(lambda x: x.tanh() * 3)
    block = nested_compile_region(
        lambda x: F.hardswish(inherits(inherits(x)).tanh()), backend_options=options
    )

    def fn(x):
        return block(block(x.tanh()))

    x = leaf().requires_grad_(training)
    _, (code, *_) = run_and_get_code(torch.compile(fn), x)
    kernels = [
        kernel.partition("''')")[0] for kernel in code.split("cpp_pybinding(")[1:]
    ]
    assert sum("tanh(" in kernel for kernel in kernels) == 1
    assert sum("exp(" in kernel for kernel in kernels) == 2
    assert "= torch.ops.aten." not in code  # hardswish is still decomposed
    assert_matches_eager(fn, x)


def test_a_region_inherits_only_where_it_is_called_from_inside():
    inner = nested_compile_region(lambda x: x.tanh())
    options = NestedCompileRegionOptions(
        decompositions={torch.ops.aten.tanh.default: torch.neg}
    )
    outer = nested_compile_region(lambda x: inner(inner(x)), backend_options=options)
    x = torch.randn(4)
    results = torch.compile(lambda x: (inner(x), outer(x), inner(x + 1)))(x)
    torch.testing.assert_close(results, (x.tanh(), x, (x + 1).tanh()))


def test_decompositions_are_in_the_cache_keys():
    def compiled_with(decomposition):
        torch.compiler.reset()
        table = {torch.ops.aten.tanh.default: decomposition}
        options = NestedCompileRegionOptions(decompositions=table)
        block = nested_compile_region(lambda x: x.tanh(), backend_options=options)
        return torch.compile(lambda x: block(x))(torch.ones(4))[0].item()

    with graph_caches():
        assert [compiled_with(lambda x, n=n: x * n) for n in (2, 3, 2)] == [2, 3, 2]
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_the_record_says_why_there_are_several_bodies_and_what_they_save():
    block = nested_compile_region(lambda x, w, scale: ((x @ w).sin() @ w) * scale)

    def fn(x, w):
        y = block(block(x, w, 2), w, 2)
        return block(block(y, w, 3), w, 3), block(block(y[:4] + 1, w, 2), w, 2)

    with decisions.collect() as records:
        assert_matches_eager(fn, leaf(), leaf() / 8)
    forward = records[0]
    assert (forward["calls"], forward["bodies"]) == (6, 3)
    constant, shape = forward["differences"]
    assert constant.startswith(f"runs mul.Tensor(3), not mul.Tensor(2), at {__file__}:")
    assert shape.startswith("takes float32[4, 8]")
    # The first product, and its sine for the second.
    assert forward["saved_bytes"] == 2 * 4 * (4 * 8 * 8 + 2 * 4 * 8)


def test_the_report_counts_what_each_inner_call_saves():
    inner = nested_compile_region(lambda x, w: (x @ w).sin())
    outer = nested_compile_region(
        lambda x, w: inner(x, w) + inner(x.t(), w).t() + inner(w, x)
    )
    with decisions.collect() as records:
        assert_matches_eager(lambda x, w: outer(outer(x, w), w), leaf(), leaf() / 8)
    # Two calls, each with three products of 8 x 8 floats.
    assert (
        max(record.get("saved_bytes") or 0 for record in records) == 2 * 3 * 8 * 8 * 4
    )


@gpu
def test_kernel_tuning_settings_reach_only_the_regions_kernels():
    block = region(lambda x: x.sin(), {"coordinate_descent_tuning": True})
    _, (code,) = run_and_get_code(
        torch.compile(lambda x: block(x.cos())), leaf("cuda").detach()
    )
    kernels = code.split("async_compile.triton(")[1:]
    tuned = {
        re.search(r"\.(sin|cos)\(tmp", k)[1]: "'coordinate_descent_tuning': True" in k
        for k in kernels
    }
    assert tuned == {"sin": True, "cos": False}


@pytest.mark.parametrize(
    "key", ["cpp_wrapper", "freezing", "triton.cudagraph_skip_dynamic_graphs"]
)
def test_a_global_setting_is_refused_by_name(key):
    block = region(lambda x: x.sin(), {key: True})
    with pytest.raises(
        Exception, match=f"sets '{key}', which can only apply to a whole graph"
    ):
        torch.compile(lambda x: block(x))(torch.randn(4))


def keep_all(margin):
    return lambda *args, **kwargs: (margin, default_partition(*args, **kwargs))[1]


def test_options_are_in_the_cache_keys_by_content():
    def is_cached(settings, partitioner):
        torch.compiler.reset()
        counters.clear()
        block = region(lambda x: x.sin().cos(), settings, partitioner)
        with decisions.collect() as records:
            assert_matches_eager(lambda x: block(block(x)), leaf())
        assert [(r["graph"], r["calls"], r["bodies"]) for r in records] == [
            ("forward", 2, 1),
            ("backward", 2, 1),
        ]
        return counters["aot_autograd"]["autograd_cache_hit"] == 1

    with graph_caches():
        assert not is_cached({"dce": True}, keep_all(1))
        assert is_cached({"dce": True}, keep_all(1))
        assert not is_cached({"dce": True}, keep_all(2))
        assert not is_cached({"dce": False}, keep_all(1))
        assert counters["inductor"]["fxgraph_cache_hit"] == 0
        assert not is_cached({}, keep_all(threading.Lock()))
        assert not is_cached({}, keep_all(threading.Lock()))


def test_settings_are_restored_after_a_failure():
    def fail(graph):
        raise KeyError("broken pass")

    block = region(lambda x: x.sin(), {"post_grad_custom_pre_pass": fail, "dce": True})
    with pytest.raises(Exception, match="broken pass"):
        torch.compile(lambda x: block(x))(torch.randn(4))
    assert not config.dce and config.post_grad_custom_pre_pass is None


@pytest.mark.parametrize("grad", [False, True])
def test_dynamic_shapes_and_returned_sizes_compile_once(grad):
    @nested_compile_region
    def block(x, w, p=0.0):
        return F.dropout(x @ w, p).flatten(), x.shape[0] * 2

    def fn(x, w):
        for _ in range(3):
            flat, n = block(x, w)
            x = flat.view(n // 2, -1).tanh()
        return x

    compiled = torch.compile(fn, dynamic=True, fullgraph=True)
    with decisions.collect() as records:
        for rows in (3, 5):
            x, w = (torch.randn(n, 8, requires_grad=grad) for n in (rows, 8))
            assert_matches_eager(fn, x, w, compiled=compiled)
    assert counters["stats"]["unique_graphs"] == 1
    assert [record["bodies"] for record in records] == [1] * (1 + grad)

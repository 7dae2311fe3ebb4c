"""Each of a region's settings takes effect in the phase that reads it, or says that it cannot."""

from unittest import mock

import pytest

import torch
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._higher_order_ops.regions.phases import phase_of
from torch._inductor import config, cpp_builder
from torch._inductor.utils import run_and_get_code
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    gpu,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


training = pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])


def region(fn, settings):
    options = NestedCompileRegionOptions(inductor_configs=settings)
    return nested_compile_region(fn, backend_options=options)


def test_the_table_places_every_setting_of_this_release():
    assert [key for key in config._config if phase_of(key) is None] == []
    assert phase_of("triton.a_setting_of_the_next_release") is None


@training
def test_tracing_marks_where_to_round_in_the_region_alone(grad):
    body, marks = lambda x, y: (x * y + x) * y - x, []
    inner = region(body, {"emulate_precision_casts": True})

    def count(graph):
        marks.append(
            sum("low_precision_pointwise_barrier" in node.meta for node in graph.nodes)
        )

    x, y = (torch.randn(256).bfloat16().requires_grad_(grad) for _ in range(2))
    with config.patch(post_grad_custom_pre_pass=count):
        torch.compile(lambda x, y: body(inner(x, y), y))(x, y)
    assert sorted(marks) == [0, 4]


@gpu
@training
def test_only_the_region_rounds_as_eager_does(grad):
    def body(x, y):
        return (x * y + x) * y - x

    inner = region(body, {"emulate_precision_casts": True})
    x, y = (torch.randn(256).cuda().bfloat16().requires_grad_(grad) for _ in range(2))
    inside, outside = torch.compile(lambda x, y: (inner(x, y), body(x, y)))(x, y)
    assert torch.equal(inside, body(x, y)) and not torch.equal(outside, body(x, y))


@gpu
def test_coordinate_descent_decomposes_a_matmul_of_one_row_in_the_region_alone():
    inner = region(lambda x, w: (x @ w).sin(), {"coordinate_descent_tuning": True})

    def fn(x, w):
        return inner(inner(x, w), w) @ w

    x, w = torch.randn(1, 256, device="cuda"), torch.randn(256, 256, device="cuda") / 16
    result, (code,) = run_and_get_code(torch.compile(fn), x, w)
    torch.testing.assert_close(result, fn(x, w), atol=1e-3, rtol=1e-3)
    assert code.count("extern_kernels.mm(") == 1


@config.patch(cpp_cache_precompile_headers=False)
def test_only_the_regions_kernels_are_built_with_its_flags(tmp_path):
    salt = hash(tmp_path) % 10**6  # so that no kernel is in a cache

    def body(x):
        return x * salt

    inner = region(body, {"cpp.enable_floating_point_contract_flag": "fast"})
    with mock.patch.object(
        cpp_builder, "run_compile_cmd", wraps=cpp_builder.run_compile_cmd
    ) as run:
        assert_matches_eager(
            lambda x, y: (inner(x), body(y)), torch.ones(8), torch.ones(8)
        )
    commands = [
        call.args[0] for call in run.call_args_list if ".main.cpp" in call.args[0]
    ]
    assert sorted("-ffp-contract=fast" in command for command in commands) == [
        False,
        True,
    ]


def test_a_setting_that_is_read_elsewhere_warns_by_name():
    inner = region(
        lambda x: x @ x, {"bw_outputs_user_visible": not config.bw_outputs_user_visible}
    )
    with pytest.warns(UserWarning, match="sets 'bw_outputs_user_visible'.* no effect"):
        assert_matches_eager(lambda x: inner(x), torch.randn(4, 4))

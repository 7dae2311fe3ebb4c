"""The public functions of custom-op autotuning, and the mistakes that they refuse."""

import functools

import pytest

import torch
from torch._inductor import config
from torch._inductor.kernel import custom_op
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
)
from torch._inductor.lowering import user_lowerings
from torch.testing._internal.compile_controls import (
    define_op,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)
from torch.testing._internal.tuned_ops import (
    double,
    rms,
    split_k,
    tune,
)


def test_config_has_its_parts_and_a_readable_repr():
    config = CustomOpConfig(functools.partial(split_k, splits=2), fast=True)
    assert repr(config) == "CustomOpConfig(split_k, splits=2, fast=True)"
    assert repr(CustomOpConfig(splits=4)) == "CustomOpConfig(default, splits=4)"
    assert (config.params, config.get_decomposition(rms)) == (
        {"fast": True},
        config.decomposition,
    )
    assert CustomOpConfig().get_decomposition(rms) is rms
    for mistake in (lambda: CustomOpConfig("rms"), CustomOpConfig().get_decomposition):
        with pytest.raises(TypeError):
            mistake()


ONE = {"configs": [CustomOpConfig(double)]}


BY_ROWS = {"dispatch_on": {"tensor_name": "x", "dim": 0}}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "either 'configs' or 'config_generator'"),
        (
            {**ONE, "config_generator": list},
            ValueError,
            "both 'configs' and 'config_generator'",
        ),
        ({"configs": []}, ValueError, "At least one config"),
        ({"configs": CustomOpConfig(double)}, TypeError, "list or tuple"),
        ({"configs": [double]}, TypeError, r"CustomOpConfig\(function\)"),
        ({**ONE, "input_gen_fns": {"x": 1}}, TypeError, "names to functions"),
        ({**ONE, **BY_ROWS}, ValueError, "Both dispatch_on and split_points"),
        ({**ONE, **BY_ROWS, "split_points": [8, 4]}, ValueError, "ascending"),
        ({**ONE, "rtol": -1}, ValueError, "rtol must be"),
        ({**ONE, "custom_op": double}, TypeError, "CustomOpDef or OpOverload"),
    ],
)
def test_mistakes_are_refused_at_registration(options, error, message):
    with pytest.raises(error, match=message):
        register_custom_op_autotuning(**{"custom_op": define_op(double), **options})


def test_what_pytorchs_own_tests_rely_on():
    op = tune(define_op(double), lambda x: x * 7)
    assert op._opoverload in user_lowerings
    make_choice = custom_op._create_fallback_choice
    assert make_choice(op._opoverload) is make_choice(op._opoverload)
    for forced, factor in ((True, 7), (False, 2)):
        torch.compiler.reset()
        with config.patch({"test_configs.force_custom_op_decomposition": forced}):
            assert torch.compile(lambda x: op(x))(torch.ones(1)).item() == factor

"""Programs with regions are exported, decomposed, saved and loaded."""

import io

import pytest

import torch
from torch import nn
from torch._higher_order_ops.invoke_subgraph import (
    NestedCompileBackend,
    NestedCompileRegionOptions,
)
from torch._higher_order_ops.regions.graphs import calls_in
from torch._higher_order_ops.regions.info import own_settings, region_info
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


each_way = pytest.mark.parametrize(
    "strict", [False, True], ids=["non-strict", "strict"]
)


def region(fn, backend_options=NestedCompileRegionOptions()):
    """From 2.13 on, non-strict export inlines a region that has no options."""
    return nested_compile_region(fn, backend_options=backend_options)


class Twice(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return self.block(self.block(x))


def round_trip(model, strict, calls=2):
    """Compare each stage with eager, and return the bodies that the loaded program calls."""
    x = torch.randn(4, 4)
    exported = torch.export.export(model, (x,), strict=strict)
    decomposed = exported.run_decompositions()
    programs = [exported, decomposed]
    for program in exported, decomposed:
        torch.export.save(program, file := io.BytesIO())
        programs.append(torch.export.load(io.BytesIO(file.getvalue())))
    for program in programs:
        for _ in range(2):
            torch.testing.assert_close(program.module()(x), model(x))
        assert len([*calls_in(program.graph_module)]) == calls
    return [
        body for program in programs[2:] for _, body in calls_in(program.graph_module)
    ]


CONSTANTS = {
    "a list": lambda x: x * torch.tensor([0.5, -1.0, 2.0, 3.0]) + torch.tensor(0.25),
    "an index": lambda x: x[[2, 0, 1, 3]].sin(),
    "updated": lambda x: x * torch.tensor([1.0, 2.0, 3.0, 4.0]).add_(x[0]),
}


@each_way
@pytest.mark.parametrize("constant", CONSTANTS)
def test_a_region_builds_a_constant(constant, strict):
    round_trip(Twice(region(CONSTANTS[constant])), strict)


@each_way
def test_an_inner_region_builds_a_constant(strict):
    inner = region(CONSTANTS["a list"])
    round_trip(Twice(region(lambda x: inner(inner(x)).cos())), strict)


@each_way
def test_options_are_saved_and_loaded(strict):
    options = NestedCompileRegionOptions(
        NestedCompileBackend.INDUCTOR,
        {"max_fusion_size": 3},
        "default_partition",
        activation_memory_budget=0.5,
    )
    for body in round_trip(
        Twice(region(lambda x: x.sin(), backend_options=options)), strict
    ):
        loaded = region_info(body).options
        assert own_settings(body) == {"max_fusion_size": 3}
        assert (loaded.backend, loaded.partitioner) == (
            options.backend,
            "default_partition",
        )
        assert loaded.activation_memory_budget == 0.5


def test_an_option_that_is_code_is_left_out_with_a_warning():
    settings = {"max_fusion_size": 3, "post_grad_custom_post_pass": lambda graph: None}
    options = NestedCompileRegionOptions(inductor_configs=settings)
    with pytest.warns(UserWarning, match="post_grad_custom_post_pass is not saved"):
        bodies = round_trip(
            Twice(region(lambda x: x.sin(), backend_options=options)), False
        )
    assert all(own_settings(body) == {"max_fusion_size": 3} for body in bodies)


@each_way
def test_regions_in_a_module_list_share_a_buffer(strict):
    class Shifted(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.register_buffer("shift", shift)

        @region
        def forward(self, x):
            return (x + self.shift).sin()

    class Stack(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.layers = nn.ModuleList(Shifted(shift) for _ in range(3))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    round_trip(Stack(torch.randn(4)), strict, calls=3)

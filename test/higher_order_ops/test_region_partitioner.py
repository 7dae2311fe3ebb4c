from unittest import mock

import pytest

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._functorch import partitioners
from torch._higher_order_ops.invoke_subgraph import (
    NestedCompileBackend,
    NestedCompileRegionOptions,
)
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


INDUCTOR = NestedCompileBackend.INDUCTOR


def region(fn, *args, **kwargs):
    return nested_compile_region(
        fn, backend_options=NestedCompileRegionOptions(*args, **kwargs)
    )


def chain(x):
    return x.sin().cos().tanh()


def leaf(device="cpu"):
    return torch.randn(8, 8, device=device, requires_grad=True)


def bodies(gm):
    return [
        module for module in gm.children() if isinstance(module, torch.fx.GraphModule)
    ]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_callable_partitions_its_region_once(backend):
    seen = []

    def partition(
        joint, inputs, *, num_fwd_outputs, static_lifetime_input_indices=None
    ):
        seen.append({str(node.target) for node in joint.graph.nodes})
        return partitioners.default_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs
        )

    block, other = (
        region(chain, partitioner=partition),
        nested_compile_region(torch.nn.GELU()),
    )

    def fn(x):
        return block(block(block(other(other(x))))).sum()

    assert_matches_eager(fn, leaf(), backend=backend)
    assert len(seen) == 1 and "aten.tanh.default" in seen[0]


def test_names_choose_what_is_saved():
    saved = {}
    for name in ("default_partition", "min_cut_rematerialization_partition"):
        torch.compiler.reset()
        block, backend = region(chain, partitioner=name), AotEagerAndRecordGraphs()
        assert_matches_eager(lambda x, block=block: block(x), leaf(), backend=backend)
        (forward,) = bodies(backend.fw_graphs[0])
        saved[name] = len(forward.graph.output_node().args[0])
    assert saved["default_partition"] > saved["min_cut_rematerialization_partition"]


def test_a_name_is_looked_up_at_compile_time():
    block = region(chain, partitioner="default_partition")
    with mock.patch.object(
        partitioners, "default_partition", wraps=partitioners.default_partition
    ):
        assert_matches_eager(lambda x: block(x), leaf())
        assert partitioners.default_partition.call_count == 1


def test_a_partitioner_that_raises_is_named_and_chained():
    def broken(*args, **kwargs):
        raise KeyError("no cut")

    block = region(chain, partitioner=broken)
    with pytest.raises(BackendCompilerFailed) as failure:
        torch.compile(lambda x: block(x), backend="aot_eager")(leaf())
    error = failure.value.inner_exception
    assert isinstance(error, RuntimeError) and isinstance(error.__cause__, KeyError)
    assert str(error) == (
        "Error in custom partition function for invoke_subgraph node invoke_subgraph: 'no cut'"
    )


def test_inductors_joint_passes_run_before_a_custom_partitioner():
    order = []

    def partition(*args, **kwargs):
        order.append("partition")
        return partitioners.default_partition(*args, **kwargs)

    settings = {"joint_custom_post_pass": lambda graph: order.append("joint pass")}
    block = region(chain, INDUCTOR, settings, partition)
    assert_matches_eager(lambda x: block(x), leaf())
    assert order[:2] == ["joint pass", "partition"]


def test_gradients_of_an_input_used_twice_are_summed_inside():
    block, backend = (
        region(lambda x: x.sin() * x.cos(), INDUCTOR),
        AotEagerAndRecordGraphs(),
    )
    assert_matches_eager(lambda x: block(x), leaf(), backend=backend)
    (outer,), add = backend.bw_graphs, torch.ops.aten.add.Tensor
    assert not outer.graph.find_nodes(op="call_function", target=add)
    assert bodies(outer)[0].graph.find_nodes(op="call_function", target=add)


def test_a_partitioner_is_told_which_inputs_are_weights_in_every_call():
    seen = []

    def partition(joint, inputs, *, static_lifetime_input_indices, **kwargs):
        placeholders = joint.graph.find_nodes(op="placeholder")
        seen.extend(
            tuple(placeholders[i].meta["val"].shape)
            for i in static_lifetime_input_indices
        )
        return partitioners.default_partition(joint, inputs, **kwargs)

    weight, bias = (
        torch.nn.Parameter(torch.randn(8, 8)),
        torch.nn.Parameter(torch.randn(8)),
    )
    block = region(lambda x, w, b: (x @ w + b).sin(), partitioner=partition)

    def fn(x):
        return block(block(x, weight, bias), weight, bias * 2)

    assert_matches_eager(fn, torch.randn(4, 8, requires_grad=True), backend="aot_eager")
    assert seen == [(8, 8)]


def test_a_memory_budget_makes_its_region_alone_recompute():
    def saved_activations(first, second):
        def mlp(x, w):
            return (((x @ w).tanh() @ w).tanh() @ w).tanh()

        a, b = (
            region(mlp, activation_memory_budget=budget) for budget in (first, second)
        )

        def fn(x, w):
            return b(a(x, w), w)

        x, shapes = torch.randn(64, 8, requires_grad=True), []
        torch.compiler.reset()
        compiled = torch.compile(fn, fullgraph=True)
        assert_matches_eager(fn, x, leaf(), compiled=compiled)

        def note(saved):
            return shapes.append(saved.numel()) or saved

        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            compiled(x, leaf())
        return shapes.count(x.numel())

    assert (
        saved_activations(0, 0)
        < saved_activations(0, None)
        < saved_activations(None, None)
    )


@pytest.mark.parametrize("budget", [-0.1, 2, float("nan"), "low"])
def test_a_bad_memory_budget_is_refused(budget):
    with pytest.raises(ValueError, match="from 0 to 1"):
        NestedCompileRegionOptions(activation_memory_budget=budget)


def test_a_value_that_every_call_computes_alike_is_saved_once():
    block = nested_compile_region(
        lambda x, mask: (x @ torch.where(mask, 1.0, -1.0)).tanh()
    )

    def fn(x, mask, other):
        return block(block(block(block(x, mask), mask), other), mask)

    args = (
        torch.randn(2, 8, requires_grad=True),
        torch.rand(8, 8) < 0.5,
        torch.rand(8, 8) < 0.5,
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x) or x, lambda x: x
    ):
        torch.compile(fn)(*args)
    assert sum(x.shape == (8, 8) and x.is_floating_point() for x in saved) == 2
    assert_matches_eager(fn, *args)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@torch._dynamo.config.patch(strict_compile_regions=True)
def test_backward_recomputes_the_floats_and_bools_made_from_sizes(backend):
    def scale(x):
        rows, columns = x.shape
        return (x.sin() * ((rows + 1) / columns**2)).cos() * (rows > columns) + x

    block = region(scale, partitioner="default_partition")

    def fn(x):
        return block(block(x))

    compiled = torch.compile(fn, backend=backend, dynamic=True, fullgraph=True)
    for shape in ((6, 4), (9, 2), (3, 7)):
        assert_matches_eager(
            fn, torch.randn(shape, requires_grad=True), compiled=compiled
        )

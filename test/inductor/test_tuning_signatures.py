"""Ops of any signature and origin can be tuned."""

from unittest import mock

import pytest

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor import compat, decisions
from torch._inductor.kernel.custom_op import (
    autotune_custom_op,
    CustomOpConfig,
    register_custom_op_autotuning,
)
from torch._inductor.lowering import register_lowering
from torch._inductor.scheduler import register_should_partition_rule
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    gpu,
    isolated,  # noqa: F401
    on_each_device,
    partitioned_on_cpu,
    strict_regions,  # noqa: F401
)
from torch.testing._internal.tuned_ops import (
    double,
    matmul,
    norm_inputs,
    quietly,
    rms,
    slow_op,
    split_k,
    stall,
    tune,
    tuned,
    winners,
)


# ---- any op


@on_each_device
def test_several_outputs_lists_optionals_and_scalars_anywhere(device):
    def mix(
        x: Tensor,
        n: int,
        rest: list[Tensor],
        bias: Tensor | None = None,
        *,
        eps: float = 0.5,
    ) -> tuple[Tensor, Tensor]:
        total = sum(rest, x * n) + eps
        return total if bias is None else total + bias, total.sum(0)

    def renamed(a, times, others, offset=None, epsilon=9.0):
        return mix(a, times, others, offset, eps=epsilon)

    op = tune(slow_op(mix), renamed)

    def fn(x, w):
        return (op(x, 3, [x, x.sin()]), op(x, 2, [w], w, eps=0.25))

    assert winners(fn, *norm_inputs(device)) == ["renamed"] * 2


def test_symbolic_scalars_and_constants_made_inside():
    def shift(x: Tensor, n: int) -> Tensor:
        return x + n + torch.arange(12.0)

    table = torch.arange(12.0) / 2
    op = tune(
        slow_op(shift),
        lambda x, n: x + n + table + torch.tensor([i / 2 for i in range(12)]),
    )

    def fn(x):
        return op(op(x, x.shape[0] * 2), 1)

    x = torch.randn(5, 12)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(fn, fullgraph=True)
    assert winners(fn, x, compiled=compiled) == ["<lambda>"] * 2
    assert_matches_eager(fn, torch.randn(9, 12), compiled=compiled)
    assert counters["stats"]["unique_graphs"] == 1


@on_each_device
def test_mutated_arguments_that_are_inputs_intermediates_or_slices(device):
    def add_into(total: Tensor, x: Tensor) -> Tensor:
        total.add_(x)
        return total * 2

    op = tune(slow_op(add_into, ["total"]), add_into, lambda total, x: (total + x) * 2)

    def fn(cache, x):
        own = x.t().sin()
        row, before = own[1], own + 1
        return (
            op(cache[1], x),
            op(own, x),
            op(own[:, 2], x[0]),
            row * 1,
            before,
            own,
            cache.sum(),
        )

    with quietly():
        found = winners(
            fn, torch.randn(3, 8, 8, device=device), torch.randn(8, 8, device=device)
        )
    assert found == ["add_into"] * 3


def test_a_mutated_argument_that_overlaps_another_runs_untuned():
    def shift_into(out: Tensor, x: Tensor) -> None:
        out[0] = 5.0
        out[1:] = x[:1].clone()

    op = tune(slow_op(shift_into, ["out"]), shift_into)
    with decisions.collect() as records:
        torch.compile(lambda x: op(x[1:], x), fullgraph=True)(torch.arange(4.0))
    assert records == []


@on_each_device
def test_the_caller_gets_new_buffers_with_the_declared_strides(device):
    def copy_by_columns(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.t().clone(
            memory_format=torch.contiguous_format
        ).t(), x.contiguous() + 0

    op = tune(slow_op(copy_by_columns), lambda x: (x, x))
    fn = torch.compile(lambda x: op(x[:, 4:12]), fullgraph=True)
    x = torch.randn(8, 16, device=device)
    a, b = fn(x)
    assert (a.stride(), b.stride()) == ((1, 8), (8, 1))
    assert torch.equal(a, x[:, 4:12]) and torch.equal(b, a)
    assert len({t.untyped_storage().data_ptr() for t in (a, b, x)}) == 3


def test_a_candidate_that_reads_its_arguments_storage():
    def diagonal(x: Tensor) -> Tensor:
        return x.diagonal() * 2

    op = tune(slow_op(diagonal), lambda x: x.as_strided([4], [sum(x.stride())]) * 2)
    assert winners(lambda x: op((x + 1)[2:6, 1:5]), torch.randn(8, 8)) == ["<lambda>"]


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_empty_and_data_dependent_sizes():
    op = tune(slow_op(rms), rms)
    assert winners(op, *norm_inputs(rows=0)) == []
    assert winners(lambda x, w: op(x[x[:, 0] > 0], w), *norm_inputs()) == ["rms"]


def test_ops_from_a_library_from_aten_in_backward_and_in_a_region():
    with torch.library._scoped_library("test_library", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl(
            "twice", lambda x: stall(x, "op", True) * 2, "CompositeExplicitAutograd"
        )
        twice = torch.ops.test_library.twice.default
        torch.library.register_autograd(
            twice, lambda ctx, grad: twice(grad), lib=library
        )
        tune(twice, lambda x: x + x)
        tune(
            torch.ops.aten.mm.default,
            CustomOpConfig(split_k, splits=2),
            include_fallback=False,
        )
        layer = torch.compiler.nested_compile_region(lambda x: twice(x @ x).tanh())
        records = tuned(
            lambda x: layer(layer(x)), torch.randn(8, 8, requires_grad=True)
        )
    assert {(record["graph"], record["winner"]) for record in records} == {
        (graph, winner)
        for graph in ("forward", "backward")
        for winner in ("<lambda>", "split_k, splits=2")
    }


@gpu
@pytest.mark.parametrize("wrap", [lambda kernel: kernel, torch.library.wrap_triton])
def test_triton_kernels_as_candidates(wrap):
    import triton
    import triton.language as tl

    globals()["tl"] = tl

    @triton.jit
    def scale_kernel(x, out, n, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) * FACTOR, at < n)

    kernel = wrap(scale_kernel)

    def launch(x, factor):
        out = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), factor, 128)
        return out

    op = tune(slow_op(double), *(CustomOpConfig(launch, factor=n) for n in (3, 2)))
    with quietly():
        found = winners(lambda x: op(x + 1).sin(), torch.randn(1000, device="cuda"))
    assert found == ["launch, factor=2"]


def test_a_tuned_op_that_a_rule_matches_stays_out_whoever_wins():
    op = tune(slow_op(double), double)
    register_should_partition_rule(op, lambda x: True)
    with partitioned_on_cpu() as partitions, decisions.collect() as records:
        assert_matches_eager(lambda x: op(x @ x) @ x, torch.randn(4, 4))
    assert records[0]["winner"] == "double" and partitions.runs == [(0, 2), (1, 2)]


def test_names_stay_text():
    op = slow_op(double)

    def candidate(x, note):
        return x * 2

    candidate.__name__ = text = '"""\nraise SystemExit #../'
    tune(op, CustomOpConfig(candidate, note=text), name=text)
    assert tuned(op, torch.randn(8))[0]["name"] == text


# ---- from a lowering


def test_autotune_custom_op_on_ir_nodes():
    op, seen = slow_op(matmul), []

    @register_lowering(op._opoverload, type_promotion_kind=None)
    def _(a, b):
        arguments = (
            "mm",
            [split_k] * 2,
            [a, b],
            [{"splits": 3}, {"splits": 2}],
            op._opoverload,
        )
        usual = autotune_custom_op(*arguments)
        result, choice = autotune_custom_op(*arguments, return_choice=True)
        seen.extend(
            [
                isinstance(usual, tuple),
                choice.decomposition,
                choice.decomposition_kwargs,
            ]
        )
        for change, error in (
            ({1: split_k}, TypeError),
            ({3: [{}]}, ValueError),
            ({2: []}, RuntimeError),
            ({1: [], 3: []}, RuntimeError),
        ):
            with pytest.raises(error):
                autotune_custom_op(
                    *(change.get(i, value) for i, value in enumerate(arguments))
                )
        return result

    with quietly():
        assert_matches_eager(
            lambda a, b: op(a + 1, b), torch.randn(4, 8), torch.randn(8, 4)
        )
    assert seen == [compat.ALWAYS_RETURNS_CHOICE, split_k, {"splits": 2}]


def test_a_winner_that_ends_in_a_cat_is_lowered_as_it_would_be_in_place():
    from torch._inductor import lowering

    def rotate(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * 2 - b, b * 2 + a], -1)

    op, seen, cat = (
        define_op(rotate),
        [],
        lowering.lowerings[torch.ops.aten.cat.default],
    )

    def watched(*args):
        seen.append(all(map(lowering.is_pointwise_use, lowering.V.current_node.users)))
        return cat(*args)

    register_custom_op_autotuning(op, [CustomOpConfig()], include_fallback=False)
    with mock.patch.dict(lowering.lowerings, {torch.ops.aten.cat.default: watched}):
        assert_matches_eager(lambda x: op(x) * 0.5, torch.randn(8, 8))
    assert seen and all(seen)

import uuid

import pytest

import torch
from torch import Tensor
from torch._inductor import config, ir
from torch._inductor.codegen.subgraph import SubgraphTemplate
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import InductorError
from torch._inductor.kernel.mm import aten_mm
from torch._inductor.kernel.mm_common import mm_args
from torch._inductor.lowering import register_lowering
from torch._inductor.select_algorithm import autotune_select_algorithm
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx


needs_cuda = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a CUDA device"
)
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])]
)


@pytest.fixture(autouse=True)
def compiling_anew():
    torch.compiler.reset()
    torch.manual_seed(0)
    with config.patch(fx_graph_cache=False):
        yield


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def decompose_k(a, b, layout, part):
    def split(a, b):
        a, b = a.reshape(a.shape[0], -1, part), b.reshape(-1, part, b.shape[1])
        return torch.bmm(a.permute(1, 0, 2).float(), b.float()).sum(0).to(a.dtype)

    return SubgraphTemplate("split").generate(
        "split", [a, b], layout, make_fx(split, select_decomp_table())
    )


def lowered_by(choose):
    op = torch.library.custom_op(
        f"test::mm_{uuid.uuid4().hex}", matmul, mutates_args=()
    )
    op.register_fake(matmul)

    @register_lowering(op._opoverload, type_promotion_kind=None)
    def _(a, b):
        *_, layout, a, b = mm_args(a, b)
        return choose(a, b, layout)

    return op


def select(choices, a, b, layout):
    result = autotune_select_algorithm("test", choices, [a, b], layout)
    return result[0] if isinstance(result, tuple) else result


@on_each_device
def test_decompose_k_competes_with_aten(device):
    def choose(a, b, layout):
        choice = decompose_k(a, b, layout, 256)
        select([aten_mm.bind((a, b), layout), choice], a, b, layout)
        return choice.output_node()

    a, b = torch.randn(32, 4096, device=device), torch.randn(4096, 32, device=device)
    op = lowered_by(choose)
    got = torch.compile(lambda a, b: op(a, b), fullgraph=True)(a, b)
    torch.testing.assert_close(got, a @ b, atol=1e-2, rtol=1e-3)


@on_each_device
def test_a_choice_freezes_the_padded_layout_and_is_benchmarked_on_it(device):
    def choose(a, b, layout):
        V.get_current_node().meta["dislike_padding"] = False
        assert isinstance(a.get_layout(), ir.FlexibleLayout)
        choice = decompose_k(a, b, layout, 2)
        assert isinstance(a.get_layout(), ir.FixedLayout)
        assert a.get_stride()[0] > 14240
        assert list(choice.example_inputs[0].stride()) == a.get_stride()

        padded = torch.empty_strided(
            (4, 14240), choice.example_inputs[0].stride(), **like
        ).zero_()
        assert choice.benchmark(padded, right, out=torch.empty(4, 128, **like)) > 0
        with pytest.raises(
            AssertionError, match=r"argument 0 \(buf0\).* strides \(14240, 1\)"
        ):
            choice.benchmark(padded.contiguous(), right, out=None)
        with pytest.raises(AssertionError, match=r"argument 1 .* shape \(14240, 64\)"):
            choice.benchmark(padded, right[:, :64], out=None)
        return choice.output_node()

    like = {"device": device, "dtype": torch.bfloat16}
    left, right = torch.randn(4, 14240, **like), torch.randn(14240, 128, **like)
    op = lowered_by(choose)
    with config.patch(disable_padding_cpu=False):
        got = torch.compile(lambda a, b: op(a + 1.0, b), fullgraph=True)(left, right)
    want = (left + 1.0).float() @ right.float()
    torch.testing.assert_close(got.float(), want, atol=1.0, rtol=2e-2)


def test_a_data_dependent_size_is_refused_by_name():
    op = lowered_by(lambda a, b, layout: decompose_k(a, b, layout, 2).output_node())
    a = torch.randn(4, 8)
    torch._dynamo.decorators.mark_unbacked(a, 0)
    with pytest.raises(
        InductorError, match=r"input 0 has the data-dependent sizes \['u0'\]"
    ):
        torch.compile(lambda a, b: op(a, b), fullgraph=True)(a, torch.randn(8, 4))

"""Attention skips the blocks that a padded, packed or sliding mask hides, with eager's results."""

import contextlib
import re

import pytest

import torch
import torch.nn.functional as F
from torch._dynamo.graph_passes.causal_masks import flex
from torch._dynamo.utils import counters
from torch._inductor import decisions
from torch._inductor.utils import run_and_get_code
from torch.compiler import nested_compile_region
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.testing._internal.compile_controls import (
    gpu,
    isolated,  # noqa: F401
    run_under_interpreter,
    strict_regions,  # noqa: F401
    wherever_kernels_run,
)
from torch.testing._internal.triton_on_cpu import triton_on_cpu
from torch.utils.checkpoint import checkpoint


MODE = "regional-autotune-no-cudagraphs"
LENGTH = 260


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    runs_on = flex._runs_on
    monkeypatch.setattr(flex, "_runs_on", lambda x, y: x.type == "cpu" or runs_on(x, y))
    if not torch.cuda.is_available():
        monkeypatch.setattr(flex, "_shared_memory", lambda _: 1 << 20)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))


def test_under_the_interpreter():
    run_under_interpreter(__file__)


def documents(length, device="cpu"):
    """Zero is padding: on the right of the first row, and on the left of the second."""
    at = torch.arange(length, device=device)
    return torch.stack([(at < length - 9).long(), (at // 135) * (at > 130)])


def distance(ids):
    at = torch.arange(ids.shape[-1], device=ids.device)
    return at[:, None], at


def lower(ids):
    row, column = distance(ids)
    return column <= row


def padded(ids):
    return lower(ids) & ids.bool()[:, None, None]


def packed(ids):
    return lower(ids)[None, None] & (ids[:, :, None] == ids[:, None])[:, None]


def window(ids, size=50):
    row, column = distance(ids)
    return (row - column < size) & ~(row < column)


def many(ids):
    mask = padded(ids)
    for step in range(8):
        mask = mask & (ids + step < 99)[:, None, :, None]
    return mask


def assert_same_step(compiled, fn, x, *args, tolerance=1e-5):
    def step(run):
        result = run(x, *args)
        return result, *torch.autograd.grad(result, x, x.detach().cos().to(result))

    for got, want in zip(step(compiled), step(fn), strict=True):
        assert got.dtype == want.dtype
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def leaves_of(fn, x=None, tolerance=1e-5):
    """Checks a step, and returns the shapes that flex attention reads, or why it is not used."""

    class Backend(list):
        def get_compiler_config(self):
            return {"builtin_candidates": True}

        def __call__(self, gm, inputs):
            for node in gm.graph.nodes:
                if node.target is torch.ops.inductor.attention_in_blocks:
                    self += [x.meta["example_value"].shape for x in node.args[3][8:]]
            return torch._dynamo.lookup_backend("aot_eager")(gm, inputs)

    x = torch.randn(2, 2, LENGTH, 16) if x is None else x
    compiled = torch._dynamo.optimize(shapes := Backend(), nopython=True)(fn)
    with decisions.collect() as records:
        ids = documents(x.shape[-2])
        assert_same_step(compiled, fn, x.requires_grad_(), ids, tolerance=tolerance)
    return shapes or str(records)


def attend(x, mask, **more):
    return F.scaled_dot_product_attention(x, x.flip(-1), x.sin(), mask, **more)


@pytest.mark.parametrize(
    ("make", "is_square"),
    [
        (padded, False),
        (packed, False),
        (lambda ids: window(ids).expand(2, 2, -1, -1).clone(), False),
        (lambda ids: lower(ids) & (ids[:, None] != 0), False),  # one for each head
        (lambda ids: lower(ids) & ((ids[1, :, None] - ids[1].int()) == 0), True),
        (lambda ids: (ids[:, :, None] == ids[:, None])[:, None].tril(), True),
        (many, True),
    ],
)
def test_a_mask_is_read_from_vectors_if_it_can_be(make, is_square):
    shapes = leaves_of(lambda x, ids: attend(x, make(ids), scale=0.5))
    assert isinstance(shapes, list)
    assert any(shape[-2:] == (LENGTH, LENGTH) for shape in shapes) == is_square


@pytest.mark.parametrize("make", [padded, lambda ids: lower(ids) & (ids[1] != 0)])
def test_empty_rows_see_all_where_eager_hides_by_a_finite_number(make, monkeypatch):
    def fn(x, ids):
        mask = make(ids)
        if not torch.compiler.is_compiling():
            mask = mask | ~mask.any(-1, keepdim=True)
        return attend(x, mask)

    monkeypatch.setattr(flex, "empty_rows_see_all", lambda *_: True)
    assert isinstance(leaves_of(fn), list)


def test_shared_heads_under_autocast():
    def fn(x, ids):
        with torch.autocast("cpu", torch.float16):
            return F.scaled_dot_product_attention(
                x, x[:, :1], x[:, 1:].half(), padded(ids), enable_gqa=True
            )

    assert isinstance(leaves_of(fn, tolerance=2e-2), list)


def test_the_result_keeps_the_layout_that_its_views_count_on():
    def fn(x, ids):
        return attend(x.mT.contiguous().mT, padded(ids)).view(-1).view(x.shape)

    assert isinstance(leaves_of(fn), list)


def with_a_backend(x, ids):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(x, padded(ids))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x, ids: attend(x, padded(ids).log()), "added mask"),
        (lambda x, ids: attend(x, padded(ids), dropout_p=1e-12), "dropout"),
        (lambda x, ids: attend(x, padded(ids).transpose(2, 3)), "it is not causal'"),
        (lambda x, ids: attend(x[..., :8], padded(ids)).repeat(1, 1, 1, 2), "shapes"),
        (lambda x, ids: attend(x[0], window(ids)).expand_as(x), "shapes"),
        (with_a_backend, "chooses the backend"),
    ],
)
def test_other_attention_keeps_its_mask_and_says_why(fn, cause):
    assert cause in leaves_of(fn)


def in_layers(make):
    @nested_compile_region
    def layer(x, mask):
        return x + attend(x, mask[..., : x.shape[-2]]) / 2

    def fn(x, ids):
        mask = make(ids)
        return checkpoint(layer, layer(x * 1, mask), mask, use_reentrant=False)

    return fn


def test_a_causal_mask_is_not_built_for_the_regions_that_lost_it():
    fn, x = in_layers(lower), torch.randn(2, 2, 12, 4, requires_grad=True)
    _, codes = run_and_get_code(torch.compile(fn, mode=MODE), x, documents(12))
    assert counters["compile_regions"]["causal_masks"] == 2
    assert not re.search(r"empty_strided\w*\(\(12, 12\)", "".join(codes))


@wherever_kernels_run
def test_regions_and_checkpoints_at_any_length_without_a_square(device, dtype):
    fn = in_layers(lambda ids: packed(ids) & padded(ids))
    compiled = torch.compile(fn, mode=MODE, fullgraph=True)

    def check(length):
        x = torch.randn(2, 1, length, 16, device=device, dtype=dtype)
        ids = documents(length, device)
        for tensor, dim in (x.requires_grad_(), 2), (ids, 1):
            torch._dynamo.mark_dynamic(tensor, dim, min=16, max=512)
        tolerance = 1e-2 if dtype == torch.float16 else 1e-1
        assert_same_step(compiled, fn, x, ids, tolerance=tolerance)

    with triton_on_cpu() if device == "cpu" else contextlib.nullcontext():
        code = "".join(run_and_get_code(check, 300)[1])
        with torch.compiler.set_stance("fail_on_recompile"):
            check(128), check(17)
    assert "triton_tem_" in code and "= torch.ops.aten._scaled_dot" not in code
    assert not re.search(r"empty_strided\w*\(\([^)]*\b(s\d+), \1\)", code)


@gpu
@pytest.mark.parametrize("head_dim", [64, 80, 128, 192, 256])
def test_a_transformers_model_is_as_near_to_float32_as_eager(head_dim):
    transformers = pytest.importorskip("transformers")
    config = transformers.MistralConfig(
        hidden_size=128,
        intermediate_size=128,
        head_dim=head_dim,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=2,
        vocab_size=64,
        sliding_window=400,
        use_cache=False,
    )
    model = transformers.MistralForCausalLM(config).cuda()
    tokens, at = torch.randint(64, (2, 700)).cuda(), torch.arange(700).cuda()

    def logits(is_half, **more):
        with torch.autocast("cuda", torch.bfloat16, enabled=is_half):
            return model(tokens, **more).logits.float()

    def step(run, is_half, more):
        result = run(is_half, **more)
        gradients = torch.autograd.grad(result.square().mean(), [*model.parameters()])
        return result, torch.cat([x.flatten() for x in gradients])

    compiled = torch.compile(logits, mode=MODE, fullgraph=True)
    for more in (
        {"attention_mask": torch.stack([at < 450, at >= 150])},
        {"position_ids": torch.stack([at % 300, at % 77])},
    ):
        counters.clear()
        runs = (compiled, True), (logits, True), (logits, False)
        for got, eager, exact in zip(*(step(*run, more) for run in runs), strict=True):
            assert (got - exact).norm() <= 1.5 * (eager - exact).norm()
        assert counters["compile_regions"]["block_masks"] == 2

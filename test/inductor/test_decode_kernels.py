import math

import pytest

import torch
import torch.nn.functional as F
from torch._inductor.fusion import registry
from torch._inductor.kernel import fused
from torch.testing._internal.compile_controls import (
    gpu,
    run_script,
    run_under_interpreter,
    wherever_kernels_run,
)


ACTIVATIONS = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x) ** 2,
}


def test_under_the_interpreter():
    run_under_interpreter(__file__)


def op(name, writes=False):
    fused.declare_all()
    return registry.builtins[name].ops[writes]


def skinny_linear(x, weights, biases, gated, dtype, **options):
    options |= {f"weight{index}": weight for index, weight in enumerate(weights)}
    options |= {f"bias{index}": bias for index, bias in enumerate(biases)}
    return op("skinny_linear")(x, gated=gated, dtype=dtype, **options)


def attend(query, keys, values, scale, *token, **options):
    """The mask and the tables come without the dimension for tokens."""
    for name in options.keys() & {"mask", "cos", "sin"}:
        options[name] = options[name].unsqueeze(-2)
    return op("decode_attention", bool(token))(
        query, keys, values, *token, scale=scale, **options
    )


def maker(device, dtype):
    """Tensors whose rows are apart, and start at an odd address."""
    torch.manual_seed(0)

    def make(*shape, scale=1.0, dense=False):
        if dense:
            return (torch.randn(shape, device=device) * scale).to(dtype)
        return make(*shape[:-1], shape[-1] + 3, scale=scale, dense=True)[..., 1:-2]

    return make


def assert_close(got, want):
    tolerance = 3e-2 if got.dtype == torch.bfloat16 else 4e-3
    atol = tolerance * float(want.nan_to_num().square().mean().sqrt())
    torch.testing.assert_close(
        got.float(), want, rtol=tolerance, atol=atol, equal_nan=True
    )


def check_linear(
    make, rows, depth, widths, *, gated=False, bias=False, add=False, **options
):
    x = make(rows, depth, scale=options.pop("size", 1.0))
    if options.pop("transposed", False):
        weights = [make(depth, max(widths), scale=depth**-0.5)[:, :n] for n in widths]
    else:
        weights = [
            make(n, depth, scale=depth**-0.5, dense=depth % 8 == 0).t() for n in widths
        ]
    biases = [make(2 * n)[::2] for n in widths] * bias
    values = x.float()
    if norm := options.get("norm"):
        options |= {"eps": 0.1, "norm_weight": make(depth) * 2}
        values = (F.rms_norm if norm == "rms" else F.layer_norm)(
            values, [depth], eps=0.1
        )
        values = values * (
            options["norm_weight"].float() + options.get("norm_offset", 0)
        )
        if norm == "layer":
            options["norm_bias"] = make(depth)
            values = values + options["norm_bias"]
    wants = [
        values @ w.float() + (biases[i] if bias else 0) for i, w in enumerate(weights)
    ]
    if gated or "activation" in options:
        wants = [
            ACTIVATIONS[options["activation"]](wants[0]) * (wants[1] if gated else 1)
        ]
    if add:
        options |= {"residual": make(rows, widths[0]), "multiplier": 0.5}
        wants = [wants[0] * 0.5 + options["residual"]]
    gots = skinny_linear(x, weights, biases, gated, x.dtype, **options)
    for got, want in zip(gots, wants, strict=True):
        assert_close(got, want)


TILES = pytest.mark.parametrize(
    ("rows", "tile"),
    [
        (1, {"block_n": 8}),
        (1, {"block_n": 16}),
        (5, {"stages": 3}),
        (16, {"block_n": 32, "norm_apart": True}),
        (7, {"block_n": 16, "block_k": 16, "slices": 4, "stages": 3}),
    ],
    ids=str,
)


@wherever_kernels_run
@TILES
@pytest.mark.parametrize("norm", [None, "rms", "layer"])
def test_matmuls_that_share_an_input_at_odd_sizes(device, dtype, rows, tile, norm):
    check_linear(
        maker(device, dtype), rows, 131, [37, 8, 19], bias=True, norm=norm, **tile
    )


@wherever_kernels_run
@TILES
def test_a_gate_with_everything_before_and_after_it(device, dtype, rows, tile):
    options = {
        "gated": True,
        "bias": True,
        "add": True,
        "norm": "rms",
        "norm_offset": 1.0,
        "activation": "silu",
    }
    check_linear(maker(device, dtype), rows, 128, [32, 32], **options, **tile)


@wherever_kernels_run
@TILES
def test_weights_that_are_stored_by_input_feature(device, dtype, rows, tile):
    check_linear(maker(device, dtype), rows, 70, [33, 9], transposed=True, **tile)


@wherever_kernels_run
@pytest.mark.parametrize(
    ("rows", "tile"), [(3, {"block_n": 8}), (35, {}), (35, {"slices": 4})], ids=str
)
def test_more_rows_than_it_was_tuned_for(device, dtype, rows, tile):
    check_linear(maker(device, dtype), rows, 64, [16], add=True, norm="rms", **tile)


@wherever_kernels_run
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(device, dtype, activation):
    check_linear(
        maker(device, dtype), 3, 64, [21], add=True, size=3.0, activation=activation
    )


@wherever_kernels_run
@TILES
def test_large_inputs_do_not_overflow_float16_before_the_norm(
    device, dtype, rows, tile
):
    check_linear(
        maker(device, torch.float16), rows, 64, [16], size=1.4e4, norm="rms", **tile
    )


@wherever_kernels_run
@pytest.mark.parametrize(
    "tile", [{"block_n": 8}, {}, {"norm_apart": True}, {"slices": 4}], ids=str
)
@pytest.mark.parametrize("far", ["x", "residual", "weight", "weight.T"])
def test_rows_that_span_more_than_32_bits(device, dtype, tile, far):
    make = maker(device, dtype)
    given = {name: make(16, 16) for name in ("x", "residual", "weight")}
    # On a CPU, the pages between the rows are never touched.
    apart = given["x"].new_empty_strided((16, 16), (2**27 + 2**24, 1))
    name, _, transposed = far.partition(".")
    given[name] = (apart.T if transposed else apart).copy_(given[name])
    x, residual, weight = given.values()
    options = {"norm": "rms", "residual": residual, "block_k": 16, **tile}
    (got,) = skinny_linear(x, [weight], [], False, dtype, **options)
    assert_close(got, F.rms_norm(x.float(), [16]) @ weight.float() + residual)


def rotate(x, cos, sin, interleaved):
    first, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        swapped = torch.stack([-first[..., 1::2], first[..., ::2]], -1).flatten(-2)
    else:
        low, high = first.chunk(2, -1)
        swapped = torch.cat([-high, low], -1)
    return torch.cat([first * cos[:, None] + swapped * sin[:, None], rest], -1)


def check_attention(make, shown, position, *, size=64, heads=4, kv_heads=2, **options):
    """``shown`` has a range of positions for each sequence, or is the mask itself."""
    batch, length = len(shown), 75
    query, key, value = (
        make(batch, count, size) for count in (heads, kv_heads, kv_heads)
    )
    keys, values = (
        make(batch, kv_heads, length, size, dense=size % 64 == 0) for _ in range(2)
    )
    mask = shown
    if not torch.is_tensor(shown):
        mask = query.new_full((batch, 1, length), options.pop("hidden", -math.inf))
        for row, positions in zip(mask, shown, strict=True):
            row[:, positions] = 0
    q, k = query.float(), key.float()
    if options.pop("normed", False):
        options |= {
            "query_weight": make(size),
            "key_weight": make(size),
            "norm_offset": 0.5,
            "eps": 0.1,
        }
        q = F.rms_norm(q, [size], options["query_weight"].float() + 0.5, 0.1)
        k = F.rms_norm(k, [size], options["key_weight"].float() + 0.5, 0.1)
    if rotary := options.pop("rotary", 0):
        cos, sin = make(batch, rotary).cos(), make(1, rotary).sin()
        options |= {"cos": cos, "sin": sin, "rotates_query": True, "rotates_key": True}
        q, k = (rotate(x, cos, sin, options.get("interleaved")) for x in (q, k))
    want_keys, want_values = keys.float(), values.float()
    if position is None:
        got = attend(query, keys, values, size**-0.5, mask=mask, **options)
    else:
        want_keys[:, :, position], want_values[:, :, position] = k, value
        position = torch.tensor(position, device=query.device)
        got = attend(
            query, keys, values, size**-0.5, key, value, position, mask=mask, **options
        )
    repeated = [
        x.repeat_interleave(heads // kv_heads, 1) for x in (want_keys, want_values)
    ]
    scores = torch.einsum("bhd,bhtd->bht", q, repeated[0]) * size**-0.5
    if cap := options.get("cap"):
        scores = cap * (scores / cap).tanh()
    weights = (scores + mask).softmax(-1)
    if options.get("empty_is_zero", True):
        weights = weights.nan_to_num()
    assert_close(got, torch.einsum("bht,bhtd->bhd", weights, repeated[1]))
    assert_close(keys, want_keys)
    assert torch.equal(values.float(), want_values)


LAUNCHES = pytest.mark.parametrize(
    "launch",
    [
        {"grouped": False, "block_t": 32},
        {"grouped": False, "block_t": 16, "splits": 2},
        {"grouped": True, "block_t": 32},
        {"grouped": True, "block_t": 16, "splits": 4},
    ],
    ids=str,
)


@wherever_kernels_run
@LAUNCHES
def test_padding_a_window_and_a_fully_masked_row(device, dtype, launch):
    shown = [range(41), range(9, 41), range(38, 41), range(0), [0, 3, 70]]
    check_attention(maker(device, dtype), shown, 40, rotary=64, normed=True, **launch)


@wherever_kernels_run
@LAUNCHES
@pytest.mark.parametrize("position", [0, 74, -1, None])
def test_an_empty_and_a_full_cache(device, dtype, launch, position):
    check_attention(
        maker(device, dtype), [range(1 if position == 0 else 75)], position, **launch
    )


@wherever_kernels_run
@LAUNCHES
def test_rows_that_a_spelled_out_softmax_leaves_undefined_or_uniform(
    device, dtype, launch
):
    make, shown = maker(device, dtype), [range(0), range(20, 30)]
    check_attention(make, shown, 29, empty_is_zero=False, cap=1.5, **launch)
    lowest = torch.finfo(dtype).min
    check_attention(
        make, shown, 29, empty_is_zero=False, cap=1.5, hidden=lowest, **launch
    )


@wherever_kernels_run
@LAUNCHES
def test_a_bias_for_each_head(device, dtype, launch):
    make = maker(device, dtype)
    bias = make(2, 4, 75)
    bias[:, 1, 20:], bias[:, 2, :50] = -math.inf, -math.inf
    check_attention(make, bias, 60, **launch)


@wherever_kernels_run
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("size", "rotary", "interleaved", "heads", "kv_heads"),
    [
        (80, 20, False, 3, 3),
        (96, 96, True, 7, 1),
        (128, 64, True, 18, 1),
        (256, 256, False, 2, 1),
    ],
)
def test_head_sizes_and_rotations(
    device, dtype, grouped, size, rotary, interleaved, heads, kv_heads
):
    options = {
        "size": size,
        "rotary": rotary,
        "interleaved": interleaved,
        "heads": heads,
        "kv_heads": kv_heads,
    }
    check_attention(
        maker(device, dtype),
        [range(3, 34)],
        33,
        normed=True,
        grouped=grouped,
        **options,
    )


@wherever_kernels_run
@LAUNCHES
@pytest.mark.parametrize("length", [300, 2048])
def test_all_that_the_mask_shows_is_read_and_nothing_else(
    device, dtype, launch, length
):
    make = maker(device, dtype)
    # A thread scans up to 8 neighbouring positions, so the range starts and ends at each of them.
    t, first = torch.arange(length, device=device), torch.arange(96, 104, device=device)
    shown = (t >= first[:, None, None]) & (t < first[:, None, None] + 5)
    query, keys = make(8, 1, 64), make(8, 1, length, 64)
    want = F.scaled_dot_product_attention(
        query[:, None].float(), keys.float(), keys.float(), shown[:, None]
    )
    keys[~shown] = math.nan
    mask = torch.where(shown, 0, -math.inf).to(dtype)
    assert_close(attend(query, keys, keys, 0.125, mask=mask, **launch), want[:, 0])


def test_caches_of_unequal_lengths_are_refused():
    query, keys, values = (
        torch.zeros(1, 1, 64),
        torch.zeros(1, 1, 8, 64),
        torch.zeros(1, 1, 7, 64),
    )
    with pytest.raises(ValueError, match="of one length"):
        attend(query, keys, values, 1.0)


@gpu
@pytest.mark.parametrize("grouped", [False, True])
def test_a_batch_beyond_the_second_dimension_of_a_grid(grouped):
    make = maker("cuda", torch.bfloat16)
    query, keys = make(70000, 2, 16), make(70000, 2, 20, 16)
    weights = (query[:, :, None].float() @ keys.float().mT / 4).softmax(-1)
    got = attend(query, keys, keys, 0.25, grouped=grouped, block_t=16, splits=0)
    assert_close(got, (weights @ keys.float())[:, :, 0])


@wherever_kernels_run
@pytest.mark.parametrize("grouped", [False, True])
def test_one_build_of_attention_serves_every_size(device, dtype, grouped, monkeypatch):
    make, builds = maker(device, dtype), []
    hook = "triton.knobs.runtime.jit_post_compile_hook"
    for batch, length in (2, 3), (3, 64), (2, 161):
        query, keys = make(batch, 4, 16), make(batch, 2, length, 16)
        mask = make(batch, 1, length)
        repeated = keys.float().repeat_interleave(2, 1)
        scores = query[:, :, None].float() @ repeated.mT / 4 + mask[:, None]
        got = attend(
            query, keys, keys, 0.25, mask=mask, grouped=grouped, block_t=16, splits=0
        )
        assert_close(got, (scores.softmax(-1) @ repeated)[:, :, 0])
        monkeypatch.setattr(hook, lambda **named: builds.append(named["fn"].name))
    assert not builds


@gpu
def test_float16_on_the_card():
    make = maker("cuda", torch.float16)
    check_linear(make, 1, 2048, [256, 64, 64], norm="rms", block_n=2, block_k=1024)
    check_linear(
        make, 7, 2048, [256, 256], gated=True, activation="gelu", norm="rms", stages=4
    )
    check_attention(
        make, [range(41)] * 2, 40, rotary=64, normed=True, grouped=True, splits=2
    )


@gpu
def test_a_dependent_kernel_sees_weights_that_the_kernel_before_it_wrote():
    x = torch.randn(16, 4096, device="cuda", dtype=torch.bfloat16)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    weight = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16).t() / 64

    def chain():
        (made,) = skinny_linear(x, [weight], [], False, x.dtype)
        return skinny_linear(x[:1], [made.t()], [], False, x.dtype, block_n=2)[0]

    chain()
    with torch.cuda.graph(graph, stream=stream):
        got = chain()
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert_close(got, x[:1].float() @ (x.float() @ weight.float()).t())


def test_the_forms_that_the_interpreter_cannot_run_build_for_sm_90(tmp_path):
    script = """
        from unittest import mock
        import torch, triton
        from triton.backends.compiler import GPUTarget
        from torch._inductor.kernel.fused import launching
        from torch._inductor.kernel.fused.decode_attention import DecodeAttention
        from torch._inductor.kernel.fused.skinny_linear import SkinnyLinear

        driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32))
        triton.runtime.driver.set_active(driver)
        launching.has_dependent_launch = lambda device: True

        def build(kernel, grid):
            def launch(*args, **kwargs):
                built = kernel.run(*args, grid=grid, warmup=True, **kwargs)
                assert built.metadata.launch_pdl and "griddepcontrol.wait" in built.asm["ptx"]
                print(built.name, len(built.asm["cubin"]) > 0)
            return launch

        triton.JITFunction.__getitem__ = build
        make = lambda *shape: torch.empty(shape, dtype=torch.bfloat16)
        weights, norm = [make(64, 512).t()] * 2, dict(norm="rms", norm_weight=make(512))
        for rows, gated, options in [
            (1, False, dict(block_n=2, **norm)),
            (4, True, dict(activation="silu", norm_apart=True, **norm)),
            (4, False, dict(slices=4)),
        ]:
            x = make(rows, 512)
            config = {k: options.pop(k) for k in [*options] if k in SkinnyLinear.run.__kwdefaults__}
            SkinnyLinear(x, *weights, gated=gated, **options).run(**config)
        for launch in {"grouped": False}, {"grouped": True, "splits": 4}:
            DecodeAttention(
                make(1, 4, 64), make(1, 2, 512, 64), make(1, 2, 512, 64), make(1, 2, 64),
                make(1, 2, 64), torch.tensor(1), make(1, 1, 1, 512), make(1, 1, 64), make(1, 1, 64),
                True, True, cap=30.0, query_weight=make(64), key_weight=make(64),
            ).run(**launch)
    """
    output = run_script(
        tmp_path, script, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)
    )
    built = [
        "_skinny_linear",
        "_normalize",
        *["_skinny_linear"] * 2,
        *["_decode_attention"] * 2,
    ]
    assert output.splitlines() == [f"{name} True" for name in [*built, "_merge_splits"]]

import copy
import re
import warnings
from collections import Counter
from unittest import mock

import pytest
import transformers

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config, decisions
from torch._inductor.fx_passes import pad_mm
from torch._inductor.op_tuning.errors import TuningWarning
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.compile_controls import (
    gpu,
    isolated,  # noqa: F401
    launches,
    partitioned_on_cpu,
    run_script,
    run_under_interpreter,
    wherever_kernels_run,
)


MODE = "regional-autotune"
GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
# Each family with its settings, and what must be among the arguments of the kernels that it uses.
FAMILIES = {
    "llama": (GROUPED, ["weight2", "gated", "residual", "position", "rotates_key"]),
    "qwen3": (
        GROUPED | {"attention_bias": True},
        ["bias2", "query_weight", "key_weight"],
    ),
    "gemma2": (
        GROUPED | {"attn_implementation": "eager"},
        ["cap=50", "norm_offset=1", "gelu_tanh"],
    ),
    "phi3": ({"partial_rotary_factor": 0.5}, ["gate_half", "rotary=8"]),
    "cohere": ({}, ["interleaved=True", "norm='layer'"]),
    "gpt_neox": ({}, ["norm_bias", "activation='gelu'", "rotary=4"]),
    "gpt2": ({}, ["gelu_tanh", "position"]),
}


def test_under_the_interpreter():
    run_under_interpreter(__file__)


@pytest.fixture(autouse=True)
def kernels_win():
    with (
        config.patch({"test_configs.force_custom_op_decomposition": True}),
        torch.no_grad(),
    ):
        yield


def make_model(kind, device, dtype, **settings):
    choices = {
        name: settings.pop(name)
        for name in [*settings]
        if name.endswith("_implementation")
    }
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    tokens = {
        "vocab_size": 128,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    settings = transformers.AutoConfig.for_model(kind, **sizes | tokens | settings)
    model = transformers.AutoModelForCausalLM.from_config(settings, **choices)
    # Otherwise all norms would be ones, and all biases zeros.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.to(device, dtype).eval()


def decoder(model, prompt, length=40):
    cache = transformers.StaticCache(config=model.config, max_cache_len=length)
    model(prompt, past_key_values=cache)
    return lambda token, position: (
        model(token, position_ids=position, past_key_values=cache).logits
    )


def decode(step, tokens, start):
    logits = []
    for index in range(start, tokens.shape[1]):
        torch.compiler.cudagraph_mark_step_begin()
        token = tokens[:, index, None].clone(memory_format=torch.contiguous_format)
        logits.append(step(token, torch.full_like(token, index)).float().clone())
    return torch.cat(logits, 1)


def check_decoding(model, batch, steps, length=40, mode=MODE):
    """Returns the records. The error against float32 may be 1.5 times eager's."""
    tokens = torch.randint(3, 128, (batch, 8 + steps), device=model.device)
    want = copy.deepcopy(model).float()(tokens).logits[:, 8:]
    eager = decode(decoder(model, tokens[:, :8], length), tokens, 8)
    step = decoder(model, tokens[:, :8], length)
    with decisions.collect() as records:
        got = decode(
            torch.compile(step, fullgraph=True, dynamic=False, mode=mode), tokens, 8
        )
    assert (got - want).norm() <= 1.5 * (eager - want).norm()
    assert not (tokens.is_cuda and counters["inductor"]["cudagraph_skips"])
    return records


def kernels(records):
    used = [
        r for r in records if r["kind"] == "tuning" and r["winner"] != "the op itself"
    ]
    return [record for record in used if record["calls"]]


def compare(fn, *args, **options):
    """Returns the arguments of each kernel that the compiled function uses."""
    compiled = torch.compile(
        fn, fullgraph=True, mode=f"{MODE}-no-cudagraphs", **options
    )
    with decisions.collect() as records:
        compiled(*args)
    with launches() as counts:
        got = compiled(*args)
    assert not records or counts.total() == sum(r["calls"] for r in kernels(records))
    torch.testing.assert_close(got, fn(*args), rtol=4e-2, atol=4e-2)
    return [record["arguments"] for record in kernels(records)]


def tensors(device, dtype, *shapes):
    return [torch.randn(shape, device=device, dtype=dtype) * 0.3 for shape in shapes]


@wherever_kernels_run
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_decodes_with_our_kernels(device, dtype, kind):
    settings, expected = FAMILIES[kind]
    model = make_model(kind, device, dtype, **settings)
    with launches() as counts:
        records = check_decoding(
            model,
            batch=1 + 2 * (len(kind) % 2 == 0),
            steps=3,
            mode=f"{MODE}-no-cudagraphs",
        )
    # Each of two layers has four launches of matmuls, and the head has one.
    assert counts == {"skinny_linear": 3 * 9, "decode_attention": 3 * 2}
    used = kernels(records)
    assert len(used) == sum(record["kind"] == "tuning" for record in records)
    assert [
        text for text in expected if all(text not in r["arguments"] for r in used)
    ] == []


EXPERTS = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 1,
    **GROUPED,
}


@wherever_kernels_run
@pytest.mark.parametrize(
    ("kind", "settings", "tokens", "expected"),
    [
        ("llama", GROUPED, 4, "tokens=4"),
        (
            "gpt_oss",
            EXPERTS | {"layer_types": ["full_attention"]},
            1,
            "sinks.*up_limit",
        ),
        (
            "mixtral",
            EXPERTS | {"experts_implementation": "batched_mm"},
            2,
            "tokens=2.*normalizes",
        ),
    ],
)
def test_a_step_leaves_no_matmul_or_attention_to_a_library(
    device, dtype, kind, settings, tokens, expected
):
    model = make_model(kind, device, dtype, **settings)
    prompt, drafts = torch.randint(3, 128, (1, 8 + tokens), device=device).split(8, 1)
    inputs = drafts.clone(), torch.arange(8, 8 + tokens, device=device)[None]
    step = torch.compile(
        decoder(model, prompt), fullgraph=True, mode=f"{MODE}-no-cudagraphs"
    )
    with decisions.collect() as records:
        got, (code,) = run_and_get_code(step, *inputs)
    want = decoder(copy.deepcopy(model).float(), prompt)(*inputs)
    assert (got - want).norm() <= 1.5 * (decoder(model, prompt)(*inputs) - want).norm()
    assert re.search(
        expected,
        " ".join(
            sorted(
                (r["arguments"] for r in kernels(records)),
                key=lambda x: "query" not in x,
            )
        ),
    )
    assert not re.search(
        r"extern_kernels\.|= torch\.ops\.(?!inductor)\w+\.", re.sub(r"#.*", "", code)
    )


@wherever_kernels_run
def test_a_llama_layer_is_five_kernels_and_nothing_else(device, dtype):
    model = make_model("llama", device, dtype, **GROUPED)
    tokens = torch.randint(3, 128, (1, 9), device=device)
    step = torch.compile(decoder(model, tokens[:, :8]), fullgraph=True, mode=MODE)
    _, (code,) = run_and_get_code(decode, step, tokens, 8)
    body = code.split("def auto_functionalized_subgraph_0(")[1].split("return (")[0]
    lines = [
        line
        for line in body.splitlines()
        if not line.strip().startswith(("#", "assert"))
    ]
    calls = Counter(
        line.split("torch.ops.")[1].split(".default")[0]
        for line in lines
        if "torch.ops." in line
    )
    assert calls == {"inductor.skinny_linear": 4, "inductor.decode_attention_": 1}
    assert not any(
        word in line for line in lines for word in ("empty_strided", "fused", "extern")
    )


@wherever_kernels_run
def test_a_sliding_cache_compiles_once_before_it_is_full_and_once_after(device, dtype):
    layers = {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    model = make_model(
        "gemma3_text", device, dtype, sliding_window=11, **layers, **GROUPED
    )
    with partitioned_on_cpu() as partitions:
        records = check_decoding(model, batch=1, steps=6)
    assert partitions.arguments and all(
        torch.is_tensor(x) for run in partitions.arguments for x in run
    )
    assert counters["stats"]["unique_graphs"] == 2
    assert [(r["calls"], r["bodies"]) for r in records if r["kind"] == "region"] == [
        (4, 2)
    ] * 2
    assert sum(record["name"] == "decode_attention" for record in kernels(records)) == 4


@wherever_kernels_run
def test_generate_with_padding_and_then_at_other_sizes(device, dtype):
    model = make_model("llama", device, dtype, **GROUPED)
    compile_config = transformers.CompileConfig(mode=MODE)
    compile_config._compile_all_devices = True
    for batch, length in (2, 6), (3, 9), (4, 12):
        prompt = torch.randint(3, 128, (batch, length), device=device)
        mask = (
            torch.arange(length, device=device)
            >= torch.arange(batch, device=device)[:, None]
        ).long()
        options = {
            "max_new_tokens": 3,
            "min_new_tokens": 3,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        with decisions.collect() as records:
            got = model.generate(
                prompt, attention_mask=mask, cache_implementation="static",
                compile_config=compile_config, **options,
            )  # fmt: skip
        mask = F.pad(mask, (0, 3), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        want = model(got.sequences, attention_mask=mask, position_ids=positions).logits[
            :, -4:-1
        ]
        assert (torch.stack(got.logits, 1) - want).norm() < 3e-2 * want.norm()
        assert sum(record["calls"] for record in kernels(records)) == (
            6 if batch < 4 else 0
        )


@wherever_kernels_run
def test_weights_that_are_updated_in_place_are_used(device, dtype):
    x, *weights = tensors(device, dtype, (1, 64), (32, 64), (16, 64), (16, 64))

    def fn(x, weights):
        return [F.linear(x, weight) for weight in weights]

    assert "weight2" in compare(fn, x, weights)[0]
    weights[1].neg_()
    assert compare(fn, x, weights) == []  # and nothing was compiled again


@wherever_kernels_run
def test_a_norm_that_is_needed_elsewhere_or_is_over_other_rows_stays(device, dtype):
    x, weight, scale = tensors(device, dtype, (2, 64), (32, 64), (16,))

    def returned(x, weight):
        normed = F.rms_norm(x, [64])
        return F.linear(normed, weight).relu(), normed

    def by_head(x, weight, scale):
        return F.linear(
            F.rms_norm(x.view(2, 4, 16), [16], scale).view(2, 64), weight
        ).relu()

    for (used,) in compare(returned, x, weight), compare(by_head, x, weight, scale):
        assert "relu" in used and "norm" not in used


@wherever_kernels_run
def test_lookalikes_are_not_taken_for_an_activation_a_bias_or_a_residual(device, dtype):
    x, weight, by_row = tensors(device, dtype, (4, 64), (4, 64), (4, 1))
    for fn in (
        lambda x, w: (y := F.linear(x, w)) * torch.sigmoid(1.01 * y),
        lambda x, w: F.linear(x, w) + by_row,
        lambda x, w: torch.add(F.linear(x, w), x[:, :4], alpha=2),
        lambda x, w: F.linear(x, w).t() + x[:, :4],
    ):
        (used,) = compare(fn, x, weight)
        assert not any(word in used for word in ("activation", "bias", "residual"))


@wherever_kernels_run
def test_attention_alone_gains_and_what_is_no_decoding_is_left(device, dtype):
    q, k, v, many = tensors(
        device, dtype, (2, 4, 1, 64), (2, 2, 21, 64), (2, 2, 21, 64), (2, 4, 17, 64)
    )

    def attention(q, k, v, **options):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    assert len(compare(lambda *args: attention(*args, scale=0.5), q, k, v)) == 1
    assert compare(lambda *args: attention(*args), many, k, v) == []
    assert (
        compare(
            lambda q, k: F.scaled_dot_product_attention(q[:, :2], k, k, is_causal=True),
            q,
            k,
        )
        == []
    )


@wherever_kernels_run
def test_a_kernel_reads_the_result_of_the_one_before_and_not_its_float32(device, dtype):
    args = tensors(device, dtype, (2, 64), (96, 64), (64, 96))
    used = compare(lambda x, up, down: F.linear(F.gelu(F.linear(x, up)), down), *args)
    assert len(used) == 2 and "float32" not in str(used)


@wherever_kernels_run
def test_two_matmuls_that_are_added_both_get_the_kernel(device, dtype):
    args = tensors(device, dtype, (2, 64), (2, 32), (48, 64), (48, 32))
    used = compare(lambda x, y, a, b: F.linear(x, a) + F.linear(y, b), *args)
    assert len(used) == 2 and str(used).count("residual") == 1


@wherever_kernels_run
def test_coordinate_descent_hides_no_matmul_and_no_attention(device, dtype):
    def product(a, b):
        """Inductor writes a matmul with one row like this itself, but only on a GPU."""
        if a.is_cuda:
            return a @ b
        return (a.float().unsqueeze(-1) * b.float().unsqueeze(-3)).sum(-2).to(a.dtype)

    def fn(x, weight, keys, values):
        query = product(F.rms_norm(x, [64]), weight.t()).view(4, 1, 16)
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)
        return product((product(query, keys.mT) / 4).softmax(-1), values)

    args = tensors(device, dtype, (1, 64), (64, 64), (1, 4, 9, 16), (1, 4, 9, 16))
    with config.patch(coordinate_descent_tuning=True):
        attention, linear = compare(fn, *args)
    assert "norm='rms'" in linear and "scale=0.25" in attention


def with_a_further_column(query, keys, values):
    scores = F.pad(query @ keys.mT, (0, 1))
    return scores.softmax(-1)[..., :-1] @ values


@pytest.mark.parametrize(
    ("fn", "tokens", "width", "cause"),
    [
        (F.scaled_dot_product_attention, 17, 16, "1 to 16 new tokens"),
        (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, 17, 16, "1 to 16 new tokens"),
        (
            lambda q, k, v: (q[0] @ k[0].mT).softmax(-1) @ v[0].sin(),
            1,
            8,
            "[batch, heads, length, size]",
        ),
        (with_a_further_column, 1, 16, "does not take constant_pad_nd"),
    ],
)
def test_attention_that_is_left_alone_says_why(fn, tokens, width, cause):
    args = tensors(
        "cpu", torch.float32, (1, 2, tokens, 16), (1, 2, 9, 16), (1, 2, 9, width)
    )
    with decisions.collect() as records:
        got = torch.compile(lambda *own: fn(*own), mode=MODE)(*args)
    torch.testing.assert_close(got, fn(*args))
    (record,) = (r for r in records if r.get("name") == "decode_attention")
    assert cause in decisions.describe(record) and __file__ in record["source"]


@wherever_kernels_run
def test_the_record_says_why_other_shapes_and_dtypes_get_the_usual_code(device, dtype):
    x, weight = tensors(device, dtype, (17, 64), (32, 64))
    for args, reason in (
        ((x, weight), "at most 16 rows"),
        ((x.float(), weight.float()), "at most 16 rows"),
        ((x[:2].float(), weight.float()), "not torch.float32"),
    ):
        with decisions.collect() as records, warnings.catch_warnings():
            warnings.simplefilter("error", TuningWarning)
            torch.compile(lambda x, w: F.linear(x, w), mode=MODE, dynamic=False)(*args)
        (record,) = (record for record in records if record["kind"] == "tuning")
        assert record["winner"] == "the op itself" and reason in decisions.describe(
            record
        )


def test_on_the_cpu_the_record_blames_the_device_and_not_the_dtype():
    x, weight = tensors("cpu", torch.float32, (2, 64), (32, 64))
    with decisions.collect() as records:
        result = torch.compile(lambda x, w: F.linear(x, w), mode=MODE)(x, weight)
    torch.testing.assert_close(result, F.linear(x, weight))
    (record,) = (record for record in records if record["kind"] == "tuning")
    assert "not on this cpu device" in decisions.describe(record)


@wherever_kernels_run
def test_shape_padding_does_not_hide_a_matmul(device, dtype):
    x, weight = tensors(device, dtype, (3, 64), (37, 64))
    with (
        mock.patch.object(pad_mm, "can_pad", lambda *_: True),
        config.patch(force_shape_pad=True),
    ):
        (used,) = compare(
            lambda x, w: F.linear(F.rms_norm(x, [64]), w).relu(), x, weight
        )
    assert "norm" in used and "relu" in used


@wherever_kernels_run
def test_only_the_autotune_modes_have_the_builtins(device, dtype):
    x, weight = tensors(device, dtype, (2, 64), (32, 64))
    assert compare(lambda x, w: F.linear(x, w), x, weight)
    with decisions.collect() as records:
        torch.compile(lambda x, w: F.linear(x, w), mode="regional")(x, weight)
    assert not records


@wherever_kernels_run
@pytest.mark.filterwarnings("error::torch._inductor.op_tuning.errors.TuningWarning")
@pytest.mark.parametrize(
    ("broken", "error", "verdict"),
    [
        ("kernel.fused.skinny_linear.launch", OSError, "raises"),
        ("op_tuning.measuring.make_inputs", torch.OutOfMemoryError, "out of memory"),
        ("op_tuning.timing.probes.cold_turns", torch.OutOfMemoryError, "out of memory"),
    ],
)
def test_a_builtin_that_fails_is_dropped_quietly(device, dtype, broken, error, verdict):
    x, weight = tensors(device, dtype, (2, 64), (32, 64))
    with (
        config.patch({"test_configs.force_custom_op_decomposition": None}),
        mock.patch(f"torch._inductor.{broken}", side_effect=error("no")),
        decisions.collect() as records,
    ):
        assert compare(lambda x, w: F.linear(x, w), x, weight) == []
    (record,) = (record for record in records if record["kind"] == "tuning")
    assert record["candidates"][0]["verdict"] == verdict


@gpu
@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.bfloat16), (4, torch.float16)])
def test_tuning_keeps_every_candidate_and_the_error_stays_low_for_100_tokens(
    batch, dtype
):
    model = make_model("qwen3", "cuda", dtype, hidden_size=256, **GROUPED)
    with config.patch({"test_configs.force_custom_op_decomposition": None}):
        records = check_decoding(model, batch, steps=100, length=1024)
    rows = [row for r in records if r["kind"] == "tuning" for row in r["candidates"]]
    assert {row["verdict"] for row in rows} == {"passed"}
    assert {record["name"] for record in kernels(records)} == {
        "skinny_linear",
        "decode_attention",
    }


@wherever_kernels_run
def test_no_inputs_are_made_where_there_is_no_room_to_check(device, dtype):
    x, weight = tensors(device, dtype, (2, 64), (32, 64))
    with (
        config.patch({"test_configs.force_custom_op_decomposition": None}),
        mock.patch(
            "torch._inductor.op_tuning.check.shrinking._free_bytes", lambda _: 4096
        ),
        mock.patch("torch._inductor.op_tuning.measuring.make_inputs") as make_inputs,
    ):
        assert compare(lambda x, w: F.linear(x, w), x, weight) == []
    assert not make_inputs.called


@gpu
def test_a_sliding_cache_is_recorded_once():
    from torch._inductor.cudagraph_partition.recording import Recording

    model = make_model(
        "gemma3_text", "cuda", torch.bfloat16, sliding_window=64, **GROUPED
    )
    with mock.patch.object(
        Recording, "record", autospec=True, side_effect=Recording.record
    ) as spy:
        check_decoding(model, batch=1, steps=20, length=100)
    assert counters["stats"]["unique_graphs"] == spy.call_count == 1


@wherever_kernels_run
def test_every_process_looks_for_the_same_stored_results(device, dtype, tmp_path):
    script = f"""
        import runpy, torch
        from torch._inductor.op_tuning import choosing, tuner
        test = runpy.run_path({__file__!r})
        tuner.choose = lambda *args: print(choosing.key_of(*args)) or choosing.choose(*args)
        torch._inductor.config.test_configs.force_custom_op_decomposition = True
        torch.set_grad_enabled(False)
        model = test["make_model"]("qwen3", "{device}", {dtype}, **test["FAMILIES"]["qwen3"][0])
        test["check_decoding"](model, batch=1, steps=1)
    """
    first, second = (
        run_script(
            tmp_path, script, PYTHONHASHSEED=seed, TORCHINDUCTOR_FX_GRAPH_CACHE="0"
        )
        for seed in "12"
    )
    assert first == second and "decode_attention" in first and "skinny_linear" in first


@gpu
def test_a_second_process_loads_the_graph_and_a_third_tunes_nothing(tmp_path):
    script = """
        import torch
        from torch._inductor import decisions
        x, w = (torch.randn(n, 512, device="cuda", dtype=torch.bfloat16) for n in (1, 512))
        fn = lambda x, w: torch.relu(torch.rms_norm(x, [512]) @ w.t()) + x
        with decisions.collect() as records:
            got = torch.compile(fn, mode="regional-autotune")(x, w)
        torch.testing.assert_close(got, fn(x, w), atol=0.5, rtol=0.05)
        hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
        print(records[0]["basis"].split(",")[0], records[0]["winner"].split(",")[0], hits)
    """
    assert run_script(tmp_path, script) == "tuned skinny_linear 0"
    assert run_script(tmp_path, script) == "tuned skinny_linear 1"
    assert (
        run_script(tmp_path, script, TORCHINDUCTOR_FX_GRAPH_CACHE="0")
        == "stored skinny_linear 0"
    )

"""The built-in kernels in an AOTInductor package, which runs without Python."""

import contextlib
import copy
import os
import types
from pathlib import Path
from unittest import mock

import pytest
import transformers
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import torch
import torch.nn.functional as F
from torch._inductor import decisions, list_mode_options
from torch._inductor.fusion import declaration, registry
from torch._inductor.kernel import fused
from torch._inductor.kernel.fused import launching
from torch.testing._internal.compile_controls import (  # noqa: F401
    candidates_win,
    gpu,
    isolated,
    run_script,
    run_under_interpreter,
    wherever_kernels_run,
)
from torch.testing._internal.fused_kernels import run_with_kernels
from torch.testing._internal.triton_on_cpu import triton_on_cpu


fused.declare_all()
OPTIONS = list_mode_options("regional-autotune-no-cudagraphs")
each_example = pytest.mark.parametrize(
    ("name", "example"),
    [
        pytest.param(name, example, id=f"{name}{index}")
        for name, x in registry.builtins.items()
        for index, example in enumerate(x.kernel.examples)
        if x.ops
    ],
)


@contextlib.contextmanager
def as_in_a_package():
    packaging = types.SimpleNamespace(aot_compilation=True)
    with (
        mock.patch.object(launching, "V", packaging),
        mock.patch.object(declaration, "V", packaging),
    ):
        yield


def test_under_the_interpreter():
    run_under_interpreter(__file__)


@wherever_kernels_run
@each_example
def test_a_flat_launch_matches_eager(device, dtype, name, example):
    args = example.arguments(device, dtype)
    own = [x.clone() for x in args]
    with as_in_a_package(), mock.patch("torch.library.wrap_triton") as wrap:
        wrap.side_effect = lambda kernel: kernel
        result, launched, _ = run_with_kernels(example.function, *own)
    assert wrap.call_count >= len(launched) > 0
    expected = example.function(*args)
    torch.testing.assert_close((result, own), (expected, args), atol=2e-2, rtol=2e-2)


@each_example
def test_inductor_builds_the_launches_and_copies_no_operand(name, example, monkeypatch):
    for module in fused.skinny_linear, fused.decode_attention, fused.mixture_of_experts:
        monkeypatch.setattr(module, "runs_on", lambda *_: True)
    options = OPTIONS | {"test_configs.force_custom_op_decomposition": True}
    traced = torch._dynamo.dont_skip_tracing(example.function)
    compiled = torch.compile(lambda *x: traced(*x), options=options, fullgraph=True)
    with as_in_a_package(), triton_on_cpu() as launches, decisions.collect() as records:
        compiled(*example.arguments("cpu", torch.bfloat16))
    assert any(x.get("winner", "").startswith(name) for x in records), records
    ours = [x for x in launches if "constant(" in x.fn.src]
    assert ours and not any("clone" in x.fn.__name__ for x in launches)
    for kernel in ours:
        meta = kernel.triton_meta
        source = ASTSource(
            kernel.fn, meta["signature"], meta["constants"], *meta["configs"]
        )
        assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


LOADING = """
import sys, torch

inputs, expected = torch.load(sys.argv[2])
loaded = torch._inductor.aoti_load_package(sys.argv[1])
with torch.profiler.profile() as profile:
    result = loaded(*inputs)
    torch.cuda.synchronize()
torch.testing.assert_close((result, inputs), expected, atol=2e-2, rtol=2e-2)
assert "torch._inductor.kernel.fused" not in sys.modules
print(*{x.name for x in profile.events()})
"""


def packaged(function, args, tmp_path, **exporting):
    """Returns the package's path, and the names of the winners."""
    wrap = type("Model", (torch.nn.Module,), {"forward": lambda _, *x: function(*x)})
    model = function if isinstance(function, torch.nn.Module) else wrap()
    with torch.no_grad(), candidates_win(), decisions.collect() as records:
        path = torch._inductor.aoti_compile_and_package(
            torch.export.export(model, tuple(x.clone() for x in args), **exporting),
            package_path=str(tmp_path / "model.pt2"),
            inductor_configs=dict(OPTIONS),
        )
    return path, [x["winner"] for x in records if x["kind"] == "tuning"]


@wherever_kernels_run
def test_a_package_with_a_modes_options_matches_eager(device, dtype, tmp_path):
    def project(x, weight, y):
        # Export puts a check before each cast, and marks what a GELU is decomposed into.
        y = y.float()
        y = (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(dtype)
        return F.linear(x, weight), F.gelu(y @ weight.t())

    args = [torch.randn(n, 64, device=device, dtype=dtype) / 4 for n in (1, 32, 1)]
    with decisions.collect() as records:
        path, winners = packaged(project, args, tmp_path)
    whole = "norm='rms', eps=1e-06, activation='gelu'"
    assert any(whole in decisions.describe(x) for x in records)
    results, expected = torch._inductor.aoti_load_package(path)(*args), project(*args)
    torch.testing.assert_close(results[0], expected[0])
    torch.testing.assert_close(results[1], expected[1], atol=1e-2, rtol=1e-2)
    # A package cannot hold Triton's interpreter.
    assert [x.startswith("skinny_linear") for x in winners] == [device == "cuda"] * 2


@gpu
@each_example
def test_a_new_process_runs_the_kernel_from_the_package(name, example, tmp_path):
    args = example.arguments("cuda", torch.bfloat16)
    path, winners = packaged(example.function, args, tmp_path)
    assert any(x.startswith(name) for x in winners)
    own = [x.clone() for x in args]
    torch.save((args, (example.function(*own), own)), case := tmp_path / "case")
    # Without the patched torch on its path, the process gets the installed one.
    folders = os.getenv("PYTHONPATH", "").split(os.pathsep)
    others = [x for x in folders if Path(x) != Path(torch.__file__).parents[1]]
    launched = run_script(
        tmp_path, LOADING, path, str(case), PYTHONPATH=os.pathsep.join(others)
    )
    assert {"mixture_of_experts": "by_experts"}.get(name, name) in launched


class Decoder(torch.nn.Module):
    """A step of a model, with a cache in its buffers."""

    def __init__(self, model, prompt):
        super().__init__()
        self.model = model
        self.cache = transformers.StaticCache(model.config, max_cache_len=64)
        model(prompt, past_key_values=self.cache)
        names = "keys", "values", "cumulative_length"
        self.places = [(layer, x) for layer in self.cache.layers for x in names]
        for index, place in enumerate(self.places):
            self.register_buffer(f"cache{index}", getattr(*place))

    def forward(self, token):
        for place, buffer in zip(self.places, self.buffers(False), strict=True):
            setattr(*place, buffer)
        return self.model(token, past_key_values=self.cache).logits


@gpu
@pytest.mark.parametrize("family", ["qwen3", "gpt_neox"])
@torch.no_grad()
def test_a_models_package_fills_its_cache_from_step_to_step(family, tmp_path):
    config = transformers.AutoConfig.for_model(
        family, hidden_size=128, intermediate_size=256, num_hidden_layers=2, vocab_size=256,
        num_attention_heads=4, num_key_value_heads=2, head_dim=32, initializer_range=0.1,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompt, *tokens = torch.randint(256, (1, 7), device="cuda").split([3, *[1] * 4], 1)
    decoder = Decoder(model.eval().to("cuda"), prompt)
    path, winners = packaged(copy.deepcopy(decoder), tokens[:1], tmp_path)
    assert {x.split(",")[0] for x in winners} == {"skinny_linear", "decode_attention"}
    loaded = torch._inductor.aoti_load_package(path)
    for token in tokens:
        result, expected = loaded(token.clone()), decoder(token)
        assert (result - expected).norm() < 0.05 * expected.norm()


@gpu
@pytest.mark.parametrize("most", [16, None])
def test_a_dynamic_batch_gets_the_kernel_only_if_it_is_bounded(most, tmp_path):
    def inputs(rows):
        return [torch.randn(n, 64, device="cuda").bfloat16() / 4 for n in (rows, 32)]

    def project(x, weight):
        return F.linear(x, weight).softmax(0)

    sizes = [({0: torch.export.Dim("rows", max=most)}, None)]
    path, winners = packaged(project, inputs(4), tmp_path, dynamic_shapes=sizes)
    assert any(x.startswith("skinny_linear") for x in winners) == bool(most)
    for args in map(inputs, (1, 3, most or 100)):
        result = torch._inductor.aoti_load_package(path)(*args)
        torch.testing.assert_close(result, project(*args), atol=2e-2, rtol=2e-2)


@wherever_kernels_run
def test_without_guards_an_unbounded_batch_gets_no_kernel(device, dtype):
    x, weight = (torch.randn(n, 64, device=device, dtype=dtype) / 4 for n in (4, 32))
    torch._dynamo.maybe_mark_dynamic(x, 0)
    options = OPTIONS | {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
    with decisions.collect() as records:
        torch.compile(lambda x: x @ weight.t(), options=options)(x)
    assert any("at most 16 rows" in decisions.describe(x) for x in records)

"""Results that a release exported must import, and serve the same program, in every later one.

``tuning-v1.json`` is what this file wrote when it was run as a script at 057f97c, under Python
3.11. ``tuning-builtins-v1.json`` is what its programs for the built-in kernels wrote at ec53a12,
with ``TRITON_INTERPRET=1``, and ``tuning-backward-v1.json`` what ``tune_with_backward`` and
``gelu_mlp`` wrote there. Their times are made up, so that the candidates win. Neither the files nor
the ops, candidates and programs below may change.
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import config, decisions
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
)
from torch._inductor.op_tuning import __main__ as command
from torch._inductor.op_tuning import benchmark, measuring
from torch._inductor.op_tuning.candidates import THE_OP
from torch._inductor.op_tuning.store import keys, Store
from torch.testing._internal.compile_controls import (  # noqa: F401
    assert_matches_eager,
    graph_caches,
    IS_INTERPRETED,
    isolated,
    run_under_interpreter,
)


VERSION_1 = Path(__file__).with_name("tuning-v1.json")
BACKWARD = Path(__file__).with_name("tuning-backward-v1.json")
BUILTINS = Path(__file__).with_name("tuning-builtins-v1.json")


@torch.library.custom_op("released::scaled_product", mutates_args=())
def scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return (a[:, :, None] * b).sum(1) * scale


scaled_product.register_fake(lambda a, b, scale: a @ b)


def in_chunks(a, b, scale, chunks):
    return (
        sum(x @ y for x, y in zip(a.chunk(chunks, 1), b.chunk(chunks), strict=True))
        * scale
    )


def unscaled(a, b, scale):
    return a @ b


def tune_custom_op():
    configs = [CustomOpConfig(in_chunks, chunks=n) for n in (1, 2)] + [
        CustomOpConfig(unscaled)
    ]
    register_custom_op_autotuning(scaled_product, configs)
    return lambda a, b: scaled_product(a, b, 0.5)


def tune_aten_op():
    configs = [CustomOpConfig(lambda a, b: (a[:, :, None] * b).sum(1))]
    register_custom_op_autotuning(
        torch.ops.aten.mm.default, configs, rtol=1e-3, atol=1e-3
    )
    return lambda a, b: a @ b


@contextlib.contextmanager
def on_the_original_machine():
    with contextlib.ExitStack() as stack:
        for module in (command, keys):
            stack.enter_context(
                mock.patch.object(module, "device_name", lambda _: "x86-64 CPU")
            )
            stack.enter_context(
                mock.patch.object(
                    module, "versions", lambda _: "torch 2.11.0, python 3.11"
                )
            )
        yield


def tuning_command(*args):
    with mock.patch.object(sys, "argv", ["tuning", *map(str, args)]):
        assert command.main() == 0


def served(register):
    fn, inputs = register(), (torch.randn(32, 64), torch.randn(64, 48))
    with decisions.collect() as records:
        got = torch.compile(fn, fullgraph=True, dynamic=False)(*inputs)
    torch.testing.assert_close(got, fn(*inputs), rtol=1e-4, atol=1e-4)
    (record,) = records
    return record


_same_versions = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11) or not torch.__version__.startswith("2.11."),
    reason="this key holds Python 3.11's bytecode, and torch 2.11's decompositions",
)


@pytest.mark.parametrize(
    "register", [tune_aten_op, pytest.param(tune_custom_op, marks=_same_versions)]
)
def test_version_1_imports_and_serves_without_tuning(register):
    with on_the_original_machine(), config.patch(custom_op_tuning_stored_only=True):
        tuning_command("import", VERSION_1)
        record = served(register)
    results = json.loads(VERSION_1.read_text())["results"]
    (stored,) = (result for result in results if result["op"] == record["op"])
    assert record["basis"].startswith("stored")
    assert (record["winner"], record["candidates"]) == (
        stored["winner"],
        stored["candidates"],
    )


def test_version_1_is_exported_whole(tmp_path):
    with on_the_original_machine():
        tuning_command("import", VERSION_1)
        tuning_command("export", tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(
        VERSION_1.read_text()
    )


def halves(*shapes):
    return [torch.randn(shape, dtype=torch.float16) / 4 for shape in shapes]


def mlp():
    def fn(x, scale, gate, up, down):
        normed = F.rms_norm(x, [64], scale, 1e-6)
        return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)

    return fn, halves((2, 64), (64,), (96, 64), (96, 64), (64, 96))


def attention():
    def fn(query, key, value, keys, values, position, mask):
        keys.index_copy_(2, position, key)
        values.index_copy_(2, position, value)
        return F.scaled_dot_product_attention(query, keys, values, mask)

    tokens, caches = [(1, 2, 1, 32)] * 3, [(1, 2, 24, 32)] * 2
    return fn, [*halves(*tokens, *caches), torch.tensor([9]), *halves((1, 1, 1, 24))]


def loss():
    def fn(x, weight, targets):
        return F.cross_entropy(F.linear(x, weight), targets)

    x, weight = (torch.randn(n, 16, requires_grad=True) for n in (48, 200))
    return fn, [x, weight, torch.randint(200, (48,))]


def run(program):
    """Compares the program with eager, and returns the records of its benchmarks."""
    fn, inputs = program()
    with decisions.collect() as records:
        assert_matches_eager(
            fn, *inputs, mode="regional-autotune-no-cudagraphs", dynamic=False, tol=2e-2
        )
    return [r for r in records if r["kind"] == "tuning" and "timed by" in r["basis"]]


def gelu_mlp():
    def fn(x, up, down):
        return F.linear(F.gelu(F.linear(x, up)), down)

    return fn, halves((2, 64), (96, 64), (64, 96))


def tune_with_backward():
    def gated(x, y):
        return x.sigmoid() * x * y

    configs = [CustomOpConfig(lambda x, y: F.silu(x) * y)]
    inputs = [torch.randn(8, 16, requires_grad=True) for _ in range(2)]
    with torch.compiler.register_pattern_autotuning(gated, inputs, configs):
        return run(lambda: (gated, inputs))


def kernels_win():
    def race(samplers, ranks=None):
        return {name: 2e-5 if name == THE_OP else 1e-5 for name in samplers}

    return mock.patch.object(benchmark, "race", race)


def test_results_of_builtins_import_show_and_export_whole(tmp_path, capsys):
    with on_the_original_machine():
        tuning_command("import", BUILTINS)
        tuning_command("show")
        tuning_command("export", tmp_path / "again.json")
    document, shown = json.loads(BUILTINS.read_text()), capsys.readouterr().out
    assert json.loads((tmp_path / "again.json").read_text()) == document
    for result in document["results"]:
        assert f"{result['op']}({result['arguments']})" in shown
        assert all(row["name"] in shown for row in result["candidates"])
    assert {result["winner"].partition(",")[0] for result in document["results"]} == {
        "skinny_linear",
        "decode_attention",
        "chunked_loss",
    }


def test_under_the_interpreter():
    run_under_interpreter(__file__)


def interpreted(test):
    """Marks a test that only ``run_under_interpreter`` collects."""
    test.__test__ = IS_INTERPRETED
    return pytest.mark.parametrize("where", ["cpu-dtype"])(test)


@pytest.fixture
def imported():
    with on_the_original_machine():
        tuning_command("import", BUILTINS)
        yield json.loads(BUILTINS.read_text())["results"]


@contextlib.contextmanager
def nothing_is_timed():
    with (
        config.patch(custom_op_tuning_stored_only=True),
        mock.patch.object(benchmark, "race", side_effect=AssertionError),
    ):
        yield


@interpreted
@pytest.mark.parametrize(("program", "count"), [(mlp, 2), (attention, 1), (loss, 1)])
def test_older_winners_are_checked_again_and_serve(where, program, count, imported):
    spy = mock.patch.object(measuring, "still_passes", wraps=measuring.still_passes)
    with nothing_is_timed(), spy as check:
        records = run(program)
    stored = {(r["op"], r["arguments"]): r["winner"] for r in imported}
    assert len(records) == check.call_count == count
    assert all(r["winner"] == stored[r["op"], r["arguments"]] for r in records)


@interpreted
def test_an_older_winner_serves_though_it_is_no_longer_offered(where, imported):
    from torch._inductor.kernel.fused.decode_attention import DecodeAttention

    others = mock.patch.object(DecodeAttention, "configs", lambda _: [{"block_t": 16}])
    with nothing_is_timed(), others:
        (record,) = run(attention)
    assert "block_t=512" in record["winner"]


@interpreted
def test_an_older_winner_that_fails_now_is_dropped(where, imported):
    from torch._inductor.kernel.fused import decode_attention as kernel

    with nothing_is_timed(), mock.patch.object(kernel, "launch", side_effect=OSError):
        assert run(attention) == []


@interpreted
def test_older_winners_are_otherwise_timed_again_and_kept(where, imported):
    with graph_caches():
        with nothing_is_timed():
            run(attention)
        torch.compiler.reset()
        with kernels_win():
            (record,) = run(attention)
    assert record["basis"].startswith("tuned")
    assert len(Store.current().all()) == len(imported) + 1


@interpreted
def test_winners_serve_after_our_part_of_their_traces_has_changed(where):
    with on_the_original_machine(), nothing_is_timed():
        tuning_command("import", BACKWARD)
        records = [*tune_with_backward(), *run(gelu_mlp)]
    assert len(records) == 3
    assert all(
        r["winner"] != THE_OP and r["basis"].startswith("stored") for r in records
    )


if __name__ == "__main__":
    with on_the_original_machine():
        if IS_INTERPRETED:
            with kernels_win():
                for program in mlp, attention, loss:
                    run(program)
        else:
            served(tune_custom_op)
            served(tune_aten_op)
        tuning_command("export", BUILTINS if IS_INTERPRETED else VERSION_1)

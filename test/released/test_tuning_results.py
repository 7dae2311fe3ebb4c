"""Results that a release exported must import, and serve the same program, in every later one.

``tuning-v1.json`` is what this file wrote when it was run as a script at 057f97c, under Python
3.11. Neither the file nor the ops and candidates below may change.
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest

import torch
from torch import Tensor
from torch._inductor import config, decisions
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
)
from torch._inductor.op_tuning import __main__ as command
from torch._inductor.op_tuning import tuner
from torch.testing._internal.compile_controls import isolated  # noqa: F401


VERSION_1 = Path(__file__).with_name("tuning-v1.json")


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
        for module in (command, tuner):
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


if __name__ == "__main__":
    with on_the_original_machine():
        served(tune_custom_op)
        served(tune_aten_op)
        tuning_command("export", VERSION_1)

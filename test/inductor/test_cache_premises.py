"""A cached graph is served exactly when rules, candidates and winners would give it again."""

import contextlib
import dataclasses
import os
import threading
import time

import pytest

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._inductor import config, decisions
from torch._inductor.kernel.custom_op import (
    CustomOpConfig,
    register_custom_op_autotuning,
)
from torch._inductor.op_tuning.errors import TuningWarning
from torch._inductor.op_tuning.store import kernels, Store
from torch._inductor.scheduler import register_should_partition_rule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.compile_controls import (
    define_op,
    graph_caches,
    isolated,  # noqa: F401
    partitioned_on_cpu,
    run_script,
)


@pytest.fixture(autouse=True)
def caches(isolated):  # noqa: F811
    with graph_caches():
        yield


def setting(name="".join(["SET", "TING"])):
    return int(os.environ[name])


def start(fn, x, value, monkeypatch, **options):
    """Compile as a new process would. Return the result, and whether it came from the cache."""
    monkeypatch.setenv("SETTING", str(value))
    torch.compiler.reset()
    counters.clear()
    result = torch.compile(lambda x: fn(x), **options)(x)
    return result, counters["inductor"]["fxgraph_cache_hit"] > 0


def scaled(x: Tensor) -> Tensor:
    return x * setting()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "candidate", [None, lambda x: setting() * x], ids=["body", "candidate"]
)
def test_what_a_candidate_reads_in_any_way_is_noticed(candidate, dynamic, monkeypatch):
    op, x = define_op(scaled), torch.ones(4)
    register_custom_op_autotuning(
        op, [CustomOpConfig(candidate)], include_fallback=False
    )
    for value, is_cached in ((1, False), (2, False), (1, True), (2, True)):
        result, was_cached = start(op, x, value, monkeypatch, dynamic=dynamic)
        assert (result[0], was_cached) == (value, is_cached)


def test_a_rule_is_asked_again_and_so_are_its_limits_on_sizes(monkeypatch):
    op, lock = define_op(scaled), threading.Lock()
    register_should_partition_rule(
        op, lambda x: not lock.locked() and x.shape[0] > setting()
    )
    seen = []
    for limit in (4, 8, 32, 8):
        with partitioned_on_cpu() as partitions:

            def fn(x):
                return op(x.sin()).cos()

            _, was_cached = start(fn, torch.ones(16), limit, monkeypatch, dynamic=True)
        seen.append((len(partitions.runs), was_cached))
    assert seen == [(2, False), (2, False), (1, False), (2, True)]


def test_an_artifact_loads_after_its_rule_is_removed(monkeypatch, tmp_path):
    monkeypatch.setenv("SETTING", "2")
    op, x = define_op(scaled), torch.ones(4)
    gm = make_fx(lambda x: (op(x.sin()),))(x)
    with register_should_partition_rule(op, lambda x: True), partitioned_on_cpu():
        compiled = torch._inductor.standalone_compile(
            gm, [x], dynamic_shapes="from_example_inputs"
        )
        compiled.save(path=str(tmp_path / "graph"))
    loaded = torch._inductor.CompiledArtifact.load(path=str(tmp_path / "graph"))
    torch.testing.assert_close(loaded(x)[0], x.sin() * 2)


def test_a_regions_function_that_may_read_anything_is_not_cached(monkeypatch):
    options = NestedCompileRegionOptions(
        decompositions={torch.ops.aten.sin.default: scaled}
    )
    block = torch.compiler.nested_compile_region(
        lambda x: x.sin(), backend_options=options
    )
    assert [start(block, torch.ones(4), n, monkeypatch)[0][0] for n in (1, 2)] == [1, 2]


def test_a_winner_is_checked_again_if_no_trace_shows_the_op(monkeypatch):
    def hidden(x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy() * setting())

    op = define_op(hidden, fake=torch.empty_like)
    register_custom_op_autotuning(
        op, [CustomOpConfig(lambda x: x * 1)], min_speedup_threshold=0
    )
    with (
        config.patch(fx_graph_cache=False),
        pytest.warns(UserWarning, match="drops <lambda>"),
    ):
        assert [start(op, torch.ones(4), n, monkeypatch)[0][0] for n in (1, 2)] == [
            1,
            2,
        ]


def test_a_cached_graph_fills_an_empty_store_and_yields_to_its_changes(
    monkeypatch, tmp_path
):
    op = define_op(scaled)
    register_custom_op_autotuning(op, [CustomOpConfig()], min_speedup_threshold=0)

    def winner():
        with decisions.collect() as records:
            _, was_cached = start(op, torch.ones(4), 2, monkeypatch)
        return records[0]["winner"], was_cached

    first, _ = winner()
    (result,) = Store.current().all()
    monkeypatch.setenv("TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR", str(tmp_path / "other"))
    assert winner() == (first, True) and Store.current().all() == [result]
    (other,) = {row.name for row in result.candidates} - {first}
    Store.current().merge([dataclasses.replace(result, winner=other)])
    assert winner() == (other, False)
    Store.current().clear()
    assert not winner()[1]


def test_stored_only_serves_a_first_request_of_another_size(monkeypatch):
    op = define_op(scaled)
    register_custom_op_autotuning(op, [CustomOpConfig()], include_fallback=False)
    with config.patch(fx_graph_cache=False):
        start(op, torch.ones(8), 2, monkeypatch, dynamic=True)
        with config.patch(custom_op_tuning_stored_only=True):
            assert (
                start(op, torch.ones(999), 2, monkeypatch, dynamic=True)[0].sum()
                == 1998
            )


DEPLOY = """
import pathlib, sys, torch
from torch._dynamo.utils import counters
from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning
from torch._inductor.op_tuning import __main__ as command, timing

def tuning(*args):
    sys.argv = ["tuning", *map(str, args)]
    assert command.main() == 0

def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2

here, steps = pathlib.Path(__file__).parent, sys.argv[1:]
op = torch.library.custom_op("deploy::double", double, mutates_args=())
op.register_fake(double)
register_custom_op_autotuning(op, [CustomOpConfig(lambda x, by: x + x, by=object())])
for step in steps:
    timing.race = None
    if step == "results":
        tuning("import", here / "tuning.json")
    else:
        torch.compiler.load_cache_artifacts((here / "artifacts").read_bytes())
x = torch.ones(100 if steps else 8)
assert torch.compile(lambda x: op(x), dynamic=True)(x).sum() == 2 * len(x)
if not steps:
    (here / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    tuning("export", here / "tuning.json")
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_one_build_serves_elsewhere_with_its_files_loaded_in_either_order(tmp_path):
    def hits(*steps):
        home = tmp_path / "-".join(["machine", *steps])
        environment = {
            "TORCHINDUCTOR_CACHE_DIR": str(home / "cache"),
            "TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR": str(home / "store"),
            "TORCHINDUCTOR_CUSTOM_OP_TUNING_STORED_ONLY": str(int(bool(steps))),
        }
        return run_script(tmp_path, DEPLOY, *steps, **environment)[-1]

    assert [hits(), hits("results", "artifacts"), hits("artifacts", "results")] == [
        "0",
        "1",
        "1",
    ]


def slowly_negated(x: Tensor) -> Tensor:
    time.sleep(0.01)
    return -x


@pytest.fixture
def library():
    with torch.library._scoped_library("premises", "FRAGMENT") as library:
        for name in "outer", "inner":
            library.define(f"{name}(Tensor x) -> Tensor")
            torch.library.register_fake(
                f"premises::{name}", torch.empty_like, lib=library
            )
        yield library


@contextlib.contextmanager
def release(kernel):
    with torch.library._scoped_library("premises", "FRAGMENT") as package:
        package.impl("inner", kernel, "CPU")
        yield


@pytest.mark.parametrize("change", ["code", "nested", "data"])
def test_a_winner_is_checked_again_after_its_opaque_kernel_changes(
    change, library, monkeypatch
):
    op, x = define_op(slowly_negated, fake=torch.empty_like), torch.ones(4)
    library.impl("outer", lambda x: torch.ops.premises.inner(x), "CPU")
    called = getattr(torch.ops.premises, "outer" if change == "nested" else "inner")
    register_custom_op_autotuning(op, [CustomOpConfig(lambda x: called(x))])
    settings = {"factor": -1}

    def kernel(x):
        return x * settings["factor"]

    with release(kernel):
        for is_cached in False, True:
            result, was_cached = start(op, x, 0, monkeypatch)
            assert (result[0], was_cached) == (-1, is_cached)
    assert [result.winner for result in Store.current().all()] == ["<lambda>"]
    if change == "data":
        settings["factor"] = 2
    with release(kernel if change == "data" else lambda x: x * 2):
        with pytest.warns(TuningWarning, match="drops <lambda>"):
            result, was_cached = start(op, x, 0, monkeypatch)
    assert (result[0], was_cached) == (-1, False)


def test_a_native_kernel_is_known_by_its_library(library, tmp_path, monkeypatch):
    op, digests = torch.ops.premises.inner.default, []
    dump = "CPU: registered at /build/bindings.cpp:7 :: (Tensor _0) -> Tensor _0"
    monkeypatch.setattr(torch._C, "_dispatch_dump", lambda name: dump)
    for index, version in enumerate("112"):
        own, other = tmp_path / f"own{index}.so", tmp_path / f"other{index}.so"
        own.write_text(f"/build/bindings.cpp {version}")
        other.write_text(str(index))
        monkeypatch.setattr(torch.ops, "loaded_libraries", {str(own), str(other)})
        digests.append(kernels.digest(op, torch.device("cpu")))
    assert digests[0] == digests[1] != digests[2]

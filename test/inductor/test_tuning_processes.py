"""Results carry over to another process, and ranks choose alike."""

import sys

import pytest

from torch._inductor.op_tuning import __main__ as command
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
    run_script,
)


@pytest.fixture
def tuning(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["tuning", *map(str, args)])
        return command.main(), "".join(capsys.readouterr())

    return run


def test_tune_once_and_deploy_in_another_process(tmp_path, tuning, monkeypatch):
    source = """
        import torch
        from torch._inductor import decisions
        from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning
        from torch.testing._internal.compile_controls import define_op

        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        op = define_op(double)
        register_custom_op_autotuning(op, [CustomOpConfig(lambda x: x + x)])
        with decisions.collect() as records:
            torch.compile(lambda x: op(x))(torch.ones(4))
        print(records[0]["basis"].partition(",")[0])
    """
    assert run_script(tmp_path, source, PYTHONHASHSEED="1") == "tuned"
    tuning("export", tmp_path / "results.json")
    monkeypatch.setenv("TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR", str(tmp_path / "deployed"))
    tuning("import", tmp_path / "results.json")
    deployed = {
        "TORCHINDUCTOR_CUSTOM_OP_TUNING_STORED_ONLY": "1",
        "PYTHONHASHSEED": "2",
    }
    deployed["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
    assert run_script(tmp_path, source, **deployed) == "stored"


def test_two_ranks_choose_alike_and_a_failure_on_one_hangs_nobody(tmp_path):
    source = """
        import datetime, os, sys, time, torch
        import torch.distributed as dist
        from torch._inductor import decisions
        from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning
        from torch.testing._internal.compile_controls import define_op

        def total(x: torch.Tensor) -> torch.Tensor:
            c10d = torch.ops._c10d_functional
            return c10d.wait_tensor(c10d.all_reduce(x, "sum", dist.group.WORLD.group_name))

        def local(x: torch.Tensor, delays: list[float]) -> torch.Tensor:
            time.sleep(delays[dist.get_rank()])  # raises if negative
            return x.clone()

        def main(rank, directory):
            os.environ["TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR"] = f"{directory}/rank{rank}"
            dist.init_process_group(
                "gloo", f"file://{directory}/meet", datetime.timedelta(seconds=120), 2, rank
            )
            op = define_op(total, fake=torch.empty_like)
            before = define_op(local, fake=lambda x, delays: torch.empty_like(x))
            candidates = {
                "untraceable": lambda x: total(x if rank else x.numpy()),
                "raises": lambda x: total(before(x, [0.0, -1.0])),
                "wrong": lambda x: total(x) + rank,
                "lopsided": lambda x: before(total(x), [0.0, 0.1]),
                "even": lambda x: before(total(x), [0.02, 0.02]),
            }
            for name, fn in candidates.items():
                fn.__name__ = name
            configs = list(map(CustomOpConfig, candidates.values()))
            register_custom_op_autotuning(op, configs, include_fallback=False)
            lines = []
            for _ in range(2):
                torch.compiler.reset()
                with decisions.collect() as records:
                    y = torch.compile(lambda x: op(x) + 1)(torch.full((4,), rank + 1.0))
                verdicts = [row["verdict"] for row in records[0]["candidates"][:3]]
                lines.append(f"{y[0]} {records[0]['winner']} {verdicts}")
                if rank:  # one rank has the result stored, and the other has not
                    os.environ["TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR"] += "-empty"
            os.write(1, "".join(line + "\\n" for line in lines).encode())
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
    """
    output = run_script(tmp_path, source, str(tmp_path), GLOO_SOCKET_IFNAME="lo")
    lines = [line for line in output.splitlines() if not line.startswith("[Gloo]")]
    assert lines == ["4.0 even ['cannot be traced', 'raises', 'wrong']"] * 4

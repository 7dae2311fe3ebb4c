import json
import os
import signal
import subprocess
import sys

import pytest


# Writes a record as torch does.
PUBLISH = """
import json, os
record = dict(kind="traces", name="Layer", calls=2, traced=1, causes=[], text="region Layer")
with open(f"{os.environ['TORCHINDUCTOR_DECISIONS_DIR']}/{os.getpid()}.jsonl", "a") as file:
    print(json.dumps(record), file=file)
"""

RANKS = """
import torch
block = torch.compiler.nested_compile_region(lambda x: x.sin())
torch.compile(lambda x: block(block(x)), backend="eager")(torch.ones(4))
"""


def test_a_program_that_compiles_nothing_is_told_so(sandbox):
    assert "Nothing was compiled" in sandbox.install().output(
        "explain", "--", "-c", "pass"
    )
    assert "needs a program" in sandbox.refusal("explain")


@pytest.mark.parametrize(
    "own", [[], ["--json", "a"], ["--json=a", "--html", "b"], ["--"]]
)
@pytest.mark.parametrize("program", [["-m", "shows"], ["-u", "-mshows"], ["shows.py"]])
def test_a_program_is_named_as_for_python_and_keeps_its_arguments(
    sandbox, own, program
):
    sandbox.install().write(
        sandbox.root, {"shows.py": "import sys; print(sys.argv[1:])"}
    )
    output = sandbox.output("explain", *own, *program, "--json", "--", "-h")
    assert output.startswith("['--json', '--', '-h']")


@pytest.mark.parametrize("flag", ["--json", "--html"])
@pytest.mark.parametrize(
    "content", ["print('mine')", '[{"batch": 4}]', "<!doctype html><p>mine"]
)
def test_a_file_of_another_kind_is_kept_and_nothing_runs(sandbox, flag, content):
    sandbox.install().write(sandbox.root, {"serve.py": content})
    done = sandbox.run("explain", flag, "serve.py", "-c", "print('ran')")
    assert (done.returncode, done.stdout) == (
        1,
        "",
    ) and "would overwrite serve.py" in done.stderr
    assert (sandbox.root / "serve.py").read_text() == content


def test_a_report_replaces_only_one_of_its_own_kind(sandbox):
    sandbox.install()
    for program in ("pass", PUBLISH, PUBLISH):
        sandbox.output("explain", "--json", "a", "--html", "b", "-c", program)
    assert len(json.loads((sandbox.root / "a").read_text())) == 1
    assert "would overwrite a" in sandbox.refusal("explain", "--html", "a", "-c", "")
    assert "would overwrite b" in sandbox.refusal("explain", "--json", "b", "-c", "")
    assert "both name c" in sandbox.refusal(
        "explain", "--json", "c", "--html", "./c", "-c", ""
    )
    assert "is a directory" in sandbox.refusal("explain", "--json", ".", "-c", "")


def test_a_file_that_the_program_wrote_is_kept_and_the_text_still_shown(sandbox):
    program = f"{PUBLISH}\nopen('out.json', 'w').write('results')"
    done = sandbox.install().run("explain", "--json", "out.json", "-c", program)
    assert done.returncode == 1 and "region Layer" in done.stdout
    assert (sandbox.root / "out.json").read_text() == "results"


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1]
)
def test_a_signal_reaches_the_program_and_the_report_follows(sandbox, number):
    program = f"""{PUBLISH}
import signal, time
signal.signal({number:d}, signal.SIG_DFL)
print(os.getpid(), flush=True)
time.sleep(60)
"""
    explain = sandbox.install().start("explain", "--html", "out.html", "-c", program)
    pid = int(explain.stdout.readline())
    explain.send_signal(number)
    assert (
        "region Layer" in explain.communicate()[0]
        and explain.returncode == 128 + number
    )
    assert "region Layer" in (sandbox.root / "out.html").read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_one_explain_for_each_rank_writes_a_file_for_each(sandbox):
    sandbox.install()
    for rank in "01":
        assert (
            sandbox.run(
                "explain", "--json", "out.json", "-c", PUBLISH, RANK=rank
            ).returncode
            == 0
        )
    assert {path.name for path in sandbox.root.glob("out*")} == {
        "out.json",
        "out.rank1.json",
    }


def test_the_ranks_of_torchrun_are_reported_together(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch_tiller",
        "explain",
        *torchrun,
        *local,
        "ranks.py",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (
        done.stdout.count("calls 2, traced 1") == 1
        and "in each of 2 processes" in done.stdout
    )


def test_a_worker_that_outlives_the_report_still_compiles(tmp_path):
    (tmp_path / "worker.py").write_text(f"""
import os, time
while os.path.isdir(os.environ["TORCHINDUCTOR_DECISIONS_DIR"]):
    time.sleep(0.1)
{RANKS}
torch.compile(lambda x: block(block(x)).cos(), backend="eager")(torch.ones(4))
print("worker done")
""")
    program = "import subprocess, sys; subprocess.Popen([sys.executable, 'worker.py'])"
    command = [sys.executable, "-m", "torch_tiller", "explain", "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "worker done" in done.stdout, done.stderr
    assert done.stderr.count("decisions are not recorded") == 1

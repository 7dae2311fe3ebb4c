"""Applies the exported commits to stock torch one by one, and checks each.

A commit must be under PyTorch's limit on size, and torch must import after it. A fix
that is marked "alone" must also apply by itself. With --tests, each commit's tests must
pass, and those of a fix must fail without it. That takes as long as the whole suite.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_tiller.base import Base
from torch_tiller.exporting import export, Feature, features
from torch_tiller.git import Repository
from torch_tiller.series import Series
from torch_tiller.tree import Tree


MOST_LINES = 2000
IMPORT = ["-c", "import torch._inductor.compile_fx"]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--import-mode=importlib", "-pno:logging"]
PYTEST += ["--disable-warnings"]


def run(checkout: Path, command: list[str]) -> tuple[int, list[str]]:
    paths = str(checkout), os.environ.get("PYTHONPATH")
    done = subprocess.run(
        [sys.executable, *command],
        cwd=checkout,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        capture_output=True,
        text=True,
    )
    return done.returncode, (done.stderr + done.stdout).splitlines()


def check(name: str, feature: Feature, lines: int, states: list[Path]) -> bool:
    """The first state has the commit. A second one has only its tests."""
    command = [*PYTEST, *feature.tests] if options.tests else IMPORT
    status, output = run(states[0], command) if states else (0, [])
    faults = output[-60:] if status else []
    if lines >= MOST_LINES:
        faults.append(f"It must change fewer than {MOST_LINES} lines.")
    if states[1:] and "passed" in output[-1] and run(states[1], command)[0] != 1:
        faults.append("Its tests do not fail without it.")
    print(f"{name}, {lines} lines", *faults or output[-1:], sep="\n  ", flush=True)
    for state in states:
        shutil.rmtree(state)
    return not faults


def snapshot() -> Path:
    """git replaces files rather than writing to them, so links keep this state."""
    state = Path(tempfile.mkdtemp(dir=root))
    shutil.copytree(repository.path / "torch", state / "torch", True, None, os.link)
    shutil.copytree(repository.path / "test", state / "test")
    return state


def apply_alone(commit: str, keep: bool) -> list[Path]:
    repository.run("checkout", "--quiet", "--detach", "stock")
    repository.run("am", "-k", commit)
    states = [snapshot()] if keep else []
    if keep:
        repository.run("restore", "--source=stock", "torch")
        states.append(snapshot())
    repository.run("checkout", "--quiet", "--force", "series")
    return states


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tests", action="store_true")
parser.add_argument("--jobs", type=int, default=2)
parser.add_argument("only", nargs="*", type=int, help="the commits to check, from 1")
options, base = parser.parse_args(), Base.find()
with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
    root, checks = Path(scratch), []
    repository = Repository(root / "checkout")
    stock = Tree(base, Series(base.release, {}, {})).ensure()
    shutil.copytree(stock, repository.path, True)
    # Leaves bytecode, which every commit's state then shares.
    subprocess.run([sys.executable, *IMPORT], cwd=repository.path, check=True)
    repository.run("init", "--quiet", "--initial-branch=series")
    # Removing a snapshot's links changes these files' ctime, even during git am.
    repository.run("config", "core.trustctime", "false")
    repository.run("add", "--", "*.py")
    repository.run("commit", "--quiet", "--message=stock")
    repository.run("tag", "stock")
    names = export(base, root / "commits")
    listed = features(Series.load(base.release))
    for number, (name, feature) in enumerate(zip(names, listed, strict=True), 1):
        repository.run("am", "-k", commit := str(root / "commits" / name))
        if options.only and number not in options.only:
            continue
        counts = repository.text("show", "--numstat", "--format=").splitlines()
        lines = sum(int(n) for line in counts for n in line.split()[:2])
        if feature.is_alone:
            states = apply_alone(commit, options.tests)
        else:  # without a hook, nothing imports the new files yet
            states = [snapshot()] if options.tests or feature.patches else []
        checks.append(pool.submit(check, name, feature, lines, states))
sys.exit(not all(future.result() for future in checks))

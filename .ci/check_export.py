"""Applies the exported commits to stock torch one by one, and checks each.

A commit must be under PyTorch's limit on size, and torch must import after it. A fix
that is marked "alone" must also apply by itself, and a part with only what it needs. With
--tests, each commit's tests must pass on only that, and those of a fix must fail without it.
That takes as long as the whole suite.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_tiller.base import Base
from torch_tiller.exporting import export, Feature, features, needed_for, parts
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


def check(name: Path, feature: Feature, lines: int, states: list[Path]) -> bool:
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


def without_the_fix() -> Path:
    repository.run("restore", "--source=stock", "torch")
    return snapshot()


def commits() -> Iterator[tuple[Path, Feature]]:
    """Yield each commit once, with the checkout at that commit of its part's own export."""
    listed = list(features(Series.load(base.release)))
    for part in options.parts or parts():
        names = export(base, root / part, part)
        repository.run("checkout", "--quiet", "--force", "--detach", "stock")
        for name, feature in zip(names, needed_for(part, listed), strict=True):
            if feature.is_alone and feature.part == part:
                repository.run("checkout", "--quiet", "--force", "--detach", "stock")
            repository.run("am", "-k", str(root / part / name))
            if feature.part == part:
                yield Path(part, name), feature


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tests", action="store_true")
parser.add_argument("--jobs", type=int, default=2)
parser.add_argument("parts", nargs="*", help="the parts to check")
options, base = parser.parse_args(), Base.find()
with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
    root, checks = Path(scratch), []
    repository = Repository(root / "checkout")
    stock = Tree(base, Series(base.release, {}, {})).ensure()
    shutil.copytree(stock, repository.path, True)
    # Leaves bytecode, which every commit's state then shares.
    subprocess.run([sys.executable, *IMPORT], cwd=repository.path, check=True)
    repository.run("init", "--quiet")
    # Removing a snapshot's links changes these files' ctime, even during git am.
    repository.run("config", "core.trustctime", "false")
    repository.run("add", "--", "*.py")
    repository.run("commit", "--quiet", "--message=stock")
    repository.run("tag", "stock")
    for name, feature in commits():
        counts = repository.text("show", "--numstat", "--format=").splitlines()
        lines = sum(int(n) for line in counts for n in line.split()[:2])
        # Without a hook, nothing imports the new files yet.
        is_hooked = feature.patches and not feature.is_alone
        states = [snapshot()] if options.tests or is_hooked else []
        if options.tests and feature.is_alone:
            states.append(without_the_fix())
        checks.append(pool.submit(check, name, feature, lines, states))
sys.exit(not all(future.result() for future in checks))

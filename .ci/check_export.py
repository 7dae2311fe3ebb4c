"""Applies the exported commits to stock torch one by one, and imports torch after each.

With --tests it runs each commit's tests too, which takes as long as the whole suite.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_tiller.base import Base
from torch_tiller.exporting import export
from torch_tiller.git import Repository
from torch_tiller.series import Series
from torch_tiller.tree import Tree

IMPORT = ["-c", "import torch._inductor.compile_fx"]


def check(commit: Path, checkout: Path, with_tests: bool) -> bool:
    tests = re.findall(r"(?m)^pytest (\S+)$", commit.read_text())
    pytest = ["-m", "pytest", "-q", "--tb=short", "--import-mode=importlib", "-p", "no:logging"]
    command = [*pytest, *tests] if with_tests else IMPORT
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *command],
        cwd=checkout,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    lines = (done.stderr + done.stdout).splitlines()
    print(commit.name, *lines[-40 if done.returncode else -1 :], sep="\n  ", flush=True)
    return done.returncode == 0


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tests", action="store_true")
parser.add_argument("--jobs", type=int, default=2)
options, base = parser.parse_args(), Base.find()
with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
    root, checks = Path(scratch), []
    repository = Repository(root / "checkout")
    shutil.copytree(Tree(base, Series(base.release, {}, {})).ensure(), repository.path, True)
    # Leaves bytecode, which every commit's state then shares.
    subprocess.run([sys.executable, *IMPORT], cwd=repository.path, check=True)
    repository.run("init", "--quiet")
    repository.run("add", "--", "*.py")
    repository.run("commit", "--quiet", "--message=stock")
    for name in export(base, root / "commits"):
        repository.run("am", "-k", str(root / "commits" / name))
        # git replaces files rather than writing to them, so links keep this state.
        state = shutil.copytree(
            repository.path / "torch", root / name / "torch", True, None, os.link
        )
        shutil.copytree(repository.path / "test", root / name / "test")
        checks.append(pool.submit(check, root / "commits" / name, state.parent, options.tests))
    sys.exit(not all(future.result() for future in checks))

"""Runs mypy on our source, inside a patched torch so that it sees the modules it imports."""

import subprocess
import sys
from pathlib import Path

from torch_tiller.tree import Tree


root = Path(__file__).resolve().parents[1]
tree = Tree.for_environment()
mypy = [sys.executable, "-m", "mypy", "--config-file", str(root / "pyproject.toml")]
runs = [
    (
        tree.ensure(),
        ["--follow-imports=silent", "--cache-dir=/dev/null", *tree.series.files],
    ),
    (root / "tools", ["torch_tiller"]),
]
sys.exit(
    max(
        subprocess.run([*mypy, *args], cwd=directory).returncode
        for directory, args in runs
    )
)

"""What the benchmarks share: timing in turns, and running a script on stock torch."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from torch_tiller import switch
from torch_tiller.tree import is_tree

_K = TypeVar("_K")


def hardware() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return f"{device}, torch {torch.__version__}"


def wall_seconds(run: Callable[[], object], calls: int) -> float:
    """A call, over ``calls`` of them back to back."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def in_turns(samplers: Mapping[_K, Callable[[], float]], rounds: int) -> dict[_K, float]:
    """The best of each, sampled in turn so that drift hits all alike."""
    samples = [{key: sample() for key, sample in samplers.items()} for _ in range(rounds)]
    return {key: min(taken[key] for taken in samples) for key in samplers}


def start(*args: str, stock: bool = False, **environment: str) -> subprocess.Popen[str]:
    """Runs this script again, with empty caches. The child answers with ``reply``."""
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if not any(map(is_tree, path)):
        sys.exit(f"Run this with: torch-tiller run {sys.argv[0]}")
    if stock and switch.enabled_by():
        sys.exit("This compares with stock torch. First run: torch-tiller disable")
    cache = tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True)
    settings = {
        "PYTHONPATH": os.pathsep.join(p for p in path if not (stock and is_tree(p))),
        "TORCHINDUCTOR_CACHE_DIR": cache.name,
        "TRITON_CACHE_DIR": f"{cache.name}/triton",
    }
    child = subprocess.Popen(
        [sys.executable, sys.argv[0], *args],
        env={**os.environ, **settings, **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    child.cache = cache  # type: ignore[attr-defined]  # removed when the child is forgotten
    return child


def reply(value: object) -> None:
    print(json.dumps(value), flush=True)


def answer(child: subprocess.Popen[str]) -> Any:
    output = child.communicate()[0]
    if child.returncode:
        sys.exit(f"{child.args!r} failed")
    return json.loads(output.splitlines()[-1])


def wait_for_turn() -> None:
    """Children of ``answers_in_turn`` compile side by side, and then measure one at a time."""
    print("ready", flush=True)
    sys.stdin.read()


def answers_in_turn(children: Sequence[subprocess.Popen[str]]) -> list[Any]:
    for child in children:
        while child.stdout and child.stdout.readline() not in ("ready\n", ""):
            pass
    return [answer(child) for child in children]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)

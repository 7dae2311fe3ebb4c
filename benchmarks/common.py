"""What the benchmarks share: timing in turns, and running a script on stock torch."""

from __future__ import annotations

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, ExitStack, nullcontext
from typing import Any, TypeVar

import torch
from torch_tiller import switch
from torch_tiller.tree import is_tree


_K = TypeVar("_K")
_MARK = "benchmark: "


def hardware() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return f"{device}, torch {torch.__version__}"


def wall_seconds(run: Callable[[], object], calls: int) -> float:
    """A call, over ``calls`` of them back to back."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    return (time.perf_counter() - start) / calls


def in_turns(
    samplers: Mapping[_K, Callable[[], float]], rounds: int
) -> dict[_K, float]:
    """The best of each, sampled in turn so that drift hits all alike."""
    samples = [
        {key: sample() for key, sample in samplers.items()} for _ in range(rounds)
    ]
    return {key: min(taken[key] for taken in samples) for key in samplers}


def start(
    *args: str,
    stock: bool = False,
    script: str = sys.argv[0],
    cache: str | None = None,
    **environment: str,
) -> subprocess.Popen[str]:
    """Runs this script again, with empty caches or those in ``cache``. The child answers with ``reply``."""
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if not any(map(is_tree, path)):
        sys.exit(f"Run this with: torch-tiller run {sys.argv[0]}")
    if stock and switch.enabled_by():
        sys.exit("This compares with stock torch. First run: torch-tiller disable")
    empty = tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True)
    cache = cache or empty.name
    settings = {
        "PYTHONPATH": os.pathsep.join(p for p in path if not (stock and is_tree(p))),
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "TRITON_CACHE_DIR": f"{cache}/triton",
    }
    child = subprocess.Popen(
        [sys.executable, script, *args],
        env={**os.environ, **settings, **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    child.cache = empty  # type: ignore[attr-defined]  # removed when the child is forgotten
    return child


def reply(value: object) -> None:
    print(json.dumps(value), flush=True)


def answer(child: subprocess.Popen[str]) -> Any:
    output = child.communicate()[0]
    if child.returncode:
        sys.exit(f"{child.args!r} failed")
    return json.loads(output.splitlines()[-1])


def serve(about: object, samplers: Mapping[str, Callable[[], float]]) -> None:
    """The child's side of ``measure_in_turns``."""
    print(_MARK + json.dumps(about), flush=True)
    for _ in sys.stdin:
        print(
            _MARK + json.dumps({name: take() for name, take in samplers.items()}),
            flush=True,
        )


def measure_in_turns(
    children: Mapping[_K, subprocess.Popen[str]],
    rounds: int,
    together: bool = False,
    pick: Callable[[list[float]], float] = min,
    alone: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> tuple[dict[_K, Any], dict[_K, dict[str, float]]]:
    """Children compile side by side, and then take their samples one at a time, in rounds.

    With ``together``, for CPU time, the samples of one round are taken at once. All rounds run
    within ``alone``.
    Returns what each says about itself, and the best of its samples, or what ``pick`` makes of them.
    """

    def listen(child: Any) -> Any:
        for line in child.stdout:
            if line.startswith(_MARK):
                return json.loads(line.removeprefix(_MARK))
        sys.exit(f"{child.args!r} failed")

    def ask(keys: Sequence[_K]) -> dict[_K, Any]:
        for key in keys:
            print(file=children[key].stdin, flush=True)
        return {key: listen(children[key]) for key in keys}

    about = {key: listen(child) for key, child in children.items()}
    turns = [list(children)] if together else [[key] for key in children]
    taken = []
    with alone():
        for _ in range(rounds):
            random.shuffle(turns)  # a GPU's clock depends on what ran just before
            taken.append(
                {key: samples for turn in turns for key, samples in ask(turn).items()}
            )
    for child in children.values():
        child.stdin.close()  # type: ignore[union-attr]
    for child in children.values():
        child.wait()
    best = {
        key: {
            name: pick([samples[key][name] for samples in taken])
            for name in taken[0][key]
        }
        for key in children
    }
    return about, best


def measure_groups(
    groups: Sequence[Mapping[_K, int]],
    launch: Callable[[_K], subprocess.Popen[str]],
    at_once: int,
    spare: int = 0,
    **how: Any,
) -> tuple[dict[_K, Any], dict[_K, dict[str, float]]]:
    """``measure_in_turns`` for each group of jobs, which are given with their bytes on the GPU.

    The first group for which there is room, and ``spare`` more, starts. While it is timed, all others
    are paused. Without a GPU there is room for one group.
    """
    has_gpu, lock = torch.cuda.is_available(), threading.Lock()
    room = torch.cuda.get_device_properties().total_memory - spare if has_gpu else -1
    waiting = list(groups)
    running: dict[Future[Any], Mapping[_K, int]] = {}
    children: dict[_K, subprocess.Popen[str]] = {}
    finished: list[Future[Any]] = []

    @contextmanager
    def paused_but(group: Mapping[_K, int]) -> Iterator[None]:
        with lock, ExitStack() as resume:
            for key in children.keys() - group.keys():
                children[key].send_signal(signal.SIGSTOP)
                resume.callback(children[key].send_signal, signal.SIGCONT)
            time.sleep(0.3)  # for the work that they have queued
            yield

    def measure(group: Mapping[_K, int]) -> Any:
        with lock:
            children.update(own := {key: launch(key) for key in group})
        try:
            about, best = measure_in_turns(own, alone=lambda: paused_but(group), **how)
        finally:
            for child in own.values():
                child.kill()
        for key in group:
            print(json.dumps([key, about[key], best[key]]), file=sys.stderr, flush=True)
        return about, best

    with ThreadPoolExecutor(len(groups)) as pool:
        while waiting or running:
            for group in list(waiting):
                needs = [x for own in (*running.values(), group) for x in own.values()]
                if not running or (sum(needs) <= room and len(needs) <= at_once):
                    running[pool.submit(measure, group)] = group
                    waiting.remove(group)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                finished.append(future)
                del running[future]
    abouts, bests = zip(*(future.result() for future in finished), strict=True)
    return dict(ChainMap(*abouts)), dict(ChainMap(*bests))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)

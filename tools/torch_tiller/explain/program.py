"""Runs the program, and collects the records of decisions that its processes write."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..tree import Tree
from .groups import Record


# Each of these would end explain without a report, and leave the program running.
_SIGNALS = "SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2"


@dataclass(frozen=True)
class Run:
    status: int
    records: list[Record]  # each with the number of its process
    seconds: float | None  # from the program's start to its last record


def observe(arguments: Sequence[str]) -> Run:
    environment = Tree.for_environment().environment()
    # A worker that outlives the program may still be adding a file.
    with tempfile.TemporaryDirectory(
        prefix="torch-tiller-", ignore_cleanup_errors=True
    ) as name:
        started = os.stat(name).st_mtime
        environment["TORCHINDUCTOR_DECISIONS_DIR"] = name
        program = subprocess.Popen([sys.executable, *arguments], env=environment)
        _forward_signals(program)
        status = program.wait()
        records, files = read_records(Path(name)), Path(name).glob("*.jsonl")
        seconds = max((path.stat().st_mtime - started for path in files), default=None)
    return Run(128 - status if status < 0 else status, records, seconds)


def read_records(folder: Path) -> list[Record]:
    # A kill can cut the last line short.
    records = [
        {**json.loads(line), "process": process}
        for process, path in enumerate(sorted(folder.glob("*.jsonl")))
        for line in path.read_text().split("\n")[:-1]
    ]
    # Each count of a graph's calls replaces the one before.
    latest = {(x["process"], x["number"]): x for x in records if x["kind"] == "calls"}
    return [x for x in records if x["kind"] != "calls"] + [*latest.values()]


def _forward_signals(program: subprocess.Popen[bytes]) -> None:
    """Pass signals on. The handlers stay, so that a second signal cannot cut the report short."""
    # A terminal sends these to the program itself, for which a second Ctrl-C may mean "abort".
    typed = (signal.SIGINT, signal.SIGQUIT) if any(map(os.isatty, range(3))) else ()

    def forward(number: int, frame: object) -> None:
        if number not in typed:
            program.send_signal(number)

    for name in _SIGNALS:
        signal.signal(signal.Signals[name], forward)

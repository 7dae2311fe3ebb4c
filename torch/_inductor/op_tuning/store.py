"""Remembers tuning results: one file each, so that parallel writers never share one."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import platform
import re
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.utils._triton import has_triton_package

from ..runtime.cache_dir_utils import cache_dir
from . import results
from .errors import InvalidResults, warn
from .results import Question, Result

_TIMED_AT = re.compile(r"~(\d+)(?=, n\d+~|$)")


@functools.cache
def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def versions(device_type: str) -> str:
    # Python's, because the op's code is identified by its bytecode.
    text = f"torch {torch.__version__}, python {sys.version_info[0]}.{sys.version_info[1]}"
    if device_type != "cpu" and has_triton_package():
        import triton

        text += f", triton {triton.__version__}"
    return text


@dataclass(frozen=True)
class Store:
    directory: Path

    @staticmethod
    def current() -> Store:
        chosen = os.environ.get("TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR")
        return Store(Path(chosen) if chosen else Path(cache_dir(), "custom_op_tuning"))

    def get(self, question: Question, report: bool = True) -> Result | None:
        return self._read(self._path(question), report)

    def nearest(self, question: Question) -> Result | None:
        """Return the result for this call that was timed at the most similar dynamic sizes."""

        def split(asked: Question) -> tuple[Question, list[float]]:
            sizes = [math.log2(int(n)) for n in _TIMED_AT.findall(asked.arguments)]
            return replace(asked, arguments=_TIMED_AT.sub("", asked.arguments)), sizes

        call, sizes = split(question)
        found = [r for r in (self.all() if sizes else ()) if split(r.question)[0] == call]
        return min(found, key=lambda r: math.dist(sizes, split(r.question)[1]), default=None)

    def all(self) -> list[Result]:
        found = filter(None, map(self._read, self.directory.glob("*.json")))
        return sorted(found, key=lambda result: tuple(vars(result.question).values()))

    def add(self, result: Result, replace: bool = False, quietly: bool = False) -> Result:
        """Returns the stored result. The first writer's stands, so all processes use one winner."""
        path = self._path(result.question)
        try:
            try:
                self._write(path, results.dumps([result]), replace)
            except FileExistsError:
                if earlier := self._read(path, report=False):
                    return earlier
                self._write(path, results.dumps([result]), replace=True)
        except OSError as error:
            if quietly:
                return result
            warn(
                f"The tuning result for {result.question.op} cannot be saved: {error}. "
                "Set TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR to a writable directory."
            )
        return result

    def merge(self, imported: Sequence[Result]) -> int:
        """Stores results over those that are there, and says how many were new or different."""
        changed = [result for result in imported if self.get(result.question) != result]
        for result in changed:
            self._write(self._path(result.question), results.dumps([result]), replace=True)
        return len(changed)

    def clear(self) -> int:
        paths = list(self.directory.glob("[0-9a-f]" * 32 + ".json"))
        self._write(self.directory / "revision", uuid.uuid4().hex, replace=True)
        for path in paths:
            path.unlink(missing_ok=True)
        return len(paths)

    def revision(self) -> str:
        """Return a mark of the last clearing, which outdates the graphs that were cached before."""
        try:
            return (self.directory / "revision").read_text(errors="replace")
        except OSError:
            return ""

    def _path(self, question: Question) -> Path:
        return self.directory / f"{question.key}.json"

    def _read(self, path: Path, report: bool = True) -> Result | None:
        try:
            found = results.load(path)
            if [result.question.key for result in found] != [path.stem]:
                raise InvalidResults(f"{path}: it does not hold the result that it is named for")
            return found[0]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (InvalidResults, OSError) as error:
            if report:
                warn(f"Ignoring a damaged tuning result, whose call must be tuned again. {error}")
            return None

    def _write(self, path: Path, text: str, replace: bool) -> None:
        """A reader sees the whole file or none, even if this process is killed."""
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            temporary.write_text(text, encoding="utf-8")
            if not replace:
                try:
                    return os.link(temporary, path)
                except FileExistsError:
                    raise
                except OSError:
                    pass  # a file system without hard links, where the last writer wins
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)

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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.utils._triton import has_triton_package

from ...codecache import write_atomic
from ...runtime.cache_dir_utils import cache_dir
from ..errors import InvalidResults, warn
from . import results


if TYPE_CHECKING:
    from collections.abc import Sequence

    from .results import Result, TuningKey


_DYNAMIC_SIZE = re.compile(r"(?<=[\[ =])([\d*+ ]*\bn\d+[\dn*+ ]*)(?=[,\]]|$)")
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
    text = (
        f"torch {torch.__version__}, python {sys.version_info[0]}.{sys.version_info[1]}"
    )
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

    def get(self, key: TuningKey, report: bool = True) -> Result | None:
        return self._read(self._path(key), report)

    def nearest(self, key: TuningKey, any_content: bool = False) -> Result | None:
        """Return the result for this call that was timed at the most similar dynamic sizes.

        With ``any_content``, another release may have stored it. That may have listed the arguments
        in another order, and taken a tensor before its cast.
        """

        def split(asked: TuningKey) -> tuple[TuningKey, list[float]]:
            sizes = [math.log2(int(n)) for n in _TIMED_AT.findall(asked.arguments)]
            asked = replace(asked, arguments=_TIMED_AT.sub("", asked.arguments))
            if any_content:
                shapes = re.sub(r"=\w+\[", "=[", asked.arguments)
                arguments = str(sorted(re.split(r", (?=\w+=)", shapes)))
                op = asked.op.partition(".")[0]
                asked = replace(asked, op=op, arguments=arguments, content="")
            return asked, sizes

        call, sizes = split(key)
        stored = self.all() if sizes or any_content else ()
        found = [r for r in stored if split(r.key)[0] == call]
        found.sort(key=lambda r: r.key.arguments != key.arguments)
        return min(found, key=lambda r: math.dist(sizes, split(r.key)[1]), default=None)

    def covering(self, key: TuningKey) -> Result | None:
        """Return a result for dynamic sizes that this call's fixed ones are a case of.

        A range is timed at its end, so that is the first at sizes that are no smaller.
        """

        def distance(result: Result) -> tuple[bool, int] | None:
            call, _, timed = result.key.arguments.partition(", n0~")
            pieces = map(re.escape, _DYNAMIC_SIZE.split(call)[::2])
            if not timed or not (
                match := re.fullmatch(r"(\d+)".join(pieces), key.arguments)
            ):
                return None
            sizes = dict(
                zip(_DYNAMIC_SIZE.findall(call), map(int, match.groups()), strict=True)
            )
            gap = int(timed.partition(",")[0]) - sizes.get("n0", 0)
            return gap < 0, abs(gap)

        same = replace(key, arguments="", content="")
        found = [
            r
            for r in self.all()
            if replace(r.key, arguments="", content="") == same and distance(r)
        ]
        return min(found, key=distance, default=None)  # type: ignore[arg-type]

    def all(self) -> list[Result]:
        found = filter(None, map(self._read, self.directory.glob("*.json")))
        return sorted(found, key=lambda result: tuple(vars(result.key).values()))

    def add(
        self, result: Result, replace: bool = False, quietly: bool = False
    ) -> Result:
        """Store a result, and return the one that stands.

        The first writer wins, so that all processes use one winner.
        """
        path = self._path(result.key)
        try:
            try:
                (_write if replace else _write_if_absent)(path, results.dumps([result]))
            except FileExistsError:
                if earlier := self._read(path, report=False):
                    return earlier
                _write(path, results.dumps([result]))
        except OSError as error:
            if quietly:
                return result
            warn(
                f"The tuning result for {result.key.op} cannot be saved: {error}. "
                "Set TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR to a writable directory."
            )
        return result

    def merge(self, imported: Sequence[Result]) -> int:
        """Store results over those that are there, and count the new or changed ones."""
        changed = [result for result in imported if self.get(result.key) != result]
        for result in changed:
            _write(self._path(result.key), results.dumps([result]))
        return len(changed)

    def clear(self) -> int:
        paths = list(self.directory.glob("[0-9a-f]" * 32 + ".json"))
        _write(self.directory / "revision", uuid.uuid4().hex)
        for path in paths:
            path.unlink(missing_ok=True)
        return len(paths)

    def revision(self) -> str:
        """Return a mark of the last clearing, which outdates the graphs that were cached before."""
        try:
            return (self.directory / "revision").read_text(errors="replace")
        except OSError:
            return ""

    def _path(self, key: TuningKey) -> Path:
        return self.directory / f"{key.digest}.json"

    def _read(self, path: Path, report: bool = True) -> Result | None:
        try:
            found = results.load(path)
            if [result.key.digest for result in found] != [path.stem]:
                raise InvalidResults(
                    f"{path}: it does not hold the result that it is named for"
                )
            return found[0]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (InvalidResults, OSError) as error:
            if report:
                warn(
                    f"Ignoring a damaged tuning result, whose call must be tuned again. {error}"
                )
            return None


def _write(path: Path, text: str) -> None:
    """Replace the file. A reader sees all of it or none, even if this process is killed."""
    write_atomic(str(path), text, make_dirs=True, encode_utf_8=True)


def _write_if_absent(path: Path, text: str) -> None:
    """Create the file as atomically, or raise ``FileExistsError``."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        _write(draft, text)
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:  # a file system without hard links, where the last writer wins
        _write(path, text)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()

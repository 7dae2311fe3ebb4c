"""Reads and applies the unified diffs that git writes, so that users need no git.

As with ``git apply``, a hunk may have moved, but every one of its lines must match.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .errors import DamagedPatch, PatchDoesNotApply

# git's signature separator. Requiring it exposes a file that was cut between two hunks.
END = b"-- \n"

_FILE = re.compile(rb"diff --git a/(\S+) b/\1\n")
_HUNK = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@.*\n")


def split_lines(data: bytes) -> list[bytes]:
    """Unlike ``splitlines``, only a line feed ends a line."""
    return re.findall(rb"[^\n]*\n|[^\n]+", data)


@dataclass(frozen=True)
class Hunk:
    old_start: int
    new_start: int
    old: list[bytes]
    new: list[bytes]
    ends_file: bool


@dataclass(frozen=True)
class Patch:
    name: str
    text: bytes
    message: str
    files: dict[str, list[Hunk]]

    @staticmethod
    def parse(name: str, text: bytes) -> Patch:
        return _Parser(name, text).patch()

    def apply(self, read: Callable[[str], bytes]) -> dict[str, bytes]:
        """The new content of each file that this patch changes."""
        return {path: self._apply_to(path, read(path)) for path in self.files}

    def is_ambiguous(self, read: Callable[[str], bytes]) -> bool:
        """Whether a hunk fits in two places. Line numbers then decide, and releases move those."""
        for path, hunks in self.files.items():
            lines = split_lines(read(path))
            if any(len(_matches(hunk, lines)) > 1 for hunk in hunks):
                return True
        return False

    def _apply_to(self, path: str, content: bytes) -> bytes:
        lines = split_lines(content)
        unclaimed: list[bytes | None] = list(lines)  # None where an earlier hunk wrote
        for hunk in self.files[path]:
            at = _locate(hunk, unclaimed)
            if at is None:
                raise PatchDoesNotApply(
                    f"{self.name}: the hunk for line {hunk.old_start} does not match {path}"
                )
            lines[at : at + len(hunk.old)] = hunk.new
            unclaimed[at : at + len(hunk.old)] = [None] * len(hunk.new)
        return b"".join(lines)


def _locate(hunk: Hunk, lines: list[bytes | None]) -> int | None:
    """The match nearest to the hunk's line number; the later one of two equally near."""
    expected = hunk.new_start - 1
    return min(_matches(hunk, lines), key=lambda at: (abs(at - expected), -at), default=None)


def _matches(hunk: Hunk, lines: Sequence[bytes | None]) -> list[int]:
    last = len(lines) - len(hunk.old)
    return [
        at
        for at in range(last + 1)
        if (not hunk.old or lines[at] == hunk.old[0])
        and lines[at : at + len(hunk.old)] == hunk.old
        and (at == 0 or hunk.old_start > 1)
        and (at == last or not hunk.ends_file)
    ]


class _Parser:
    def __init__(self, name: str, text: bytes) -> None:
        self.name, self.text = name, text
        self.lines, self.at = split_lines(text), 0

    def peek(self) -> bytes:
        return self.lines[self.at] if self.at < len(self.lines) else b""

    def take(self) -> bytes:
        line = self.peek()
        self.at += 1
        return line

    def damaged(self, expected: str) -> DamagedPatch:
        return DamagedPatch(
            f"{self.name} is damaged near line {min(self.at, len(self.lines))}: expected "
            f"{expected}. Restore it from version control, or reinstall torch-tiller."
        )

    def patch(self) -> Patch:
        message = b""
        while self.peek() and not self.peek().startswith((b"diff --git ", b"--- a/", b"@@ -")):
            message += self.take()
        files: dict[str, list[Hunk]] = {}
        while not files or self.peek().startswith(b"diff "):
            path = self.file_header()
            if path in files:
                raise self.damaged(f"one diff of {path}")
            files[path] = [self.hunk()]
            while self.peek().startswith(b"@@"):
                files[path].append(self.hunk())
        if b"".join(self.lines[self.at :]).rstrip() != END.rstrip():
            raise self.damaged("a hunk, a file or the closing '-- ' line")
        return Patch(self.name, self.text, message.decode(errors="replace").strip(), files)

    def file_header(self) -> str:
        header = _FILE.fullmatch(self.take())
        if header is None:
            raise self.damaged("'diff --git a/PATH b/PATH'")
        if self.peek().startswith(b"index "):
            self.take()
        for prefix in (b"--- a/", b"+++ b/"):
            if self.take() != prefix + header[1] + b"\n":
                raise self.damaged(f"'{prefix.decode()}PATH'; a patch only changes existing files")
        path = header[1].decode(errors="replace")
        if not path.startswith("torch/") or ".." in path.split("/"):
            raise self.damaged("a path under torch/")
        return path

    def hunk(self) -> Hunk:
        header = _HUNK.fullmatch(self.take())
        if header is None:
            raise self.damaged("'@@ -LINE,COUNT +LINE,COUNT @@'")
        old_count, new_count = int(header[2] or 1), int(header[4] or 1)
        old: list[bytes] = []
        new: list[bytes] = []
        mark = b""
        while len(old) < old_count or len(new) < new_count:
            line = self.take()
            # Editors strip the space that marks an empty context line.
            mark, body = (b" ", line) if line == b"\n" else (line[:1], line[1:])
            if mark not in (b" ", b"-", b"+") or not body.endswith(b"\n"):
                raise self.damaged("another line of the hunk")
            if self.peek().startswith(b"\\ "):
                self.take()
                body = body[:-1]
            if mark != b"+":
                old.append(body)
            if mark != b"-":
                new.append(body)
        if (len(old), len(new)) != (old_count, new_count) or old == new:
            raise self.damaged("the lines that the hunk's header counts")
        return Hunk(int(header[1]), int(header[3]), old, new, ends_file=mark != b" ")

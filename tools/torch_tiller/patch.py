"""Reads and applies the unified diffs that git writes, so that users need no git.

As with ``git apply``, a hunk may have moved, but every one of its lines must match. One
file serves several releases: a hunk's header may end with those that it is for, and a line
``@@ RELEASES`` starts their own message. What has no such label is for all.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from .errors import DamagedPatch, PatchDoesNotApply
from .release_ranges import covers


# git's signature separator. Requiring it exposes a file that was cut between two hunks.
END = b"-- \n"

_FILE = re.compile(rb"diff --git a/(\S+) b/\1\n")
_HUNK = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@(.*)\n")


def split_lines(data: bytes) -> list[bytes]:
    """Unlike ``splitlines``, only a line feed ends a line."""
    return re.findall(rb"[^\n]*\n|[^\n]+", data)


@dataclass(frozen=True, eq=False)
class Hunk:
    """Hunks that differ only in their line numbers are equal, since every release has its own."""

    old_start: int
    new_start: int
    lines: tuple[bytes, ...]  # each starts with a space, a minus or a plus

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Hunk):
            return NotImplemented
        return (self.lines, self.starts_file) == (other.lines, other.starts_file)

    def __hash__(self) -> int:
        return hash(self.lines)

    @cached_property
    def old(self) -> list[bytes]:
        return [line[1:] for line in self.lines if line[:1] != b"+"]

    @cached_property
    def new(self) -> list[bytes]:
        return [line[1:] for line in self.lines if line[:1] != b"-"]

    @property
    def starts_file(self) -> bool:
        return self.old_start <= 1

    def matches(self, lines: Sequence[bytes | None]) -> list[int]:
        """Return the index of each place in the file where the hunk fits."""
        old, ends_file = self.old, self.lines[-1][:1] != b" "
        last = len(lines) - len(old)
        return [
            at
            for at in range(last + 1)
            if (not old or lines[at] == old[0])
            and lines[at : at + len(old)] == old
            and (at == 0 or not self.starts_file)
            and (at == last or not ends_file)
        ]


@dataclass(frozen=True)
class Patch:
    """A patch as one release has it."""

    name: str
    message: str
    files: dict[str, list[Hunk]]

    @staticmethod
    def parse(name: str, text: bytes, release: str = "") -> Patch:
        return _Parser(name, text, release).patch()

    def apply(self, read: Callable[[str], bytes]) -> dict[str, bytes]:
        """The new content of each file that this patch changes."""
        return {path: self._apply_to(path, read(path)) for path in self.files}

    def is_ambiguous(self, read: Callable[[str], bytes]) -> bool:
        """Whether a hunk fits in two places. Line numbers then decide, and releases move those."""
        for path, hunks in self.files.items():
            lines = split_lines(read(path))
            if any(len(hunk.matches(lines)) > 1 for hunk in hunks):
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
    return min(
        hunk.matches(lines), key=lambda at: (abs(at - expected), -at), default=None
    )


class _Parser:
    def __init__(self, name: str, text: bytes, release: str) -> None:
        self.name, self.release = name, release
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

    def is_wanted(self, label: bytes) -> bool:
        try:
            return covers(label.decode(), self.release)
        except ValueError:
            raise self.damaged("releases, as in '2.11.0-2.13.0, 2.16.0+'") from None

    def patch(self) -> Patch:
        message = self.message()
        files: dict[str, list[Hunk]] = {}
        while not files or self.peek().startswith(b"diff "):
            path = self.file_header()
            if path in files:
                raise self.damaged(f"one diff of {path}")
            hunks = [self.hunk()]
            while self.peek().startswith(b"@@"):
                hunks.append(self.hunk())
            files[path] = [hunk for hunk in hunks if hunk]
        if b"".join(self.lines[self.at :]).rstrip() != END.rstrip():
            raise self.damaged("a hunk, a file or the closing '-- ' line")
        return Patch(
            self.name, message, {path: hunks for path, hunks in files.items() if hunks}
        )

    def message(self) -> str:
        message, is_wanted = b"", True
        while self.peek() and not self.peek().startswith(
            (b"diff --git ", b"--- a/", b"@@ -")
        ):
            line = self.take()
            if re.match(rb"@@ \d", line):
                is_wanted = self.is_wanted(line[3:])
            elif is_wanted:
                message += line
        return message.decode(errors="replace").strip()

    def file_header(self) -> str:
        header = _FILE.fullmatch(self.take())
        if header is None:
            raise self.damaged("'diff --git a/PATH b/PATH'")
        if self.peek().startswith(b"index "):
            self.take()
        for prefix in (b"--- a/", b"+++ b/"):
            if self.take() != prefix + header[1] + b"\n":
                raise self.damaged(
                    f"'{prefix.decode()}PATH'; a patch only changes existing files"
                )
        path = header[1].decode(errors="replace")
        if not path.startswith("torch/") or ".." in path.split("/"):
            raise self.damaged("a path under torch/")
        return path

    def hunk(self) -> Hunk | None:
        """Read a hunk, and return it unless it is for other releases."""
        header = _HUNK.fullmatch(self.take())
        if header is None:
            raise self.damaged("'@@ -LINE,COUNT +LINE,COUNT @@'")
        # git may put a function's heading after the numbers. That never starts with a digit.
        is_wanted = not header[5].strip()[:1].isdigit() or self.is_wanted(header[5])
        old_left, new_left = int(header[2] or 1), int(header[4] or 1)
        lines = []
        while old_left > 0 or new_left > 0:
            line = self.take()
            # Editors strip the space that marks an empty context line.
            mark, body = (b" ", line) if line == b"\n" else (line[:1], line[1:])
            if mark not in (b" ", b"-", b"+") or not body.endswith(b"\n"):
                raise self.damaged("another line of the hunk")
            if self.peek().startswith(b"\\ "):
                self.take()
                body = body[:-1]
            lines.append(mark + body)
            old_left, new_left = old_left - (mark != b"+"), new_left - (mark != b"-")
        hunk = Hunk(int(header[1]), int(header[3]), tuple(lines))
        if old_left or new_left or hunk.old == hunk.new:
            raise self.damaged("the lines that the hunk's header counts")
        return hunk if is_wanted else None

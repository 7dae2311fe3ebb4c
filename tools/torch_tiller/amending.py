"""Repeats a change to a hook's lines on other releases, without needing them installed.

The change is a table from lines that patches add to the lines that replace them. Replacing those
wherever they occur also updates the context of later patches, so a series that applied still does.
"""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from .errors import TillerError
from .patch import Hunk, Patch, split_lines


_Table = dict[bytes, list[bytes]]


class HookDiffers(Exception):
    """A release cannot take the change. The text says why."""


@dataclass(frozen=True)
class Amendment:
    # By the name of the patch that adds the lines, and the path of the file
    tables: dict[tuple[str, str], _Table]
    # Keyed by the name of the patch and its old message.
    messages: dict[tuple[str, str], str]

    @staticmethod
    def between(
        old: Sequence[Patch], new: Sequence[Patch], read: Callable[[str], bytes]
    ) -> Amendment:
        """Return what turns one series into the other, on the base whose files ``read`` gives."""
        if [patch.name for patch in old] != [patch.name for patch in new]:
            raise _not_an_amendment("patches were added, dropped or moved")
        amendment = Amendment({}, {})
        paths = {path for patch in (*old, *new) for path in patch.files}
        stock = {path: read(path) for path in paths}
        was, now = dict(stock), dict(stock)
        for before, after in zip(old, new, strict=True):
            amendment.messages[before.name, before.message] = after.message
            was |= before.apply(was.__getitem__)
            now |= after.apply(now.__getitem__)
            for path in sorted({*before.files, *after.files}):
                lines = _replaced(split_lines(was[path]), amendment._table(path))
                wanted = split_lines(now[path])
                if lines == wanted:
                    continue
                own = {line for line in _added(before, path) if lines.count(line) == 1}
                own -= {*split_lines(stock[path])}
                table = dict(_replacements(lines, wanted, own))
                if not table.keys() <= own or _replaced(lines, table) != wanted:
                    raise _not_an_amendment(
                        f"{after.name} does more than that to {path}"
                    )
                amendment.tables[before.name, path] = table
        return amendment

    def apply(self, series: Sequence[Patch]) -> list[Patch]:
        """Return another release's patches with all of the change, or raise ``HookDiffers``."""
        tables: dict[str, _Table] = {}
        seen: set[tuple[str, bytes]] = set()
        amended = []
        for patch in series:
            seen |= {
                (p, x) for p, hunks in patch.files.items() for h in hunks for x in h.old
            }
            files = {}
            for (name, path), table in self.tables.items():
                if name == patch.name:
                    added = _added(patch, path)
                    if any(
                        added.count(line) != 1 or (path, line) in seen for line in table
                    ):
                        raise HookDiffers(f"{name} has other lines in {path}")
                    tables[path] = tables.get(path, {}) | table
            for path, hunks in patch.files.items():
                files[path] = [
                    _amended(hunk, tables.get(path, {}), patch.name) for hunk in hunks
                ]
            message = self.messages.get((patch.name, patch.message), patch.message)
            amended.append(Patch(patch.name, message, files))
        return amended

    def _table(self, path: str) -> _Table:
        tables = (table for (_, where), table in self.tables.items() if where == path)
        return {line: lines for table in tables for line, lines in table.items()}


def _not_an_amendment(cause: str) -> TillerError:
    return TillerError(
        f"--all repeats changes to lines that only a patch has, but {cause}. "
        "Run refresh without it, and edit each base."
    )


def _added(patch: Patch, path: str) -> list[bytes]:
    return [
        x[1:] for hunk in patch.files.get(path, ()) for x in hunk.lines if x[:1] == b"+"
    ]


def _replaced(lines: Sequence[bytes], table: _Table) -> list[bytes]:
    return [new for line in lines for new in table.get(line, [line])]


def _replacements(
    old: list[bytes], new: list[bytes], own: set[bytes]
) -> Iterator[tuple[bytes, list[bytes]]]:
    for tag, start, stop, new_start, new_stop in difflib.SequenceMatcher(
        a=old, b=new
    ).get_opcodes():
        lines = new[new_start:new_stop]
        if tag == "insert":  # they join a line of the hook, before or after them
            if start and old[start - 1] in own:
                yield old[start - 1], [old[start - 1], *lines]
            elif start < len(old):
                yield old[start], [*lines, old[start]]
        elif tag != "equal":
            for at, line in enumerate(old[start:stop]):
                yield line, lines[at : None if start + at == stop - 1 else at + 1]


def _amended(hunk: Hunk, table: _Table, name: str) -> Hunk:
    lines = [x[:1] + new for x in hunk.lines for new in table.get(x[1:], [x[1:]])]
    (leading, trailing), (above, below) = _context(hunk.lines), _context(lines)
    if above == len(lines) or (leading and not above) or (trailing and not below):
        raise HookDiffers(
            f"a hunk of {name} would lose all of its change or of its context"
        )
    # Keep the context as wide as it was, which is how refresh would cut it.
    start = 0 if hunk.starts_file else max(above - leading, 0)
    return replace(
        hunk, lines=tuple(lines[start : len(lines) - max(below - trailing, 0)])
    )


def _context(lines: Sequence[bytes]) -> tuple[int, int]:
    """Count the lines of context before the first change, and after the last."""
    above, below = (
        itertools.takewhile(lambda x: x[:1] == b" ", x) for x in (lines, lines[::-1])
    )
    return len(list(above)), len(list(below))

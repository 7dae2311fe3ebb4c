"""Cuts the diff of a whole file into hunks that each fit in one place only."""

from __future__ import annotations

from collections.abc import Iterable

from .patch import Hunk


_CONTEXT = 2


def cut(whole: Hunk, known: Iterable[Hunk] = ()) -> list[Hunk]:
    """Return the hunks of ``whole``, whose context is all of the file.

    One of ``known`` stands in for a hunk that it is a part of, so that releases share it.
    """
    lines, before = whole.lines, whole.old
    # The context around each changed line, by the line's index
    widths = {at: _CONTEXT for at, line in enumerate(lines) if line[:1] != b" "}
    while True:
        windows: list[range] = []
        for start, stop in sorted((at - n, at + n + 1) for at, n in widths.items()):
            if windows and start <= windows[-1].stop:
                last = windows.pop()
                start, stop = last.start, max(stop, last.stop)
            windows.append(range(max(start, 0), stop))
        hunks = [_part(whole, window) for window in windows]
        loose = [
            w
            for w, hunk in zip(windows, hunks, strict=True)
            if len(hunk.matches(before)) > 1
        ]
        if not loose:
            choices = sorted(known, key=lambda hunk: (-len(hunk.old), hunk.lines))
            return [
                next((k for k in choices if _can_replace(k, h, before)), h)
                for h in hunks
            ]
        widths = {
            at: n + any(at in window for window in loose) for at, n in widths.items()
        }


def _part(whole: Hunk, window: range) -> Hunk:
    marks = [line[:1] for line in whole.lines[: window.start]]
    old_start, new_start = (
        1 + len(marks) - marks.count(other) for other in (b"+", b"-")
    )
    return Hunk(old_start, new_start, whole.lines[window.start : window.stop])


def _can_replace(known: Hunk, hunk: Hunk, before: list[bytes]) -> bool:
    if len(places := known.matches(before)) != 1:
        return False
    start = places[0] - (hunk.old_start - 1)
    stop = start + len(known.old)
    is_within = start >= 0 and stop <= len(hunk.old)
    return is_within and [*hunk.old[:start], *known.new, *hunk.old[stop:]] == hunk.new

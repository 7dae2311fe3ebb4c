"""Labels such as ``2.11.0-2.13.0, 2.16.0+``, which say what releases a part of a patch is for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence


_RANGE = re.compile(r"(\d[\w.]*)(?:-(\d[\w.]*)|(\+))?")


def release_order(release: str) -> tuple[list[int], str]:
    return [int(part) for part in release.split(".") if part.isdigit()], release


def covers(label: str, release: str) -> bool:
    """Return whether the label includes the release, or raise ``ValueError`` if it is no label."""
    found = False
    for part in label.split(","):
        if not (match := _RANGE.fullmatch(part.strip())):
            raise ValueError(label)
        first, last = release_order(match[1]), release_order(match[2] or match[1])
        if last < first:
            raise ValueError(label)
        order = release_order(release)
        found |= first <= order and (order <= last or bool(match[3]))
    return found


def label_for(chosen: Collection[str], releases: Sequence[str]) -> str:
    """Return the label that picks ``chosen`` from the sorted releases. All of them need none."""
    if set(chosen) == set(releases):
        return ""
    runs = [
        list(run)
        for within, run in itertools.groupby(releases, chosen.__contains__)
        if within
    ]
    return ", ".join(
        f"{run[0]}+"
        if run[-1] == releases[-1]
        else "-".join(dict.fromkeys([run[0], run[-1]]))
        for run in runs
    )

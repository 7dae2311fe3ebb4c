"""Carries the series to a new release, and says which hunks need a person."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import editing
from .base import Base
from .errors import PatchDoesNotApply, TillerError
from .git import Repository
from .patch import Hunk, Patch, split_lines
from .release_ranges import release_order
from .series import releases, Series


@dataclass(frozen=True)
class Problem:
    patch: str
    path: str
    hunk: Hunk
    state: str

    def __str__(self) -> str:
        old, new = (
            [x.decode() for x in side] for side in (self.hunk.old, self.hunk.new)
        )
        diff = list(difflib.unified_diff(old, new, n=len(old)))[3:]
        heading = (
            f"{self.patch}: {self.path}, near line {self.hunk.old_start}, {self.state}"
        )
        return "    ".join([f"{heading}\n", *diff])


def port(base: Base, directory: Path, source: str | None = None) -> list[Problem]:
    """Opens the nearest release's patches as commits on ``base``, as far as they apply."""
    if base.release in releases():
        raise TillerError(
            f"torch {base.release} has a series already. Change it with: torch-tiller edit"
        )
    order = dict.fromkeys(filter(None, [source, *_by_distance(base.release)]))
    nearest, *others = (Series.load(release).patches() for release in order)
    repository = editing.open_base(base, directory)
    problems: list[Problem] = []
    for patch in nearest:
        versions = [
            patch,
            *(p for series in others for p in series if p.name == patch.name),
        ]
        editing.commit_patch(repository, patch, _carry(versions, repository, problems))
    return problems


def _by_distance(release: str) -> list[str]:
    """Older releases come first: a fix that a newer one has dropped may still be needed."""
    older = [
        other for other in releases() if release_order(other) < release_order(release)
    ]
    return [*reversed(older), *releases()[len(older) :]]


def _carry(
    versions: Sequence[Patch], repository: Repository, problems: list[Problem]
) -> dict[str, bytes]:
    """``versions`` are one patch as each release has it, the nearest first."""
    for version in versions:
        with contextlib.suppress(PatchDoesNotApply, FileNotFoundError):
            if version.is_ambiguous(repository.read):
                continue
            changed, made = (
                version.apply(repository.read),
                [_change(h) for _, h in _hunks([version])],
            )
            state = "was left out, as in another release; check that it is not needed"
            missing = (x for x in _hunks(versions[:1]) if _change(x[1]) not in made)
            problems += [
                Problem(version.name, path, hunk, state) for path, hunk in missing
            ]
            return changed
    paths = {path for version in versions for path in version.files}
    existing = (path for path in paths if (repository.path / path).is_file())
    files = {path: split_lines(repository.read(path)) for path in existing}
    for path, hunk in _hunks(versions[:1]):
        # Another release may make the same change with other context, or in a file that moved.
        forms = [
            (where, form)
            for where, form in _hunks(versions)
            if where in files
            and _change(form) == _change(hunk)
            and (form is hunk or form not in versions[0].files.get(where, ()))
        ]
        if not any(_place(form, files[where]) for where, form in forms):
            applied = any(
                _place(form, files[where], *trim)
                for where, form in forms
                for trim in _trims(form)
            )
            state = (
                "was placed by less context; check it" if applied else "was not applied"
            )
            problems.append(Problem(versions[0].name, path, hunk, state))
    return {path: b"".join(lines) for path, lines in files.items()}


def _hunks(patches: Sequence[Patch]) -> list[tuple[str, Hunk]]:
    return [
        (path, hunk)
        for p in patches
        for path, hunks in p.files.items()
        for hunk in hunks
    ]


def _change(hunk: Hunk) -> tuple[list[bytes], ...]:
    """The lines that it removes and adds, without their indentation."""
    old, new = (Counter(map(bytes.strip, side)) for side in (hunk.old, hunk.new))
    return tuple([line for line in lines if line] for lines in (old - new, new - old))


def _place(hunk: Hunk, lines: list[bytes], before: int = 0, after: int = 0) -> bool:
    """Applies the hunk, less that many lines of its context, if it matches in just one place."""
    old, new = (side[before : len(side) - after] for side in (hunk.old, hunk.new))
    matches = [at for at in range(len(lines)) if lines[at : at + len(old)] == old]
    if len(matches) != 1 or not b"".join(old).strip():
        return False
    lines[matches[0] : matches[0] + len(old)] = new
    return True


def _trims(hunk: Hunk) -> list[tuple[int, int]]:
    def shared(a: list[bytes], b: list[bytes]) -> int:
        return len(list(itertools.takewhile(bool, map(operator.eq, a, b))))

    leading = shared(hunk.old, hunk.new)
    trailing = shared(hunk.old[leading:][::-1], hunk.new[leading:][::-1])
    return sorted(itertools.product(range(leading + 1), range(trailing + 1)), key=sum)

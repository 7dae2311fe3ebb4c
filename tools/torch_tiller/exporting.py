"""Writes the series as commits for a PyTorch checkout: one feature each, with its tests."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .base import Base
from .errors import TillerError
from .git import Repository
from .patch import Patch
from .series import apply_all, lines_of, Series, SOURCE


# The label that PyTorch's linter wants at the top of a test file, by its directory.
_OWNERS = {"higher_order_ops": "higher order operators"}
_ALLOW_ASSERT = b"# ruff: noqa: S101\n"  # which is how pytest checks
_MAIN = b"""

if __name__ == "__main__":
    import sys

    from torch.testing._internal.common_utils import run_tests

    sys.argv.append("--use-pytest")  # unittest would find none of these tests
    run_tests()
"""


@dataclass(frozen=True)
class Feature:
    subject: str | None
    body: str
    patches: list[Patch]
    files: dict[str, bytes]
    tests: dict[str, bytes]
    is_alone: bool  # a fix to stock torch that needs no other commit
    part: str

    @property
    def message(self) -> str:
        cases = [patch.message for patch in self.patches]
        if self.subject and len(cases) != 1:
            reasons = (
                case.partition("] ")[2].replace("\n\n", ":\n", 1) for case in cases
            )
            cases = [self.subject, *reasons]
        commands = "\n".join(f"python {path}" for path in self.tests)
        plan = f"Test Plan:\n\n```\n{commands}\n```"
        return "\n\n".join(filter(None, [*cases, self.body, plan]))


def _paragraphs() -> list[list[str]]:
    texts = "\n".join(lines_of("features")).split("\n\n")
    return [text.strip().splitlines() for text in texts if text.strip()]


def parts() -> dict[str, list[str]]:
    """Return each part with what it needs directly: other parts, and the patches of fixes."""
    return {
        first[1:].strip(): [name for line in rest for name in line[1:].split()]
        for first, *rest in _paragraphs()
        if first.startswith("=")
    }


def needed_for(part: str, listed: Iterable[Feature]) -> list[Feature]:
    if part not in (known := parts()):
        raise TillerError(f"there is no part {part!r}. Name one of {', '.join(known)}.")
    names = [part]
    for name in names:
        names += [x for x in known.get(name, ()) if x not in names]
    return [
        x for x in listed if x.part in names or any(y.name in names for y in x.patches)
    ]


def features(series: Series) -> Iterator[Feature]:
    listing = SOURCE / "patches/features"
    patches, files = series.patches(), dict(series.files)
    part = ""
    for entries in _paragraphs():
        if entries[0].startswith("="):
            part = entries[0][1:].strip()
            continue
        own = []
        # A release may not need all of them.
        while patches and patches[0].name in entries:
            own.append(patches.pop(0))
        paths = [path for path in files if any(map(Path(path).match, entries))]
        taken = {path: files.pop(path) for path in paths}
        if own or not any(entry.endswith(".patch") for entry in entries):
            subject = entries[0] if entries[0].startswith("[") else None
            if not (own or subject):
                raise TillerError(
                    f"{listing}: give the paragraph at {entries[0]} a subject."
                )
            body = "\n".join(
                entry[1:].strip() for entry in entries if entry.startswith(">")
            )
            pages = {
                entry: _page(entry) for entry in entries if entry.startswith("docs/")
            }
            tests = {
                entry: _test_file(entry)
                for entry in entries
                if entry.startswith("test/")
            }
            yield Feature(
                subject, body, own, taken | pages, tests, "alone" in entries, part
            )
    if left := [patch.name for patch in patches] + list(files):
        raise TillerError(f"{listing} has no place for {left[0]}. List it.")


def _page(path: str) -> bytes:
    """Return a page for PyTorch's docs. Those are kept beside the patches."""
    return (SOURCE / "patches" / Path(path).name).read_bytes()


def _test_file(path: str) -> bytes:
    area = Path(path).parent.name
    owner = f'# Owner(s): ["module: {_OWNERS.get(area, area)}"]\n'
    return owner.encode() + _ALLOW_ASSERT + (SOURCE / path).read_bytes() + _MAIN


def export(base: Base, directory: Path, part: str | None = None) -> list[str]:
    """Returns the names of the files, which sort in the order in which they apply."""
    if directory.exists() and any(directory.iterdir()):
        raise TillerError(f"{directory} is not empty. Name a new directory.")
    series = Series.load(base.release)
    listed = needed_for(part, features(series)) if part else features(series)
    stock = [path for path in series.changes(base) if (base.site / path).is_file()]
    with tempfile.TemporaryDirectory(prefix="torch-tiller-") as scratch:
        repository = Repository(Path(scratch))
        repository.run("init", "--quiet")
        repository.commit({path: base.read_unaltered(path) for path in stock}, "base")
        repository.run("tag", "base")
        for feature in listed:
            changes = apply_all(feature.patches, repository.read)
            repository.commit(changes | feature.files | feature.tests, feature.message)
        # -k keeps "[inductor]" in a subject; git am needs it too.
        options = (
            "-k",
            "--zero-commit",
            "--no-signature",
            "-o",
            str(directory.absolute()),
        )
        return [
            Path(path).name
            for path in repository.text("format-patch", *options, "base").splitlines()
        ]

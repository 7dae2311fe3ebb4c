"""Writes the series as commits for a PyTorch checkout: one feature each, with its tests."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .base import Base
from .errors import TillerError
from .git import Repository
from .patch import Patch
from .series import apply_all, Series, SOURCE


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


def features(series: Series) -> Iterator[Feature]:
    listing = SOURCE / "patches/features"
    lines = [
        line.partition("#")[0].strip()
        for line in listing.read_text("utf-8-sig").splitlines()
    ]
    patches, files = series.patches(), dict(series.files)
    for paragraph in filter(str.strip, "\n".join(lines).split("\n\n")):
        entries = paragraph.strip().splitlines()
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
            yield Feature(subject, body, own, taken | pages, tests, "alone" in entries)
    if left := [patch.name for patch in patches] + list(files):
        raise TillerError(
            f"{listing} has no place for {left[0]}. List it, in the series' order."
        )


def _page(path: str) -> bytes:
    """Return a page for PyTorch's docs. Those are kept beside the patches."""
    return (SOURCE / "patches" / Path(path).name).read_bytes()


def _test_file(path: str) -> bytes:
    area = Path(path).parent.name
    owner = f'# Owner(s): ["module: {_OWNERS.get(area, area)}"]\n'
    return owner.encode() + _ALLOW_ASSERT + (SOURCE / path).read_bytes() + _MAIN


def export(base: Base, directory: Path) -> list[str]:
    """Returns the names of the files, which sort in the order in which they apply."""
    if directory.exists() and any(directory.iterdir()):
        raise TillerError(f"{directory} is not empty. Name a new directory.")
    series = Series.load(base.release)
    stock = [path for path in series.changes(base) if (base.site / path).is_file()]
    with tempfile.TemporaryDirectory(prefix="torch-tiller-") as scratch:
        repository = Repository(Path(scratch))
        repository.run("init", "--quiet")
        repository.commit({path: base.read_unaltered(path) for path in stock}, "base")
        repository.run("tag", "base")
        for feature in features(series):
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

"""Opens a release's patches as git commits, and writes the commits back as patches."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from . import storage
from .amending import Amendment, HookDiffers
from .base import Base
from .cutting import cut
from .errors import TillerError
from .git import Repository
from .patch import END, Patch
from .series import IN_CHECKOUT, releases, Series, SOURCE


_NAME_TRAILER = re.compile(r"^Patch-Name: *(.*?) *$", re.MULTILINE)


def default_directory(base: Base) -> Path:
    return SOURCE / ".tiller" / base.release


def edit(base: Base, directory: Path) -> None:
    series = Series.load(base.release)
    # Refuses an altered base or a damaged patch before anything is written.
    series.changes(base, may_guess=True)
    repository = open_base(base, directory)
    for patch in series.patches():
        commit_patch(repository, patch, patch.apply(repository.read))


def commit_patch(repository: Repository, patch: Patch, files: dict[str, bytes]) -> None:
    repository.commit(files, f"{patch.message}\n\nPatch-Name: {patch.name}")


def refresh(base: Base, directory: Path, for_all: bool = False) -> list[str]:
    """Rewrite the base's series from the commits, and return a report's lines.

    With ``for_all``, the other releases get the same changes to the hooks that they have too.
    """
    _require_checkout()
    repository = Repository(directory)
    if not (directory / ".git").is_dir():
        raise TillerError(
            f"{directory} holds no commits. Open them with: torch-tiller edit"
        )
    if repository.text("log", "-1", "--format=%s", "base") != f"torch {base.release}":
        raise TillerError(
            f"{directory} was not opened on torch {base.release}. "
            "Run refresh in the environment that ran edit."
        )
    if repository.text("status", "--porcelain") or not repository.text(
        "branch", "--show-current"
    ):
        raise TillerError(
            f"{directory} has uncommitted changes or an unfinished rebase. Finish that first."
        )

    everything = {release: Series.load(release).patches() for release in releases()}
    commits: dict[str, Patch] = {}
    for commit in repository.text("rev-list", "--reverse", "base..HEAD").split():
        patch = _as_patch(repository, commit)
        if patch.name in commits:
            raise TillerError(
                f"two commits are named {patch.name}. Change one's Patch-Name line."
            )
        commits[patch.name] = patch
    report = [f"Wrote the {len(commits)} patches of torch {base.release}."]
    if for_all:
        report += _amend_others(everything, base, list(commits.values()))
    stored = [patch for series in everything.values() for patch in series]
    storage.write(
        everything | {base.release: [_in_hunks(p, stored) for p in commits.values()]}
    )
    return report


def _amend_others(
    everything: dict[str, list[Patch]], base: Base, new: list[Patch]
) -> list[str]:
    amendment = Amendment.between(
        everything.get(base.release, []), new, base.read_unaltered
    )
    report = []
    for release, series in everything.items():
        if release == base.release:
            continue
        try:
            everything[release] = amendment.apply(series)
        except HookDiffers as cause:
            report.append(f"Left torch {release} as it was: {cause}.")
        if everything[release] != series:
            report.append(
                f"Amended torch {release}. Delete its old commits before you edit it."
            )
    return report


def _in_hunks(patch: Patch, stored: Sequence[Patch]) -> Patch:
    versions = [other for other in stored if other.name == patch.name]
    files = {
        path: cut(
            whole,
            dict.fromkeys(h for other in versions for h in other.files.get(path, ())),
        )
        for path, (whole,) in patch.files.items()
    }
    return Patch(patch.name, patch.message, files)


def _require_checkout() -> None:
    if not IN_CHECKOUT:
        raise TillerError(
            "patches are edited in a checkout. Clone torch-tiller and run: pip install -e ."
        )


def open_base(base: Base, directory: Path) -> Repository:
    _require_checkout()
    if directory.exists() and any(directory.iterdir()):
        raise TillerError(
            f"{directory} is not empty. Save its commits with torch-tiller refresh, "
            "or delete it to start again."
        )
    directory.mkdir(parents=True, exist_ok=True)
    repository = Repository(directory)
    try:
        repository.run("init", "--quiet", "--initial-branch=series")
    except TillerError:
        shutil.rmtree(directory)
        raise
    sources = {
        path: Path(entry).read_bytes()
        for path, entry in base.walk()
        if path.endswith(".py")
    }
    repository.commit(sources, f"torch {base.release}")
    repository.run("tag", "base")
    return repository


def _as_patch(repository: Repository, commit: str) -> Patch:
    """Return the commit with one hunk for each file, whose context is all of that file."""
    message = repository.text("log", "-1", "--format=%B", commit)
    subject = message.partition("\n")[0]
    if subject.startswith(("fixup!", "squash!", "amend!")):
        raise TillerError(
            f"'{subject}' is not squashed. Run: git rebase -i --autosquash base"
        )
    change = (f"{commit}^", commit)
    if moved := repository.text(
        "diff", "--name-only", "--no-renames", "--diff-filter=m", *change
    ):
        raise TillerError(
            f"'{subject}' adds or removes {moved.splitlines()[0]}. Patches only change "
            "PyTorch's files; put whole files under torch/ in the checkout."
        )
    trailer = _NAME_TRAILER.search(message)
    stem = trailer[1].removesuffix(".patch") if trailer else subject
    name = "-".join(re.findall(r"[a-z0-9]+", stem.lower())) + ".patch"
    if not (diff := repository.run("diff", "--unified=1000000", *change)):
        raise TillerError(
            f"'{subject}' changes nothing. Port its hunks, or drop the commit."
        )
    return Patch(
        name,
        _NAME_TRAILER.sub("", message).strip(),
        Patch.parse(name, diff + END).files,
    )

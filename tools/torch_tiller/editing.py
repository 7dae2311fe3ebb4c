"""Opens a release's patches as git commits, and writes the commits back as patches."""

from __future__ import annotations

import functools
import itertools
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from .base import Base
from .errors import PatchDoesNotApply, TillerError
from .git import Repository
from .patch import END, Patch
from .series import IN_CHECKOUT, SOURCE, Series, release_order, releases

_NAME_TRAILER = re.compile(r"^Patch-Name: *(.*?) *$", re.MULTILINE)


def default_directory(base: Base) -> Path:
    return SOURCE / ".tiller" / base.release


def edit(base: Base, directory: Path) -> None:
    series = Series.load(base.release)
    series.changes(base)  # refuses an altered base or a damaged patch before anything is written
    repository = open_base(base, directory)
    for patch in series.patches():
        commit_patch(repository, patch, patch.apply(repository.read))


def commit_patch(repository: Repository, patch: Patch, files: dict[str, bytes]) -> None:
    repository.commit(files, f"{patch.message}\n\nPatch-Name: {patch.name}")


def refresh(base: Base, directory: Path) -> list[str]:
    """Rewrites the base's series from the commits, and returns the patches' names."""
    _require_checkout()
    repository = Repository(directory)
    if not (directory / ".git").is_dir():
        raise TillerError(f"{directory} holds no commits. Open them with: torch-tiller edit")
    if repository.text("log", "-1", "--format=%s", "base") != f"torch {base.release}":
        raise TillerError(
            f"{directory} was not opened on torch {base.release}. "
            "Run refresh in the environment that ran edit."
        )
    if repository.text("status", "--porcelain") or not repository.text("branch", "--show-current"):
        raise TillerError(
            f"{directory} has uncommitted changes or an unfinished rebase. Finish that first."
        )

    everything = {release: Series.load(release).texts for release in releases()}
    texts: dict[str, bytes] = {}
    for commit in repository.text("rev-list", "--reverse", "base..HEAD").split():
        patch = _as_patch(repository, commit)
        if patch.name in texts:
            raise TillerError(f"two commits are named {patch.name}. Change one's Patch-Name line.")
        known = [other[patch.name] for other in everything.values() if patch.name in other]
        texts[patch.name] = next(
            (text for text in known if _is_equivalent(text, patch, repository, commit)), patch.text
        )
    everything[base.release] = texts
    _write_all({release: everything[release] for release in sorted(everything, key=release_order)})
    return list(texts)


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
        path: Path(entry).read_bytes() for path, entry in base.walk() if path.endswith(".py")
    }
    repository.commit(sources, f"torch {base.release}")
    repository.run("tag", "base")
    return repository


def _as_patch(repository: Repository, commit: str) -> Patch:
    message = repository.text("log", "-1", "--format=%B", commit)
    subject = message.partition("\n")[0]
    if subject.startswith(("fixup!", "squash!", "amend!")):
        raise TillerError(f"'{subject}' is not squashed. Run: git rebase -i --autosquash base")
    change = (f"{commit}^", commit)
    if moved := repository.text("diff", "--name-only", "--no-renames", "--diff-filter=m", *change):
        raise TillerError(
            f"'{subject}' adds or removes {moved.splitlines()[0]}. Patches only change "
            "PyTorch's files; put whole files under torch/ in the checkout."
        )
    trailer = _NAME_TRAILER.search(message)
    stem = trailer[1].removesuffix(".patch") if trailer else subject
    name = "-".join(re.findall(r"[a-z0-9]+", stem.lower())) + ".patch"
    heading, before = _NAME_TRAILER.sub("", message).strip().encode(), _before(repository, commit)

    def with_context(lines: int) -> Patch:
        diff = repository.run("diff", f"--unified={lines}", *change)
        if not diff:
            raise TillerError(f"'{subject}' changes nothing. Port its hunks, or drop the commit.")
        # Blob ids and function headings differ between releases that can share the patch.
        diff = re.sub(rb"(?m)^index \S+ \d+\n", b"", diff)
        diff = re.sub(rb"(?m)^(@@ [^@]+ @@).*$", rb"\1", diff)
        return Patch.parse(name, heading + b"\n\n" + diff + END)

    return next(p for p in map(with_context, itertools.count(2)) if not p.is_ambiguous(before))


def _before(repository: Repository, commit: str) -> Callable[[str], bytes]:
    return functools.cache(lambda path: repository.run("show", f"{commit}^:{path}"))


def _is_equivalent(text: bytes, patch: Patch, repository: Repository, commit: str) -> bool:
    other = Patch.parse(patch.name, text)
    if other.message != patch.message or other.files.keys() != patch.files.keys():
        return False
    before = _before(repository, commit)
    try:
        return not other.is_ambiguous(before) and other.apply(before) == patch.apply(before)
    except PatchDoesNotApply:
        return False


def _write_all(everything: dict[str, dict[str, bytes]]) -> None:
    """Stores each distinct patch once, with the first release that uses it."""
    root = SOURCE / "patches"
    homes: dict[tuple[str, bytes], Path] = {}
    for release, texts in everything.items():
        (root / release).mkdir(exist_ok=True)
        entries = []
        for name, text in texts.items():
            home = homes.setdefault((name, text), root / release / name)
            home.write_bytes(text)
            shared = home.parent.name != release
            entries.append(f"../{home.parent.name}/{name}\n" if shared else f"{name}\n")
        (root / release / "series").write_text("".join(entries))
    for stale in set(root.glob("*/*.patch")) - set(homes.values()):
        stale.unlink()

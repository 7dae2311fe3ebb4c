"""The shadow tree: a second ``torch`` directory in the user's cache, with the series on top."""

from __future__ import annotations

import compileall
import fcntl
import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from stat import S_ISLNK

from .base import Base
from .errors import CacheNotWritable, TillerError
from .series import Series


# Marks a directory as a tree, and names the installation that it was built from.
MARKER = "torch-tiller-base"
# Lists the tree's files, each with its size and whether the series changes it.
_MANIFEST = "torch-tiller-files.json"


def cache_directory() -> Path:
    if chosen := os.environ.get("TORCH_TILLER_CACHE"):
        return Path(chosen).absolute()
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        / "torch-tiller"
    )


def is_tree(path: str | Path) -> bool:
    return os.path.isfile(os.path.join(path, MARKER))


def list_trees() -> Iterator[tuple[Path, Path, bool]]:
    """Each tree, its base's directory, and whether an environment may still use it."""
    try:
        current = Tree.for_environment()
    except TillerError:
        current = None
    for path in sorted(filter(is_tree, cache_directory().glob("[!.]*"))):
        site = Path((path / MARKER).read_text().removesuffix("\n"))
        if current and site == current.base.site:
            yield path, site, path == current.path
        else:  # only the other environment can tell which of its trees is current
            yield path, site, (site / "torch").is_dir()


def remove_tree(path: Path) -> None:
    (path / MARKER).unlink()  # first, so that a half-removed tree is never loaded
    shutil.rmtree(path)


@dataclass(frozen=True)
class Tree:
    base: Base
    series: Series

    @staticmethod
    def for_environment() -> Tree:
        base = Base.find()
        return Tree(base, Series.load(base.release))

    @cached_property
    def path(self) -> Path:
        """The entry for ``sys.path``."""
        key = hashlib.sha256(
            (self.base.stamp() + self.series.digest()).encode()
        ).hexdigest()
        return cache_directory() / f"{self.base.release}-{key[:16]}"

    def is_intact(self) -> bool:
        """Return whether the tree is whole, and holds the base's files as they are now.

        A cache cleaner removes single files, and without ``torch/__init__.py`` Python would go on
        to the stock package. This costs one ``lstat`` a file while the times agree.
        """
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
            return is_tree(self.path) and all(self._holds(*row) for row in manifest)
        except (OSError, ValueError):
            return False

    def _holds(self, path: str, size: int, is_changed: bool) -> bool:
        copy, original = os.lstat(f"{self.path}/{path}"), self.base.stats.get(path)
        if copy.st_size != size:
            return False
        if (
            not original
            or S_ISLNK(copy.st_mode)
            or copy.st_mtime_ns == original.st_mtime_ns
        ):
            return True
        if is_changed:
            self.base.read_unaltered(path)
            return True
        return filecmp.cmp(self.path / path, self.base.site / path, shallow=False)

    def ensure(self) -> Path:
        if not self.is_intact():
            changes = self.series.changes(self.base)
            try:
                self._build_once(changes)
            except OSError as error:
                action = "repair" if os.path.isdir(self.path) else "build"
                raise CacheNotWritable(
                    f"cannot {action} the patched torch in {self.path.parent}: {error}. "
                    "Set TORCH_TILLER_CACHE to a writable directory with 200 MB free."
                ) from None
        return self.path

    def environment(self) -> dict[str, str]:
        """``os.environ``, with this tree as the only one on the path."""
        if os.pathsep in str(self.path):
            raise CacheNotWritable(
                f"PYTHONPATH cannot hold {self.path}. "
                f"Set TORCH_TILLER_CACHE to a directory without '{os.pathsep}' in its name."
            )
        inherited = os.environ.get("PYTHONPATH")
        kept = (
            [p for p in inherited.split(os.pathsep) if not is_tree(p)]
            if inherited
            else []
        )
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(self.ensure()), *kept]),
        }

    def _build_once(self, changes: dict[str, bytes]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        staging = self.path.parent / ".building"
        with open(self.path.parent / ".lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # A build that was killed may have left this.
            shutil.rmtree(staging, ignore_errors=True)
            if self.is_intact():
                return
            try:
                self._populate(staging, changes)
                shutil.rmtree(self.path, ignore_errors=True)  # a damaged tree
                staging.rename(self.path)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _populate(self, root: Path, changes: dict[str, bytes]) -> None:
        entries = {
            path: entry for path, entry in self.base.walk() if path not in changes
        }
        for directory in sorted(
            {os.path.dirname(path) for path in [*entries, *changes]}
        ):
            (root / directory).mkdir(parents=True, exist_ok=True)
            self._link_bytecode(directory, root, changes)
        for path, entry in entries.items():
            if entry.is_dir() or path.endswith((".so", ".dylib")):
                os.symlink(entry.path, f"{root}/{path}")
            else:
                shutil.copyfile(entry.path, f"{root}/{path}")
                self._keep_time(root, path)
        for path, content in changes.items():
            (root / path).write_bytes(content)
            self._keep_time(root, path)
            # As pip does, for read-only images and for PYTHONDONTWRITEBYTECODE.
            compileall.compile_file(root / path, quiet=2)
        rows = [
            (p, os.lstat(f"{root}/{p}").st_size, p in changes)
            for p in [*entries, *changes]
        ]
        (root / _MANIFEST).write_text(json.dumps(rows))
        (root / MARKER).write_text(f"{self.base.site}\n")

    def _keep_time(self, root: Path, path: str) -> None:
        """The base's bytecode is valid only for its time, which ``is_intact`` compares too."""
        if stat := self.base.stats.get(path):
            os.utime(f"{root}/{path}", ns=(stat.st_atime_ns, stat.st_mtime_ns))

    def _link_bytecode(
        self, directory: str, root: Path, changes: dict[str, bytes]
    ) -> None:
        """Python replaces bytecode by renaming, so it never writes through these links."""
        source = self.base.site / directory / "__pycache__"
        if source.is_dir():
            target = root / directory / "__pycache__"
            target.mkdir()
            for name in os.listdir(source):
                if f"{directory}/{name.partition('.')[0]}.py" not in changes:
                    os.symlink(f"{source}/{name}", f"{target}/{name}")

"""The shadow tree: a second ``torch`` directory in the user's cache, with the series on top."""

from __future__ import annotations

import compileall
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .base import Base
from .errors import CacheNotWritable, TillerError
from .series import Series

# Marks a directory as a tree, and names the installation that it was built from.
MARKER = "torch-tiller-base"


def cache_directory() -> Path:
    if chosen := os.environ.get("TORCH_TILLER_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch-tiller"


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
        key = hashlib.sha256((self.base.stamp() + self.series.digest()).encode()).hexdigest()
        return cache_directory() / f"{self.base.release}-{key[:16]}"

    def ensure(self) -> Path:
        if not is_tree(self.path):
            changes = self.series.changes(self.base)
            try:
                self._build_once(changes)
            except OSError as error:
                raise CacheNotWritable(
                    f"cannot build the patched torch in {self.path.parent}: {error}. "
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
        kept = [p for p in inherited.split(os.pathsep) if not is_tree(p)] if inherited else []
        return {**os.environ, "PYTHONPATH": os.pathsep.join([str(self.ensure()), *kept])}

    def _build_once(self, changes: dict[str, bytes]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        staging = self.path.parent / ".building"
        with open(self.path.parent / ".lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(staging, ignore_errors=True)  # left by a build that was killed
            if is_tree(self.path):
                return
            try:
                self._populate(staging, changes)
                shutil.rmtree(self.path, ignore_errors=True)  # a tree that lost its marker
                staging.rename(self.path)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _populate(self, root: Path, changes: dict[str, bytes]) -> None:
        entries = {path: entry for path, entry in self.base.walk() if path not in changes}
        for directory in sorted({os.path.dirname(path) for path in [*entries, *changes]}):
            (root / directory).mkdir(parents=True, exist_ok=True)
            self._link_bytecode(directory, root, changes)
        for path, entry in entries.items():
            if entry.is_dir() or path.endswith((".so", ".dylib")):
                os.symlink(entry.path, f"{root}/{path}")
            else:
                stat = entry.stat()
                shutil.copyfile(entry.path, f"{root}/{path}")
                # Bytecode is valid only while its source keeps its modification time.
                os.utime(f"{root}/{path}", ns=(stat.st_atime_ns, stat.st_mtime_ns))
        for path, content in changes.items():
            (root / path).write_bytes(content)
            # As pip does, for read-only images and for PYTHONDONTWRITEBYTECODE.
            compileall.compile_file(root / path, quiet=2)
        (root / MARKER).write_text(f"{self.base.site}\n")

    def _link_bytecode(self, directory: str, root: Path, changes: dict[str, bytes]) -> None:
        """Python replaces bytecode by renaming, so it never writes through these links."""
        source = self.base.site / directory / "__pycache__"
        if source.is_dir():
            target = root / directory / "__pycache__"
            target.mkdir()
            for name in os.listdir(source):
                if f"{directory}/{name.partition('.')[0]}.py" not in changes:
                    os.symlink(f"{source}/{name}", f"{target}/{name}")

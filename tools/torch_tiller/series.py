"""What goes on top of a base: our whole files, and the patches for its release."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from .base import Base
from .errors import DamagedPatch, PatchDoesNotApply, UnsupportedBase
from .patch import Patch
from .release_ranges import release_order


_PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (_PACKAGE / "data").is_dir()
# Holds torch/, patches/, examples/ and, for export, test/.
SOURCE = _PACKAGE.parents[1] if IN_CHECKOUT else _PACKAGE / "data"


def lines_of(name: str) -> list[str]:
    """Return the lines of a list in ``patches/``, without their comments."""
    lines = (SOURCE / "patches" / name).read_text("utf-8-sig").splitlines()
    return [line.partition("#")[0].strip() for line in lines]


def releases() -> list[str]:
    return sorted(filter(None, lines_of("releases")), key=release_order)


def listed_files() -> list[Path]:
    """Return all patches, in the order in which every release takes those that it needs."""
    names = (line for line in lines_of("features") if not line.startswith(tuple("[>+")))
    return [SOURCE / "patches" / name for name in names if name.endswith(".patch")]


def apply_all(
    patches: Iterable[Patch], read: Callable[[str], bytes], may_guess: bool = False
) -> dict[str, bytes]:
    changed: dict[str, bytes] = {}

    def current(path: str) -> bytes:
        return changed[path] if path in changed else read(path)

    for patch in patches:
        if not may_guess and patch.is_ambiguous(current):
            raise DamagedPatch(
                f"a hunk of {patch.name} fits in two places. Check its place with "
                "torch-tiller edit; torch-tiller refresh then gives it more context."
            )
        changed |= patch.apply(current)
    return changed


@dataclass(frozen=True)
class Series:
    release: str
    texts: dict[str, bytes]  # by patch name, in order
    files: dict[str, bytes]

    @staticmethod
    def load(release: str) -> Series:
        if release not in (supported := releases()):
            raise UnsupportedBase(
                f"torch {release} is not supported; the series has {', '.join(supported)}. "
                f"Install one with: pip install torch=={supported[-1]}"
            )
        try:
            texts = {path.name: path.read_bytes() for path in listed_files()}
        except OSError as error:
            raise DamagedPatch(
                f"patches/features lists {error.filename}, which cannot be read. "
                "Restore it from version control, or reinstall torch-tiller."
            ) from None
        paths = sorted(SOURCE.glob("torch/**/*.py"))
        files = {
            path.relative_to(SOURCE).as_posix(): path.read_bytes() for path in paths
        }
        return Series(release, texts, files)

    def patches(self) -> list[Patch]:
        parsed = (
            Patch.parse(name, text, self.release) for name, text in self.texts.items()
        )
        return [patch for patch in parsed if patch.files]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, content in [*self.texts.items(), *self.files.items()]:
            digest.update(f"{name}\0{len(content)}\0".encode() + content)
        return digest.hexdigest()

    def changes(self, base: Base, may_guess: bool = False) -> dict[str, bytes]:
        """Every file that differs from the base. A guess places a hunk by its line number."""
        for path in self.files.keys() & base.recorded_hashes.keys():
            # Replacing it would silently drop the user's edit.
            base.read_unaltered(path)
        try:
            return (
                apply_all(self.patches(), base.read_unaltered, may_guess) | self.files
            )
        except PatchDoesNotApply as error:
            raise base.altered(str(error)) from None

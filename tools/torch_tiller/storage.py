"""Writes ``patches/``: one file for each patch, with each hunk once, and the lists of them and of releases."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from .errors import TillerError
from .patch import END, Hunk, Patch
from .release_ranges import label_for, release_order
from .series import lines_of, listed_files, SOURCE


def write(everything: Mapping[str, Sequence[Patch]]) -> None:
    """Replace the stored patches by these, which are given for each release in its order."""
    root = SOURCE / "patches"
    versions: dict[str, dict[str, Patch]] = {}
    for release in sorted(everything, key=release_order):
        for patch in everything[release]:
            versions.setdefault(patch.name, {})[release] = patch
    supported = sorted(everything, key=release_order)
    texts = {root / name: render(own, supported) for name, own in versions.items()}
    listed, features = listed_files(), _features(everything)
    for path, text in texts.items():
        if path.exists() and path not in listed and path.read_bytes() != text:
            raise TillerError(
                f"{path} is in no series, and would be overwritten. Move it away."
            )
    for path, text in texts.items():
        path.write_bytes(text)
    (root / "features").write_text(features, "utf-8")
    (root / "releases").write_text("".join(f"{x}\n" for x in supported))
    for stale in set(listed) - set(texts):
        stale.unlink()


def _features(everything: Mapping[str, Sequence[Patch]]) -> str:
    """Return that list without the patches that have gone, and with each new one in its place."""
    lines = (SOURCE / "patches/features").read_text("utf-8-sig").splitlines()
    entries = lines_of("features")
    for release, patches in everything.items():
        after = -1
        for name in (patch.name for patch in patches):
            if name not in entries:
                lines.insert(after + 1, name)
                entries.insert(after + 1, name)
            elif entries.index(name) < after:
                raise TillerError(
                    f"torch {release} now has {name} after {entries[after]}, but all releases share one "
                    "order. Move its line in patches/features too."
                )
            after = entries.index(name)
    gone = {path.name for path in listed_files()}
    gone -= {patch.name for patches in everything.values() for patch in patches}
    return "".join(
        f"{x}\n" for x, y in zip(lines, entries, strict=True) if y not in gone
    )


def render(versions: Mapping[str, Patch], supported: Sequence[str]) -> bytes:
    """Return the one file for a patch, given what it is on each release, the oldest first."""
    for patch in versions.values():
        if re.search(r"(?m)^(@@ [-\d]|diff --git |--- a/)", patch.message):
            raise TillerError(
                f"a line in the message of {patch.name} would be read as part of a diff. Indent it."
            )
    paths = sorted({path for patch in versions.values() for path in patch.files})
    diffs = (part for path in paths for part in _diff(path, versions, supported))
    return b"".join([*_messages(versions), *diffs, END])


def _messages(versions: Mapping[str, Patch]) -> Iterator[bytes]:
    users: dict[str, list[str]] = {}
    for release, patch in versions.items():
        users.setdefault(patch.message, []).append(release)
    for message, own in users.items():
        if label := label_for(own, list(versions)):
            yield f"@@ {label}\n".encode()
        yield f"{message}\n\n".encode()


def _diff(
    path: str, versions: Mapping[str, Patch], supported: Sequence[str]
) -> Iterator[bytes]:
    users: dict[Hunk, list[str]] = {}
    for release, patch in versions.items():
        for hunk in patch.files.get(path, ()):
            users.setdefault(hunk, []).append(release)
    # Hunks that make one change in different contexts go side by side.
    forms: dict[tuple[bytes, ...], list[Hunk]] = {}
    for hunk in sorted(
        users, key=lambda h: (release_order(users[h][0]), h.old_start, h.lines)
    ):
        forms.setdefault(tuple(x for x in hunk.lines if x[:1] != b" "), []).append(hunk)
    yield f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n".encode()
    for group in sorted(forms.values(), key=lambda group: group[0].old_start):
        for hunk in group:
            ranges = (
                f"-{hunk.old_start},{len(hunk.old)} +{hunk.new_start},{len(hunk.new)}"
            )
            yield f"@@ {ranges} @@ {label_for(users[hunk], supported)}".strip().encode()
            yield b"\n"
            for line in hunk.lines:
                yield (
                    line
                    if line.endswith(b"\n")
                    else line + b"\n\\ No newline at end of file\n"
                )

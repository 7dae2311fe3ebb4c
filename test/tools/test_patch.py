import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from torch_tiller.cutting import cut
from torch_tiller.errors import DamagedPatch, PatchDoesNotApply
from torch_tiller.git import Repository
from torch_tiller.patch import END, Patch, split_lines
from torch_tiller.storage import render


PATH = "torch/module.py"
# Few distinct lines, so that context repeats; and some that look like a patch's own syntax.
LINES = [
    b"a\n",
    b"b\n",
    b"c\n",
    b"\n",
    b"-- \n",
    b"@@ -1 +1 @@\n",
    b"x\r\n",
    b"\\ y\n",
    b"\x0cz\n",
]
lines = st.lists(st.sampled_from(LINES), min_size=1, max_size=25)
endings = st.sampled_from([b"", b"no newline"])


@st.composite
def edited(draw, original):
    result = list(original)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(result)))
        result[at : at + draw(st.integers(0, 2))] = draw(
            st.lists(st.sampled_from(LINES), max_size=2)
        )
    return result


@st.composite
def changes(draw):
    old, ending = draw(lines), draw(endings)
    before = b"".join(old) + ending
    after = b"".join(draw(edited(old))) + draw(st.just(ending) | endings)
    assume(before != after)
    elsewhere = b"".join(draw(st.just(old) | edited(old))) + ending
    return before, after, elsewhere


def diff(before, after, context=2):
    with tempfile.TemporaryDirectory() as root:
        for side, content in (("a", before), ("b", after)):
            Path(root, side, PATH).parent.mkdir(parents=True)
            Path(root, side, PATH).write_bytes(content)
        command = ["git", "diff", "--no-index", "--no-prefix", f"-U{context}"]
        command += [f"a/{PATH}", f"b/{PATH}"]
        return (
            b"Subject\n\n"
            + subprocess.run(command, cwd=root, capture_output=True).stdout
            + END
        )


def git_apply(text, content):
    with tempfile.TemporaryDirectory() as root:
        Repository(Path(root)).run("init", "--quiet")
        Path(root, PATH).parent.mkdir()
        Path(root, PATH).write_bytes(content)
        done = subprocess.run(
            ["git", "apply", "-"], cwd=root, input=text, capture_output=True
        )
        return None if done.returncode else Path(root, PATH).read_bytes()


def our_apply(text, content):
    try:
        return Patch.parse("test.patch", text).apply(lambda path: content)[PATH]
    except PatchDoesNotApply:
        return None


@settings(max_examples=250)
@given(changes())
def test_applying_gives_what_git_apply_gives(change):
    before, after, elsewhere = change
    text = diff(before, after)
    assert our_apply(text, before) == after
    assert our_apply(text, elsewhere) == git_apply(text, elsewhere)


@settings(max_examples=100)
@given(changes(), st.data())
def test_a_truncated_patch_is_refused(change, data):
    text = diff(*change[:2])
    length = data.draw(st.integers(0, len(text) - len(END)))
    with pytest.raises(DamagedPatch, match=r"test\.patch is damaged"):
        Patch.parse("test.patch", text[:length])


@settings(max_examples=200)
@given(changes(), st.sampled_from(["drop", "repeat", "garble"]), st.data())
def test_a_patch_with_a_lost_repeated_or_garbled_line_is_refused(change, damage, data):
    parts = split_lines(diff(*change[:2]))
    first = parts.index(f"--- a/{PATH}\n".encode())
    at = data.draw(st.integers(first, len(parts) - 2))
    # A hunk does not count "no newline" notes.
    assume(not parts[at].startswith(b"\\"))
    parts[at] = {"drop": b"", "repeat": parts[at] * 2, "garble": b"?" + parts[at][1:]}[
        damage
    ]
    with pytest.raises(DamagedPatch):
        Patch.parse("test.patch", b"".join(parts))


@pytest.mark.parametrize(
    "path", [b"torch/../setup.py", b"/etc/passwd", b"other/file.py"]
)
def test_a_patch_cannot_reach_outside_torch(path):
    with pytest.raises(DamagedPatch, match="under torch/"):
        Patch.parse("test.patch", diff(b"a\n", b"b\n").replace(PATH.encode(), path))


def in_hunks(before, after, known=()):
    (whole,) = Patch.parse("test.patch", diff(before, after, 1000)).files[PATH]
    return cut(whole, known)


@settings(max_examples=100)
@given(changes())
def test_git_applies_the_hunks_that_we_cut(change):
    before, after, _ = change
    text = render(
        {"1.0": Patch("test.patch", "Subject", {PATH: in_hunks(before, after)})},
        ["1.0"],
    )
    assert git_apply(text, before) == after


@settings(max_examples=150)
@given(changes(), st.data())
def test_each_release_reads_its_own_change_from_the_shared_file(change, data):
    before, after, elsewhere = change
    start, end = (b"".join(data.draw(lines)) for _ in range(2))
    pairs = [
        (before, after),
        (start + before, start + after),
        (elsewhere, end),
        (end, after),
    ]
    pairs = [
        pair for pair in data.draw(st.permutations(pairs * 2)) if pair[0] != pair[1]
    ]
    versions, known = {}, []
    for number, (old, new) in enumerate(pairs, 7):
        known += (hunks := in_hunks(old, new, known))
        versions[f"2.{number}.0"] = Patch(
            "test.patch", f"Subject {len(hunks)}", {PATH: hunks}
        )
    text = render(versions, [*versions])
    assert len(re.findall(rb"(?m)^@@ -", text)) == len(set(known))
    read = {release: Patch.parse("test.patch", text, release) for release in versions}
    for (release, patch), (old, new) in zip(read.items(), pairs, strict=True):
        assert patch.message == versions[release].message
        assert not patch.is_ambiguous({PATH: old}.get)
        assert patch.apply({PATH: old}.get) == {PATH: new}
    assert render(read, [*versions]) == text


def test_only_the_hunk_that_fits_in_two_places_is_widened():
    def source(first, second):
        distinct = [f"line {n}\n" for n in range(20)]
        distinct[10] = first
        return "".join(
            [*distinct, "a\nb\nc\nd\ne\n", "x\ny\n", f"a\nb\n{second}d\ne\nz\n"]
        ).encode()

    hunks = in_hunks(source("one\n", "c\n"), source("two\n", "C\n"))
    assert [len(hunk.old) for hunk in hunks] == [5, 7]


@pytest.mark.parametrize("label", ["1.0 to 2.0", "1.0-", "2.0-1.0", "1.0,", "1.0++"])
def test_a_label_that_is_mistyped_is_refused(label):
    text = diff(b"a\n", b"b\n").replace(b" @@\n", f" @@ {label}\n".encode())
    with pytest.raises(DamagedPatch, match="expected releases, as in"):
        Patch.parse("test.patch", text, "1.0")

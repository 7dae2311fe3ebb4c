import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from torch_tiller.errors import DamagedPatch, PatchDoesNotApply
from torch_tiller.git import Repository
from torch_tiller.patch import END, Patch, split_lines

PATH = "torch/module.py"
# Few distinct lines, so that context repeats; and some that look like a patch's own syntax.
LINES = [b"a\n", b"b\n", b"c\n", b"\n", b"-- \n", b"@@ -1 +1 @@\n", b"x\r\n", b"\\ y\n", b"\x0cz\n"]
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


def diff(before, after):
    with tempfile.TemporaryDirectory() as root:
        for side, content in (("a", before), ("b", after)):
            Path(root, side, PATH).parent.mkdir(parents=True)
            Path(root, side, PATH).write_bytes(content)
        command = ["git", "diff", "--no-index", "--no-prefix", "-U2", f"a/{PATH}", f"b/{PATH}"]
        return b"Subject\n\n" + subprocess.run(command, cwd=root, capture_output=True).stdout + END


def git_apply(text, content):
    with tempfile.TemporaryDirectory() as root:
        Repository(Path(root)).run("init", "--quiet")
        Path(root, PATH).parent.mkdir()
        Path(root, PATH).write_bytes(content)
        done = subprocess.run(["git", "apply", "-"], cwd=root, input=text, capture_output=True)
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
    cut = data.draw(st.integers(0, len(text) - len(END)))
    with pytest.raises(DamagedPatch, match=r"test\.patch is damaged"):
        Patch.parse("test.patch", text[:cut])


@settings(max_examples=200)
@given(changes(), st.sampled_from(["drop", "repeat", "garble"]), st.data())
def test_a_patch_with_a_lost_repeated_or_garbled_line_is_refused(change, damage, data):
    parts = split_lines(diff(*change[:2]))
    first = parts.index(f"--- a/{PATH}\n".encode())
    at = data.draw(st.integers(first, len(parts) - 2))
    assume(not parts[at].startswith(b"\\"))  # "no newline" notes are not counted by a hunk
    parts[at] = {"drop": b"", "repeat": parts[at] * 2, "garble": b"?" + parts[at][1:]}[damage]
    with pytest.raises(DamagedPatch):
        Patch.parse("test.patch", b"".join(parts))


@pytest.mark.parametrize("path", [b"torch/../setup.py", b"/etc/passwd", b"other/file.py"])
def test_a_patch_cannot_reach_outside_torch(path):
    with pytest.raises(DamagedPatch, match="under torch/"):
        Patch.parse("test.patch", diff(b"a\n", b"b\n").replace(PATH.encode(), path))

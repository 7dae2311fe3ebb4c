"""Releases share the hunks that they have in common, and a change to those is made once."""

import re
import shutil

import pytest

from torch_tiller.git import Repository


MIDDLE = "".join(f"n{n} = {n}\n" for n in range(10))


def source(below="n = 0"):
    """The first patch adds a line at each mark, and the second one more at the first mark."""
    return (
        f"a = 1\nb = 2\nc = 3\nhooks = []\n<>{below}\n{MIDDLE}<>d = 4\ne = 5\nf = 6\n"
    )


def commit_hooks(
    sandbox, release, text, first="hooks.append('first')\n", last="hooks.append(0)\n"
):
    """Install the release, and make the two patches its only commits."""
    shutil.rmtree(sandbox.checkout / ".tiller", ignore_errors=True)
    sandbox.install(release, other=text.replace("<>", ""))
    known = (sandbox.checkout / "patches/releases").read_text().split()
    sandbox.run("edit" if release in known else "port")
    commits = Repository(sandbox.checkout / ".tiller" / release)
    commits.run("reset", "--hard", "base")
    for subject, hooks in ("First", first), ("Second", first + "hooks.append(2)\n"):
        content = text.replace("<>", hooks, 1).replace("<>", last)
        commits.commit({"torch/other.py": content.encode()}, subject)
    return commits


def hooks_on(sandbox, release, text):
    sandbox.install(release, other=text.replace("<>", ""))
    return sandbox.output("run", "-c", "from torch.other import hooks; print(*hooks)")


def stored(sandbox):
    return {
        path.name: path.read_text() for path in sandbox.checkout.glob("patches/*.patch")
    }


def labels(sandbox):
    return re.findall(r"(?m)^@@ -.* @@ ?(.*)$", stored(sandbox)["first.patch"])


@pytest.fixture
def two_releases(sandbox):
    for release, text in ("9.1.0", source()), ("9.2.0", source("m = 0")):
        commit_hooks(sandbox, release, text)
        sandbox.output("refresh")
    return sandbox


def test_a_release_adds_only_the_hunks_that_differ(two_releases):
    sandbox, before = two_releases, stored(two_releases)
    assert labels(sandbox) == ["9.1.0", "9.2.0+", ""]
    moved = "# a new line\n" * 30 + source("m = 0")
    sandbox.install("9.10.0", other=moved.replace("<>", "")).output("port")
    assert stored(sandbox) == before
    sandbox.install("9.3.0", other=source().replace("<>", "")).output("port")
    assert labels(sandbox) == ["9.1.0, 9.3.0", "9.2.0, 9.10.0+", ""]
    assert (
        hooks_on(sandbox, "9.10.0", moved)
        == hooks_on(sandbox, "9.3.0", source())
        == "first 2 0"
    )


@pytest.mark.parametrize(
    ("first", "hooks"),
    [
        ("hooks.append('1st')\n", "1st 2 0"),
        ("hooks.append('first')\nhooks.append(1)\n", "first 1 2 0"),
        ("hooks.append(1)\nhooks.append('first')\n", "1 first 2 0"),
        ("hooks += [\n    'x',\n    'y',\n]\n", "x y 2 0"),
        ("", "2 0"),
    ],
)
def test_a_hook_is_changed_once_for_all_releases(two_releases, first, hooks):
    sandbox = two_releases
    commits = commit_hooks(sandbox, "9.1.0", source(), first)
    commits.run("commit", "--amend", "--message=Second\n\nReworded.")
    report = sandbox.output("refresh", "--all")
    assert hooks_on(sandbox, "9.1.0", source()) == hooks
    if first:
        assert "Amended torch 9.2.0" in report
        assert hooks_on(sandbox, "9.2.0", source("m = 0")) == hooks
        assert stored(sandbox)["second.patch"].startswith("Second\n\nReworded.\n\ndiff")
    else:
        assert "Left torch 9.2.0 as it was" in report
        assert hooks_on(sandbox, "9.2.0", source("m = 0")) == "first 2 0"


def test_a_shared_hunk_stays_shared_when_it_is_changed_for_all(two_releases):
    commit_hooks(
        two_releases, "9.1.0", source(), last="hooks.append(8)\nhooks.append(9)\n"
    )
    two_releases.output("refresh", "--all")
    assert labels(two_releases) == ["9.1.0", "9.2.0+", ""]
    assert hooks_on(two_releases, "9.2.0", source("m = 0")) == "first 2 8 9"


def test_a_release_with_a_hook_of_its_own_gets_no_part_of_the_change(two_releases):
    sandbox = two_releases
    commit_hooks(sandbox, "9.2.0", source("m = 0"), last="hooks.append('own')\n")
    sandbox.output("refresh")
    commit_hooks(
        sandbox, "9.1.0", source(), "hooks.append('1st')\n", "hooks.append(9)\n"
    )
    assert "Left torch 9.2.0 as it was: first.patch has other" in sandbox.output(
        "refresh", "--all"
    )
    assert hooks_on(sandbox, "9.1.0", source()) == "1st 2 9"
    assert hooks_on(sandbox, "9.2.0", source("m = 0")) == "first 2 own"


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        ("n5 = 5", "n5 = 6", "--amend"),
        ("n5", "x = 1\nn5", "--amend"),
        ("(2)", "(3)", "--no-edit"),
    ],
)
def test_a_change_that_needs_the_other_bases_is_refused(
    two_releases, old, new, options
):
    commits, before = (
        commit_hooks(two_releases, "9.1.0", source()),
        stored(two_releases),
    )
    path = commits.path / "torch/other.py"
    path.write_text(path.read_text().replace(old, new))
    commits.run(
        "commit",
        "--all",
        options,
        "--message",
        "Second" if "amend" in options else "Third",
    )
    assert "edit each base" in two_releases.refusal("refresh", "--all")
    assert stored(two_releases) == before

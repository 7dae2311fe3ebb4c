import pytest

from torch_tiller.git import Repository


@pytest.fixture
def commits(sandbox):
    sandbox.install(other="x = 1\n").output("edit")
    return Repository(sandbox.checkout / ".tiller/9.1.0")


def patches(sandbox):
    root = sandbox.checkout / "patches"
    return {
        str(path.relative_to(root)): path.read_text()
        for path in root.rglob("*")
        if path.is_file()
    }


def test_edit_then_refresh_changes_nothing(sandbox, commits):
    assert commits.text("log", "--format=%s").splitlines() == [
        "Greet loudly",
        "torch 9.1.0",
    ]
    before = patches(sandbox)
    sandbox.output("refresh")
    assert patches(sandbox) == before


def test_a_new_commit_becomes_a_patch_and_a_dropped_one_goes(sandbox, commits):
    commits.run("reset", "--hard", "base")
    commits.commit(
        {"torch/other.py": b"x = 2\n"}, "[core] Raise ../x\n\nBecause two is more."
    )
    sandbox.output("refresh")
    assert set(patches(sandbox)) == {"releases", "features", "core-raise-x.patch"}
    assert patches(sandbox)["features"] == "core-raise-x.patch\n"
    assert "Because two is more." in patches(sandbox)["core-raise-x.patch"]
    code = "import torch, torch.other; print(torch.greeting, torch.other.x)"
    assert sandbox.output("run", "-c", code) == "hello 2"


def test_releases_share_a_patch_until_one_changes_it(sandbox, commits):
    sandbox.write(sandbox.checkout, {"patches/releases": "9.1.0\n9.2.0\n"})
    sandbox.output("refresh")
    assert patches(sandbox)["greet.patch"].count("HELLO") == 1
    (commits.path / "torch/__init__.py").write_text('greeting = "AHOY"\nanswer = 42\n')
    commits.run("commit", "--all", "--amend", "--no-edit")
    sandbox.output("refresh")
    assert sandbox.greeting() == "AHOY"
    assert sandbox.install("9.2.0").greeting() == "HELLO"


def test_a_patch_of_one_release_is_listed_in_its_place_and_keeps_it(sandbox, commits):
    sandbox.write(sandbox.checkout, {"patches/releases": "9.1.0\n9.2.0\n"})
    commits.commit({"torch/other.py": b"x = 2\n"}, "Raise")
    sandbox.output("refresh")
    assert (before := patches(sandbox))["features"] == "greet.patch\nraise.patch\n"
    first, second = commits.text("rev-list", "--reverse", "base..").split()
    commits.run("reset", "--hard", "base")
    commits.run("cherry-pick", second, first)
    assert "Move its line in patches/features" in sandbox.refusal("refresh")
    assert patches(sandbox) == before
    code = "import torch.other; print(torch.other.x)"
    assert sandbox.install("9.2.0", other="x = 1\n").output("run", "-c", code) == "1"


def test_unsaved_work_is_never_lost(sandbox, commits):
    before = patches(sandbox)
    (commits.path / "torch/other.py").write_text("x = 3\n")
    assert "uncommitted changes" in sandbox.refusal("refresh")
    assert "is not empty" in sandbox.refusal("edit")
    assert commits.read("torch/other.py") == b"x = 3\n"
    assert patches(sandbox) == before


def test_a_commit_that_adds_a_file_is_refused(sandbox, commits):
    commits.commit({"torch/new.py": b"y = 1\n"}, "Add a module")
    assert "put whole files under torch/" in sandbox.refusal("refresh")


def test_a_hunk_whose_context_repeats_keeps_its_place_when_lines_move(sandbox):
    def source(padding, second="1"):
        body = "def {}():\n    a = 0\n    b = 0\n    c = {}\n    d = 0\n    return c\n"
        return (
            "#\n" * padding + body.format("first", "1") + body.format("second", second)
        )

    sandbox.install(other=source(0)).output("edit")
    commits = Repository(sandbox.checkout / ".tiller/9.1.0")
    commits.commit(
        {"torch/other.py": source(0, second="2").encode()}, "Change the second"
    )
    sandbox.output("refresh")
    sandbox.install("9.2.0", other=source(6)).output("port")
    code = "from torch.other import *; print(first(), second())"
    assert sandbox.output("run", "-c", code) == "1 2"


def test_a_file_that_no_series_lists_is_neither_overwritten_nor_removed(
    sandbox, commits
):
    commits.commit({"torch/other.py": b"x = 2\n"}, "Raise")
    sandbox.write(sandbox.checkout, {"patches/raise.patch": "mine"})
    before = patches(sandbox)
    assert "is in no series" in sandbox.refusal("refresh")
    assert patches(sandbox) == before
    (sandbox.checkout / "patches/raise.patch").rename(
        sandbox.checkout / "patches/draft.patch"
    )
    sandbox.output("refresh")
    assert patches(sandbox)["draft.patch"] == "mine"


@pytest.mark.parametrize("line", ["@@ 10.0+", "@@ -1 +1 @@"])
def test_a_message_that_could_not_be_read_back_is_refused(sandbox, commits, line):
    before = patches(sandbox)
    commits.commit({"torch/other.py": b"x = 2\n"}, f"Raise x\n\n{line}\nIt is more.")
    assert "would be read as part of a diff" in sandbox.refusal("refresh")
    assert patches(sandbox) == before


def test_a_hunk_that_fits_in_two_places_does_not_run_until_it_is_refreshed(sandbox):
    sandbox.install(__init__='# above\ngreeting = "hello"\nanswer = 42\n' * 3)
    patch = sandbox.checkout / "patches/greet.patch"
    patch.write_text(
        patch.read_text().replace("-1,2 +1,2 @@", "-7,3 +7,3 @@\n # above")
    )
    assert "fits in two places" in sandbox.refusal("status")
    sandbox.output("edit")
    sandbox.output("refresh")
    assert sandbox.greeting() == "HELLO"

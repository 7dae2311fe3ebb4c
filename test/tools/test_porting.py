from torch_tiller.git import Repository


def upgrade(sandbox, source):
    return sandbox.install("9.2.0", __init__=source)


def test_a_hunk_that_only_moved_is_shared_with_the_new_release(sandbox):
    upgrade(sandbox, 'greeting = "hello"\nanswer = 42\nadded = 1\n').output("port")
    assert (sandbox.checkout / "patches/releases").read_text() == "9.1.0\n9.2.0\n"
    assert sandbox.greeting() == "HELLO"
    assert "has a series already" in sandbox.refusal("port")


def test_a_hunk_whose_context_changed_waits_for_a_check(sandbox):
    done = upgrade(sandbox, 'greeting = "hello"\nanswer = 43\n').run("port")
    assert done.returncode == 1
    assert (
        "greet.patch: torch/__init__.py, near line 1, was placed by less context"
        in done.stdout
    )
    assert "9.2.0 is not supported" in sandbox.refusal("run", "-c", "")
    sandbox.output("refresh")
    assert sandbox.greeting() == "HELLO"


def test_a_hunk_with_no_place_or_two_is_shown_and_left_to_a_person(sandbox):
    done = upgrade(sandbox, 'greeting = "hello"\n' * 2).run("port")
    assert "was not applied" in done.stdout and '+greeting = "HELLO"' in done.stdout
    assert "changes nothing" in sandbox.refusal("refresh")
    commits = Repository(sandbox.checkout / ".tiller/9.2.0")
    (commits.path / "torch/__init__.py").write_text('greeting = "HELLO"\n')
    commits.run("commit", "--all", "--amend", "--no-edit")
    sandbox.output("refresh")
    assert sandbox.greeting() == "HELLO"


def test_a_hunk_that_another_releases_patch_lacks_is_not_dropped_silently(sandbox):
    patch = (sandbox.checkout / "patches/greet.patch").read_text()
    hunk = patch[patch.index("@@") : patch.index("-- \n")]
    later = hunk.replace("hello", "hi").replace("HELLO", "HI")
    both = hunk.replace("@@\n", "@@ 9.1.0\n") + later.replace("@@\n", "@@ 9.3.0\n")
    files = {"releases": "9.1.0\n9.3.0\n", "greet.patch": patch.replace(hunk, both)}
    sandbox.write(sandbox.checkout / "patches", files)
    done = upgrade(sandbox, 'greeting = "hi"\nanswer = 42\n').run("port")
    assert done.returncode == 1 and "was left out, as in another release" in done.stdout


def test_a_hunk_whose_whole_context_now_repeats_is_left_to_a_person(sandbox):
    patch = sandbox.checkout / "patches/greet.patch"
    patch.write_text(
        patch.read_text().replace("-1,2 +1,2 @@", "-2,3 +2,3 @@\n # above")
    )
    done = upgrade(sandbox, '# above\ngreeting = "hello"\nanswer = 42\n' * 2).run(
        "port"
    )
    assert done.returncode == 1 and "was not applied" in done.stdout

import os
import subprocess
import sys

import pytest

from torch_tiller import exporting, series
from torch_tiller.git import Repository


FEATURES = "# a comment\n\ngreet.patch\ntorch/*.py\ntest/core/test_ours.py\n"


def test_git_am_makes_the_patched_tree_with_its_tests(sandbox):
    files = {"patches/features": FEATURES, "test/core/test_ours.py": "assert True\n"}
    sandbox.write(sandbox.checkout, files)
    sandbox.install().output("export", "the commits")
    checkout = Repository(sandbox.site)
    checkout.run("init", "--quiet")
    checkout.commit({}, "stock")
    checkout.run(
        "am", "-k", *map(str, sorted((sandbox.root / "the commits").iterdir()))
    )
    assert checkout.read("torch/__init__.py").startswith(b'greeting = "HELLO"')
    assert checkout.read("torch/ours.py") == b"value = 1\n"
    assert checkout.read("test/core/test_ours.py").startswith(
        b'# Owner(s): ["module: core"]'
    )
    message = checkout.text("log", "-1", "--format=%B")
    assert (
        message.startswith("Greet loudly")
        and "python test/core/test_ours.py" in message
    )


def test_an_exported_test_runs_as_a_script_and_reports_a_failure(sandbox):
    tests = (
        "def test_right():\n    assert True\n\n\ndef test_wrong():\n    assert False\n"
    )
    sandbox.write(
        sandbox.checkout,
        {"patches/features": FEATURES, "test/core/test_ours.py": tests},
    )
    sandbox.install().output("export", "commits")
    Repository(sandbox.site).run("apply", *map(str, sandbox.root.glob("commits/*")))
    # run_tests passes this option, which the conftest.py of a PyTorch checkout defines.
    option = "def pytest_addoption(parser):\n    parser.addoption('--use-main-module', nargs='?')\n"
    sandbox.write(sandbox.site, {"test/conftest.py": option})
    done = subprocess.run(
        [sys.executable, "core/test_ours.py"],
        cwd=sandbox.site / "test",
        env=os.environ | {"CI": ""},  # or else it wants a plugin of that checkout
        capture_output=True,
    )
    assert done.returncode == 1 and b"1 failed, 1 passed" in done.stdout, done.stderr


def test_nothing_is_left_out_or_overwritten(sandbox):
    sandbox.install().write(sandbox.checkout, {"patches/features": "greet.patch\n"})
    assert "has no place for torch/ours.py" in sandbox.refusal("export", "commits")
    assert "is not empty" in sandbox.refusal("export", sandbox.site)


def test_a_commit_may_hold_only_files_and_a_release_skips_a_fix_that_it_has(sandbox):
    features = (
        "alone\nnot-needed.patch\ntorch/unused.py\ntest/core/test_ours.py\n\n"
        "[core] Add ours\n> It is useful.\ntorch/ours.py\ndocs/source/ours.md\n\n"
        "greet.patch\n"
    )
    greet = (sandbox.checkout / "patches/greet.patch").read_text()
    files = {
        "patches/ours.md": "A page\n",
        "patches/not-needed.patch": greet.replace("@@\n", "@@ 9.0.0\n"),
        "torch/unused.py": "",
        "test/core/test_ours.py": "",
    }
    sandbox.write(sandbox.checkout, {"patches/features": features, **files})
    sandbox.install().output("export", "commits")
    first, second = (
        path.read_text() for path in sorted(sandbox.root.glob("commits/*"))
    )
    assert (
        "[core] Add ours\n\nIt is useful." in first and "b/docs/source/ours.md" in first
    )
    assert "Greet loudly" in second and "unused" not in first + second


def test_every_feature_has_tests_and_every_test_of_torch_has_a_feature():
    exported = set()
    for release in series.releases():
        features = list(exporting.features(series.Series.load(release)))
        tests = [path for feature in features for path in feature.tests]
        assert all(feature.tests for feature in features) and len(tests) == len(
            set(tests)
        )
        fixes = [feature.is_alone for feature in features]
        assert fixes == sorted(fixes, reverse=True)
        exported.update(tests)
    found = (
        path.relative_to(series.SOURCE)
        for path in series.SOURCE.glob("test/*/test_*.py")
    )
    ours_alone = "tools", "examples", "released", "adapter"
    expected = [str(path) for path in found if path.parent.name not in ours_alone]
    assert exported == set(expected)


def test_a_part_comes_with_what_it_needs_and_no_more(sandbox):
    features = (
        "= fixes\n\ngreet.patch\n\n"
        "= first\n+ greet.patch\n\n[core] First\ntorch/ours.py\n\n"
        "= other\n\n[core] Other\ntorch/other.py\n\n"
        "= last\n+ first\n\n[core] Last\ntorch/last.py\n"
    )
    files = {"torch/other.py": "", "torch/last.py": "", "patches/features": features}
    sandbox.write(sandbox.checkout, files)
    names = sandbox.install().output("export", "commits", "--part", "last")
    assert [x in names for x in ("Greet", "First", "Last")] == [True] * 3
    assert "Other" not in names
    refusal = sandbox.refusal("export", "more", "--part", "lost")
    assert "fixes, first, other, last" in refusal


@pytest.mark.parametrize(
    "part",
    [
        "region-options",
        "partition-rules",
        "custom-op-autotuning",
        "frozen-layouts",
        "free-symbol-cache",
    ],
)
def test_a_control_brings_neither_trace_reuse_nor_a_kernel(part):
    listed = exporting.features(series.Series.load(series.releases()[-1]))
    paths = [path for x in exporting.needed_for(part, listed) for path in x.files]
    assert paths and not [x for x in paths if "/reuse/" in x or "/fused/" in x]

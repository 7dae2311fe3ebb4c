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
    checkout.run("am", "-k", *map(str, sorted((sandbox.root / "the commits").iterdir())))
    assert checkout.read("torch/__init__.py").startswith(b'greeting = "HELLO"')
    assert checkout.read("torch/ours.py") == b"value = 1\n"
    assert checkout.read("test/core/test_ours.py").startswith(b'# Owner(s): ["module: core"]')
    message = checkout.text("log", "-1", "--format=%B")
    assert message.startswith("Greet loudly") and "pytest test/core/test_ours.py" in message


@pytest.mark.slow
def test_an_exported_test_runs_as_a_script_and_reports_a_failure(sandbox):
    tests = "def test_right():\n    assert True\n\n\ndef test_wrong():\n    assert False\n"
    sandbox.write(sandbox.checkout, {"patches/features": FEATURES, "test/core/test_ours.py": tests})
    sandbox.install().output("export", "commits")
    Repository(sandbox.site).run("apply", *map(str, sandbox.root.glob("commits/*")))
    # run_tests passes this option, which the conftest.py of a PyTorch checkout defines.
    option = "def pytest_addoption(parser):\n    parser.addoption('--use-main-module', nargs='?')\n"
    sandbox.write(sandbox.site, {"test/conftest.py": option})
    done = subprocess.run(
        [sys.executable, "core/test_ours.py"], cwd=sandbox.site / "test", capture_output=True
    )
    assert done.returncode == 1 and b"1 failed, 1 passed" in done.stdout, done.stderr


def test_nothing_is_left_out_or_overwritten(sandbox):
    sandbox.install().write(sandbox.checkout, {"patches/features": "greet.patch\n"})
    assert "has no place for torch/ours.py" in sandbox.refusal("export", "commits")
    assert "is not empty" in sandbox.refusal("export", sandbox.site)


@pytest.mark.parametrize("release", series.releases())
def test_every_feature_has_tests_and_every_test_of_torch_has_a_feature(release):
    features = list(exporting.features(series.Series.load(release)))
    assert all(feature.tests for feature in features)
    found = (path.relative_to(series.SOURCE) for path in series.SOURCE.glob("test/*/test_*.py"))
    ours_alone = "tools", "examples", "released"
    expected = [str(path) for path in found if path.parent.name not in ours_alone]
    assert sorted(path for feature in features for path in feature.tests) == sorted(expected)

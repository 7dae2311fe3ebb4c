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

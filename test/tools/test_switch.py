import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest


GREET = "import torch; print(torch.greeting)"


@pytest.fixture
def python(sandbox):
    """Runs the Python of a real environment that has the toy torch and the tool."""
    home = sandbox.root / "my env"
    venv.create(home, symlinks=True, system_site_packages=True)  # so it has a user site
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "paths.pth").write_text(
        f"{sandbox.site}\n{sandbox.checkout / 'tools'}\n"
    )
    sandbox.install()
    environment = {
        **os.environ,
        "PYTHONPATH": "",
        "TORCH_TILLER_CACHE": str(sandbox.cache),
    }
    environment["PYTHONUSERBASE"] = str(sandbox.root / "user base")

    (sandbox.root / "link").symlink_to(home)

    def run(*args, through="my env"):
        done = subprocess.run(
            [sandbox.root / through / "bin/python", *args],
            env=environment,
            cwd=sandbox.root,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), done.stderr

    return run


def test_enable_reaches_spawned_workers_and_disable_undoes_it(sandbox, python):
    (sandbox.root / "spawns.py").write_text(
        "import multiprocessing\n"
        f"def work(): {GREET}\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work).start()"
    )
    for _ in range(2):
        python("-m", "torch_tiller", "enable")
    assert python("spawns.py") == python("-c", GREET) == ("HELLO", "")
    assert "active:  yes" in python("-m", "torch_tiller", "status")[0]
    python("-m", "torch_tiller", "disable")
    assert python("-c", GREET) == ("hello", "")


@pytest.mark.parametrize(("first", "second"), [("link", "my env"), ("my env", "link")])
def test_an_environment_is_the_same_through_a_symlink(python, first, second):
    python("-m", "torch_tiller", "enable", through=first)
    assert (
        python("-c", GREET, through=first)
        == python("-c", GREET, through=second)
        == ("HELLO", "")
    )
    assert "active:  yes" in python("-m", "torch_tiller", "status", through=second)[0]
    python("-m", "torch_tiller", "disable", through=second)
    assert python("-c", GREET, through=first) == ("hello", "")


def test_an_enabled_environment_rebuilds_a_damaged_tree(sandbox, python):
    python("-m", "torch_tiller", "enable")
    next(sandbox.cache.glob("*/torch/__init__.py")).unlink()
    assert python("-c", GREET) == ("HELLO", "")


def test_an_environment_that_cannot_be_written_to_is_enabled_from_the_user_site(
    sandbox, python
):
    hook = Path(python("-m", "torch_tiller", "enable")[0].removeprefix("Enabled by "))
    python("-m", "torch_tiller", "disable")
    hook.with_suffix(".tmp").mkdir()  # stops root too, unlike permissions
    assert "user base" in python("-m", "torch_tiller", "enable")[0]
    assert python("-c", GREET) == ("HELLO", "")
    python("-m", "torch_tiller", "disable")
    assert python("-c", GREET) == ("hello", "")


def test_a_start_up_without_torch_imports_nothing_more(python):
    modules = "-c", "import sys; print(sorted(sys.modules))"
    before = python(*modules)
    python("-m", "torch_tiller", "enable")
    assert python(*modules) == before


def test_an_upgrade_gets_the_new_base_or_stock_with_one_warning(sandbox, python):
    python("-m", "torch_tiller", "enable")
    sandbox.write(sandbox.checkout, {"patches/releases": "9.1.0\n9.2.0\n"})
    sandbox.install("9.2.0", added="")
    assert python("-c", f"import torch.added; {GREET}") == ("HELLO", "")
    sandbox.install("9.3.0")
    greeting, warnings = python("-c", GREET)
    assert greeting == "hello" and warnings.count("9.3.0 is not supported") == 1


def test_removing_the_package_leaves_stock_with_one_warning(sandbox, python):
    python("-m", "torch_tiller", "enable")
    shutil.rmtree(sandbox.checkout)
    greeting, warnings = python("-c", GREET)
    assert greeting == "hello" and warnings.count("was removed while enabled") == 1


def test_pruning_keeps_only_the_current_tree(sandbox):
    sandbox.install().greeting()
    sandbox.install(added="").greeting()
    states = [line.split()[0] for line in sandbox.output("trees").splitlines()]
    assert sorted(states) == ["current", "old"]
    sandbox.output("trees", "--prune")
    (kept,) = sandbox.directories_in_cache()
    assert (kept / "torch/added.py").exists() and (
        sandbox.site / "torch/lib/a.so"
    ).exists()

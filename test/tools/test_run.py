import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from torch_tiller.base import Base
from torch_tiller.series import releases, Series


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_run_sees_patches_and_our_files_and_leaves_the_install_alone(sandbox):
    before = snapshot(sandbox.install().site)
    code = "import torch, torch.ours; print(torch.greeting, torch.ours.value)"
    assert sandbox.output("run", "-c", code) == "HELLO 1"
    assert snapshot(sandbox.site) == before


def test_children_and_nested_runs_get_one_tree(sandbox):
    child = "import os, torch; print(torch.greeting, os.environ['PYTHONPATH'].count('the cache'))"
    nested = [sys.executable, "-S", "-m", "torch_tiller", "run", "-c", child]
    assert sandbox.install().output(
        "run", "-c", f"import subprocess; subprocess.run({nested})"
    ) == ("HELLO 1")


def test_arguments_exit_status_and_signals_pass_through(sandbox):
    sandbox.install()
    assert sandbox.output(
        "run", "-c", "import sys; print(sys.argv[1:])", "-I", "--help"
    ) == ("['-I', '--help']")
    assert sandbox.run("run", "-c", "raise SystemExit(7)").returncode == 7
    process = sandbox.start("run", "-uc", "import time; print('up'); time.sleep(60)")
    assert process.stdout.readline() == "up\n"
    process.terminate()
    process.communicate()
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize("flags", [["-I"], ["-uE"], ["-W", "ignore", "-I"]])
def test_flags_that_would_load_stock_torch_are_refused(sandbox, flags):
    assert "ignores PYTHONPATH" in sandbox.install().refusal(
        "run", *flags, "-c", "pass"
    )


def test_no_torch(sandbox):
    assert "pip install torch" in sandbox.refusal("run", "-c", "pass")
    assert not sandbox.directories_in_cache()


def test_unsupported_version(sandbox):
    message = sandbox.install("8.0.0").refusal("run", "-c", "pass")
    assert (
        "torch 8.0.0 is not supported" in message
        and "pip install torch==9.1.0" in message
    )
    assert not sandbox.directories_in_cache()


@pytest.mark.parametrize("built_before", [False, True])
def test_altered_base_file_is_refused_even_where_the_patch_would_apply(
    sandbox, built_before
):
    sandbox.install()
    if built_before:
        sandbox.greeting()
    with open(sandbox.site / "torch/__init__.py", "a") as file:
        file.write("# a local fix\n")
    message = sandbox.refusal("run", "-c", "pass")
    assert "__init__.py was changed" in message and "--force-reinstall" in message
    assert len(sandbox.directories_in_cache()) == built_before


def test_unwritable_cache(sandbox):
    (sandbox.root / "a file").touch()
    cache = str(sandbox.root / "a file/cache")
    assert "Set TORCH_TILLER_CACHE" in sandbox.install().refusal(
        "run", TORCH_TILLER_CACHE=cache
    )


def test_a_build_that_fails_halfway_leaves_nothing(sandbox):
    (sandbox.install().site / "torch/z.py").symlink_to("missing")
    assert "cannot build" in sandbox.refusal("run", "-c", "pass")
    assert not sandbox.directories_in_cache()


def test_a_changed_series_or_install_gets_a_new_tree(sandbox):
    assert sandbox.install(other="x = 1\n").greeting() == "HELLO"
    patch = sandbox.checkout / "patches/greet.patch"
    patch.write_text(patch.read_text().replace("HELLO", "AHOY"))
    assert sandbox.greeting() == "AHOY"
    (sandbox.site / "torch/other.py").write_text("x = 22\n")
    assert sandbox.output("run", "-c", "import torch.other as o; print(o.x)") == "22"


@pytest.mark.parametrize(
    "path",
    [
        "torch/__init__.py",
        "torch/other.py",
        "torch/ours.py",
        "torch/lib",
        "*.json",
        "*-base",
    ],
)
def test_a_tree_that_lost_a_file_is_rebuilt(sandbox, path):
    sandbox.install(other="x = 1\n").greeting()
    (lost,) = sandbox.cache.glob(f"*/{path}")
    lost.unlink()
    assert "damaged" in sandbox.output("status")
    assert sandbox.greeting() == "HELLO" and lost.exists()


@pytest.mark.parametrize("path", ["torch/__init__.py", "*.json"])
def test_a_tree_with_a_truncated_file_is_rebuilt(sandbox, path):
    sandbox.install().greeting()
    next(sandbox.cache.glob(f"*/{path}")).write_text("")
    assert sandbox.greeting() == "HELLO"


def make_read_only(cache):
    """No build can take the lock. Unlike permissions, that stops root too."""
    (cache / ".lock").unlink()
    (cache / ".lock").mkdir()


def test_a_damaged_tree_that_cannot_be_rebuilt_is_an_error(sandbox):
    sandbox.install().greeting()
    next(sandbox.cache.glob("*/torch/__init__.py")).unlink()
    make_read_only(sandbox.cache)
    assert "cannot repair" in sandbox.refusal("run", "-c", "pass")


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_tree_in_a_read_only_image_is_used_whatever_became_of_the_times(
    sandbox, is_reset
):
    sandbox.install(other="x = 1\n").greeting()
    for path in [*sandbox.site.rglob("*"), *sandbox.cache.rglob("*")]:
        seconds = (
            0
            if is_reset and sandbox.site in path.parents
            else int(path.lstat().st_mtime)
        )
        os.utime(path, (seconds, seconds), follow_symlinks=False)
    make_read_only(sandbox.cache)
    assert sandbox.greeting() == "HELLO"


def test_an_install_has_one_tree_by_whatever_path_it_is_reached(sandbox):
    sandbox.install().greeting()
    make_read_only(sandbox.cache)
    (sandbox.root / "link").symlink_to(sandbox.site)
    sandbox.site = sandbox.root / "link"
    assert sandbox.greeting() == "HELLO"


def test_an_edit_to_the_install_that_keeps_its_size_is_noticed(sandbox):
    def edit(name, old, new):
        path = sandbox.site / "torch" / name
        later = path.stat().st_mtime_ns + 1_000_000
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(later, later))

    sandbox.install(other="x = 1\n").greeting()
    edit("other.py", "1", "2")
    assert sandbox.output("run", "-c", "import torch.other as o; print(o.x)") == "2"
    edit("__init__.py", "42", "43")
    assert "__init__.py was changed" in sandbox.refusal("run", "-c", "pass")


def test_eight_runs_at_once_after_a_killed_build_leave_one_good_tree(sandbox):
    sandbox.install(**{f"m{i}": "x = 1\n" for i in range(4000)})
    victim = sandbox.start("run", "-c", "pass")
    while not (sandbox.cache / ".building/torch").exists():
        assert victim.poll() is None, "the build ended before it could be killed"
        time.sleep(0.001)
    victim.kill()
    victim.communicate()
    assert [path.name for path in sandbox.directories_in_cache()] == [".building"]

    code = "import torch, torch.m3999; print(torch.greeting)"
    processes = [sandbox.start("run", "-c", code) for _ in range(8)]
    assert [process.communicate() for process in processes] == [("HELLO\n", "")] * 8
    (tree,) = sandbox.directories_in_cache()
    assert len(list(tree.glob("torch/m*.py"))) == 4000


def test_no_file_is_compiled_at_import_and_patched_ones_have_bytecode_of_their_own(
    sandbox,
):
    sandbox.install(other="x = 1\n")
    subprocess.run([sys.executable, "-m", "compileall", "-q", sandbox.site], check=True)
    done = sandbox.run(
        "run", "-B", "-v", "-c", "import torch.other; print(torch.greeting)"
    )
    lines = done.stderr.splitlines()
    matched = [
        Path(line).name for line in lines if " matches " in line and "the cache" in line
    ]
    assert (done.stdout, matched) == ("HELLO", ["__init__.py", "other.py"])


def test_status_says_whether_the_series_is_active(sandbox):
    outside = sandbox.install().output("status")
    assert (
        "torch 9.1.0+cpu" in outside
        and "1 patches" in outside
        and "not built yet" in outside
    )
    assert "active:  no; start your program with torch-tiller run" in outside
    assert "active:  yes" in sandbox.output("run", "-S", "-m", "torch_tiller", "status")


def test_the_real_series_parses_for_every_release_and_leaves_this_torch_as_installed():
    assert all(Series.load(release).patches() for release in releases())
    base = Base.find()
    changes = Series.load(base.release).changes(base)
    for path in changes.keys() & base.recorded_hashes.keys():
        assert base.read_unaltered(path) != changes[path]

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest

from torch_tiller.tree import is_tree


hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    if not any(map(is_tree, sys.path)):
        raise pytest.UsageError(
            "The tests need the patched torch: torch-tiller run -m pytest"
        )
    # The settings go through the environment, which workers and the tests' own processes inherit.
    if "TORCH_TILLER_EMPTY_LIBRARIES" in os.environ:
        return
    scratch = tempfile.TemporaryDirectory(prefix="tests-", ignore_cleanup_errors=True)
    config.add_cleanup(scratch.cleanup)
    # An internal error in a region then always raises.
    os.environ["TORCHDYNAMO_VERIFY_COMPILE_REGIONS"] = "1"
    os.environ["TORCH_TILLER_EMPTY_LIBRARIES"] = scratch.name
    make_empty_libraries(scratch.name)
    # Importing torch takes a quarter less with fewer collections.
    Path(scratch.name, "sitecustomize.py").write_text(
        "import gc; gc.set_threshold(50_000)"
    )
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [*filter(None, [os.getenv("PYTHONPATH")]), scratch.name]
    )
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": f"{scratch.name}/inductor",
        "CXX": str(Path(__file__).with_name("quick-g++")),
        # Vector code takes three times as long to build.
        "TORCHINDUCTOR_VEC_ISA_OK": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    os.environ.update(defaults | os.environ)


def pytest_collection_finish():
    """Spare the collector the million objects that imports have made."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def make_empty_libraries(directory):
    """Make stand-ins to link kernels against, which saves reading libtorch's symbols each time.

    They have the real libraries' names, so a kernel finds those in the process that loads it.
    """
    for name in "libtorch.so", "libtorch_cpu.so", "libtorch_python.so":
        build = ["g++", "-shared", f"-Wl,-soname,{name}", "-xc++", os.devnull]
        subprocess.run([*build, "-o", f"{directory}/{name}"], check=True)

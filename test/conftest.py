import os
import sys
import tempfile
import zlib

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


def pytest_addoption(parser):
    parser.addoption(
        "--third", type=int, choices=[0, 1, 2], help="run a third of the tests"
    )


def pytest_collection_modifyitems(config, items):
    # By name, so that the thirds are the same on every base.
    if (third := config.getoption("third")) is not None:
        sixths = [(0, 2), (1, 3), (4, 5)][third]
        other = {
            item for item in items if zlib.crc32(item.nodeid.encode()) % 6 not in sixths
        }
        config.hook.pytest_deselected(items=list(other))
        items[:] = [item for item in items if item not in other]


def pytest_configure(config):
    if not any(map(is_tree, sys.path)):
        raise pytest.UsageError(
            "The tests need the patched torch: torch-tiller run -m pytest"
        )
    # In the processes that tests start, too. An internal error in a region then always raises.
    os.environ["TORCHDYNAMO_VERIFY_COMPILE_REGIONS"] = "1"
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(
            prefix="inductor-", ignore_cleanup_errors=True
        )
        config.add_cleanup(cache.cleanup)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name

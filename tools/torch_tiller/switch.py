"""Makes plain ``import torch`` load the tree, through a ``.pth`` file in the environment."""

from __future__ import annotations

import hashlib
import os
import site
import sys
import sysconfig
import warnings
from pathlib import Path

from .errors import TillerError
from .tree import is_tree, Tree


# Runs at every start-up, so it imports only what site has. It must also outlive this package.
_HOOK = """\
import os, sys
class TorchTillerFinder:
    waiting = os.path.realpath(sys.prefix) == {prefix!r}
    def find_spec(self, name, path=None, target=None):
        if name == "torch" and self.waiting:
            type(self).waiting = False
            try:
                from torch_tiller.switch import activate
            except ImportError:
                import warnings
                warnings.warn({removed!r})
            else:
                activate()
installed = any(type(finder).__name__ == "TorchTillerFinder" for finder in sys.meta_path)
if TorchTillerFinder.waiting and not installed:
    sys.meta_path.insert(0, TorchTillerFinder())
"""


def activate() -> None:
    """Finds the tree anew in each process, so that an upgrade of torch is never missed."""
    sys.path[:] = [entry for entry in sys.path if not is_tree(entry)]
    try:
        sys.path.insert(0, str(Tree.for_environment().ensure()))
    except (TillerError, OSError) as error:
        warnings.warn(
            f"torch-tiller is enabled, but stock torch is used: {error}", stacklevel=1
        )


def _places(prefix: str) -> list[Path]:
    """In the user's site directory, which environments share, each has a file of its own."""
    name = f"torch-tiller-{hashlib.sha256(os.fsencode(prefix)).hexdigest()[:8]}.pth"
    directories = [sysconfig.get_path("purelib")]
    if site.ENABLE_USER_SITE:
        directories.append(site.getusersitepackages())
    return [Path(directory, name) for directory in directories]


def enabled_by() -> Path | None:
    # Earlier releases named the file by the prefix as it was spelled.
    places = [*_places(os.path.realpath(sys.prefix)), *_places(sys.prefix)]
    return next((path for path in places if path.is_file()), None)


def enable() -> Path:
    Tree.for_environment().ensure()
    prefix = os.path.realpath(sys.prefix)
    for path in _places(prefix):
        removed = f"torch-tiller was removed while enabled, so stock torch is used. Delete {path}."
        hook = _HOOK.format(prefix=prefix, removed=removed)
        staging = path.with_suffix(".tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            staging.write_text(f"import sys; exec({hook!a}, {{}})\n", encoding="ascii")
            return staging.replace(path)
        except OSError as error:
            problem = error
    raise TillerError(
        f"cannot write to this environment: {problem}. Start programs with torch-tiller run."
    )


def disable() -> None:
    while path := enabled_by():
        path.unlink()

"""Finds and keeps the entries of a frame. See Note [Stored frames]."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import sys
from pathlib import Path
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch._inductor import controls, decisions
from torch._inductor.codecache import (
    BypassFxGraphCache,
    FxGraphCachePickler,
    FxGraphHashDetails,
    write_atomic,
)
from torch._inductor.memory_trace.allocator import Allocator
from torch._inductor.runtime.runtime_utils import cache_dir
from torch.compiler._cache_keys.fingerprint import fingerprint, NotFingerprintable
from torch.fx._analysis.errors import report_if_internal

from .. import config, convert_frame
from ..cache_size import exceeds_recompile_limit
from ..regions.backend_settings import settings_in_force
from ..types import GuardedCode, wrap_guarded_code
from ..utils import counters, orig_code_map
from .descriptions import NotStored
from .entries import Entry


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType

_MOST_ENTRIES = 32  # of one function under one set of settings


def _machine() -> object:
    """Return what Dynamo takes for constants of the process."""
    dist, cuda = torch.distributed, torch.backends.cuda
    ranks = (
        dist.is_available()
        and dist.is_initialized()
        and (dist.get_rank(), dist.get_world_size())
    )
    devices = (
        torch.cuda.device_count(),
        torch.cuda.is_initialized() and torch.cuda.current_device(),
    )
    kernels = [
        getattr(cuda, f"{x}_sdp_enabled")()
        for x in ("flash", "mem_efficient", "math", "cudnn")
    ]
    return ranks, devices, kernels, torch.backends.cudnn.enabled, Allocator.current()


class Compile:
    """Dynamo's work on one frame."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, self.code, self.hooks = (
            arguments,
            arguments["code"],
            arguments["hooks"],
        )
        self.locals, self.globals, self.builtins = (
            arguments[x] for x in ("locals", "globals", "builtins")
        )
        self.frame_state = arguments.get("frame_state")
        self.earlier = arguments.get("cache_entries", arguments["cache_entry"])
        self.constants: list[tuple[Any, ...]] = []
        self.folder: Path | None = None
        self.tunes_for_users = False

    def backend_settings(self) -> contextlib.AbstractContextManager[None]:
        return settings_in_force(self.arguments["compiler_fn"].get_compiler_config())

    def recall_or_run(self, compile_frame: Callable[[], Any]) -> Any:
        given = self.arguments
        if (
            given["export"]
            or given.get("package")
            or exceeds_recompile_limit(given["cache_size"], given["compile_id"])[0]
        ):
            return compile_frame()
        with self._explaining():
            self.folder = Path(cache_dir(), "frames", self._key())
        if self.folder is None:
            return compile_frame()
        causes: list[str] = []
        for path in sorted(self.folder.glob("*.entry"), key=lambda path: path.name):
            with self._explaining(causes):
                return self._guarded(*pickle.loads(path.read_bytes()).restore(self))
        if causes:
            decisions.publish_unchanged(
                f"the stored start of {self.code.co_name}", causes[0]
            )
        with functorch_config.patch(
            bundled_autograd_cache=True, force_non_lazy_backward_lowering=True
        ):
            return compile_frame()

    def store(self, output: Any, bytecode: CodeType) -> None:
        if self.folder is None or output.is_empty_graph():
            return
        with self._explaining():
            entry = Entry.of(self, output, bytecode)
            same = (
                repr([(x.name, kind, known) for x, kind, _, known in entry.guards]),
                entry.shape_guards,
                entry.state.input_source_to_sizes_strides,
            )
            # Those for fixed sizes sort first.
            name = f"{int(bool(entry.shape_guards))}{hashlib.sha256(repr(same).encode()).hexdigest()[:32]}"
            write_atomic(
                str(self.folder / f"{name}.entry"), pickle.dumps(entry), make_dirs=True
            )
            for old in sorted(
                self.folder.glob("*.entry"), key=lambda x: -x.stat().st_mtime
            )[_MOST_ENTRIES:]:
                old.unlink(missing_ok=True)

    def _key(self) -> str:
        backend = self.arguments["compiler_fn"]
        if getattr(backend, "_compiler_name", None) != "inductor" or not hasattr(
            backend, "get_compiler_config"
        ):
            raise NotStored("its backend is not Inductor alone")
        if self.hooks.guard_filter_fn or convert_frame._bytecode_hooks:
            raise NotStored("a hook changes its guards or its bytecode")
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            raise NotStored("it runs under hooks for saved tensors")
        with self.backend_settings():
            if (
                inductor_config.force_disable_caches
                or torch.compiler.config.force_disable_caches
            ):
                raise NotStored("the caches are turned off")
            ours = controls.cache_key(None)
            self.tunes_for_users = inductor_config.tune_with_gradients and bool(
                ours["tuned ops"] or ours["patterns"]
            )
            pickler = FxGraphCachePickler(torch.fx.GraphModule({}, torch.fx.Graph()))
            inductor = pickler.get_hash(FxGraphHashDetails(None, [], {}, []))  # type: ignore[arg-type]
        settings = [
            x.save_config_portable()
            for x in (config, functorch_config, torch.fx.experimental._config)
        ]  # type: ignore[attr-defined]
        place = self.globals.get("__name__"), self.code, self.arguments["one_graph"]
        return fingerprint((place, inductor, settings, sys.version, _machine()))[:32]

    def _guarded(self, bytecode: CodeType, manager: Any) -> Any:
        orig_code_map[bytecode], compile_id = self.code, self.arguments["compile_id"]
        convert_frame.output_codes.add(bytecode)
        counters["frames"]["recalled"] += 1
        return wrap_guarded_code(
            GuardedCode(
                bytecode, manager, compile_id, f"Torch-Compiled Region: {compile_id}"
            )
        )

    @contextlib.contextmanager
    def _explaining(self, causes: list[str] | None = None) -> Iterator[None]:
        """Whatever goes wrong, such as a damaged file, the frame is compiled as usual."""
        try:
            yield
        except Exception as error:
            report_if_internal(error)
            is_plain = isinstance(
                error, (NotStored, NotFingerprintable, BypassFxGraphCache)
            )
            cause = str(error) if is_plain else f"of {error!r}"
            if causes is None:
                decisions.publish_unchanged(
                    f"the next start of {self.code.co_name}", cause
                )
            else:
                causes.append(cause)

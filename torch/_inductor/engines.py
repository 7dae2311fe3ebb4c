"""For serving engines that have their own splitter, passes and caches."""

from __future__ import annotations

import hashlib
import logging
import uuid
from typing import TYPE_CHECKING

import torch
from torch._dynamo.regions.lifting_ops import lift_ops_out_of_regions
from torch._library.triton import triton_ops_to_kernels
from torch.compiler._cache_keys.fingerprint import fingerprint, NotFingerprintable
from torch.compiler._cache_keys.self_contained import require_self_contained
from torch.utils._ordered_set import OrderedSet

from . import lowering
from .cudagraph_partition.rules import _custom_should_partition_fns
from .fusion.passes import tune_custom_ops
from .fusion.registry import from_users
from .op_tuning.marks import registration_for
from .op_tuning.store import Store
from .op_tuning.tracing import op_body, op_fingerprint


if TYPE_CHECKING:
    from collections.abc import Iterator

    from .op_tuning.options import Registration

__all__ = ["controls_hash", "lift_ops_out_of_regions", "tune_custom_ops"]

log = logging.getLogger(__name__)


def controls_hash() -> str:
    """Return a hash of the partition rules, the tuning registrations and their stored winners.

    It is for the key of a cache that skips Inductor's own checks, and is the same in every process.
    Such a cache cannot ask a function again, so each must be self-contained. If one is not, the
    result is new each time, and a warning says why. See Note [Users' code in cache keys].
    """
    ops = sorted(
        filter(None, map(registration_for, lowering.user_lowerings)), key=_name
    )
    rules = sorted(
        _custom_should_partition_fns.items(), key=lambda entry: str(entry[0])
    )
    names = OrderedSet(map(_name, ops))
    winners = [
        (result.key.digest, result.winner)
        for result in (Store.current().all() if ops or from_users else ())
        if result.key.op in names or result.key.op.startswith("pattern::")
    ]
    options = *ops, *(handle.options for handle in from_users)
    code = [
        rules,
        *(x.pattern.fn for x in from_users),
        *map(list, map(_code_of, options)),
    ]
    try:
        require_self_contained(code)
        functions = fingerprint((code, ops, from_users))
    except NotFingerprintable as cause:
        log.warning(
            "controls_hash() is new each time, because %s. Pass such a value as a config's parameter, "
            "or use a callable object with a uuid() method.",
            cause,
        )
        functions = uuid.uuid4().hex
    bodies = [op_fingerprint(registration.op) for registration in ops]  # type: ignore[arg-type]
    return hashlib.sha256(repr((functions, bodies, winners)).encode()).hexdigest()


def _code_of(registration: Registration) -> Iterator[object]:
    """Yield all that a registration may put in a graph, or that picks what it puts there."""
    yield registration.config_generator
    for config in registration.configs:
        yield (
            config.decomposition,
            config.params,
            config.config_patches,
            config.supports,
        )
    may_inline_body = (
        registration.config_generator
        or any(config.decomposition is None for config in registration.configs)
        or _name(registration) in triton_ops_to_kernels
    )
    if registration.op and may_inline_body:
        yield [op_body(registration.op, torch.device(x)) for x in ("cpu", "cuda")]


def _name(registration: Registration) -> str:
    return registration.op.name() if registration.op else registration.name

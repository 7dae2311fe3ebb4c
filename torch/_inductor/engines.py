"""For serving engines that have their own splitter, passes and caches."""

from __future__ import annotations

import hashlib
import logging
import uuid
from typing import TYPE_CHECKING

from torch._dynamo.regions.lifting_ops import lift_ops_out_of_regions
from torch.utils._ordered_set import OrderedSet

from . import lowering
from .cudagraph_partition.rules import _custom_should_partition_fns
from .fingerprint import fingerprint, NotFingerprintable
from .op_tuning.graph_pass import tune_custom_ops
from .op_tuning.marks import registration_for
from .op_tuning.patterns.registry import registered
from .op_tuning.store import Store
from .op_tuning.tracing import op_fingerprint


if TYPE_CHECKING:
    from .op_tuning.options import Registration

__all__ = ["controls_hash", "lift_ops_out_of_regions", "tune_custom_ops"]

log = logging.getLogger(__name__)


def controls_hash() -> str:
    """Return a hash of the partition rules, the tuning registrations and their stored winners.

    It is for the key of a cache that skips Inductor's own checks, and is the same in every process.
    A function counts with its code and the values that it names. If one of those cannot be hashed,
    the result is new each time, and a warning says why.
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
        for result in (Store.current().all() if ops or registered() else ())
        if result.key.op in names or result.key.op.startswith("pattern::")
    ]
    try:
        functions = fingerprint((rules, ops, registered()))
    except NotFingerprintable as cause:
        log.warning("controls_hash() is new in every process, because of %s", cause)
        functions = uuid.uuid4().hex
    bodies = [op_fingerprint(registration.op) for registration in ops]
    return hashlib.sha256(repr((functions, bodies, winners)).encode()).hexdigest()


def _name(registration: Registration) -> str:
    return registration.op.name()

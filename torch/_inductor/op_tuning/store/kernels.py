"""Identifies the kernels of opaque ops, which a trace only names.

A winner that calls such an op was checked with one kernel, and a library may bring another. A stored
winner is checked again. A cached graph has the kernels' digests among its premises. The kernels are
not traced: one that keeps a workspace would keep a fake one.
"""

from __future__ import annotations

import functools
import hashlib
import mmap
import re
import sys
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from typing import TYPE_CHECKING

import torch
from torch._library.custom_ops import _maybe_get_opdef
from torch._library.utils import lookup_op
from torch._ops import OpOverload
from torch.compiler._cache_keys import premises
from torch.compiler._cache_keys.fingerprint import (
    describe,
    fingerprint,
    is_library,
    NotFingerprintable,
)
from torch.fx._analysis.values import graphs_in
from torch.utils._ordered_set import OrderedSet

from ..tracing import op_body


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch.fx import GraphModule


# PyTorch's version, which is in every key, identifies their kernels.
_OWN_NAMESPACES = "aten::", "prim::", "prims::", "inductor::", "c10d::", "_c10d_"


def called(graphs: Iterable[GraphModule], device: torch.device) -> list[OpOverload]:
    """Return the opaque ops that the graphs call, and those that their Python kernels name."""
    found = [
        x
        for gm in graphs
        for module in graphs_in(gm)
        for node in module.graph.nodes
        for x in (node.target, *node.args)  # functionalization makes it an argument
        if isinstance(x, OpOverload) and not x.name().startswith(_OWN_NAMESPACES)
    ]
    found = list(OrderedSet(found))
    for op in found:
        found += [other for other in _named_by(op, device) if other not in found]
    return found


def is_all_python(op: OpOverload, device: torch.device) -> bool:
    """Return whether it is a ``custom_op`` that calls no other opaque op."""
    return _maybe_get_opdef(op) is not None and not _named_by(op, device)


def _functions(op: OpOverload, device: torch.device) -> tuple[object, ...]:
    definition = _maybe_get_opdef(op)
    return (
        (*definition._backend_fns.values(),) if definition else (op_body(op, device),)
    )


def _named_by(op: OpOverload, device: torch.device) -> list[OpOverload]:
    text = " ".join(describe(_functions(op, device), state=False))
    words = OrderedSet(re.findall(r"\w+", text))
    return [
        lookup_op(name)
        for name in sorted(torch._C._dispatch_get_all_op_names())
        if not name.startswith(_OWN_NAMESPACES)
        and name != op.name()
        and all(word in words for word in name.partition(".")[0].split("::"))
    ]


def digest(op: OpOverload, device: torch.device, state: bool = True) -> str:
    """Return a hash of the op's Python code, perhaps the data it names, and its native libraries."""
    try:
        tokens = describe(_functions(op, device), state=state)
    except NotFingerprintable:
        return digest(op, device, state=False)
    extensions = {
        name: file
        for name, module in list(sys.modules.items())
        if not is_library(name)
        and isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and file.endswith(tuple(EXTENSION_SUFFIXES))
    }
    # A library holds the name of each source file in which it registers a kernel.
    registered = torch._C._dispatch_dump(op.name())
    sources = OrderedSet(re.findall(r"registered at (.+?\.c\w*):\d+", registered))
    files = [*extensions.values(), *torch.ops.loaded_libraries]
    libraries = [_digest_if_it_holds(f, source) for f in files for source in sources]
    libraries += [
        _digest_if_it_holds(extensions[t], "") for t in tokens if t in extensions
    ]
    return fingerprint((*tokens, *sorted(OrderedSet(filter(None, libraries)))))


@functools.cache
def _digest_if_it_holds(path: str, text: str) -> str | None:
    try:
        with open(path, "rb") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                holds = data.find(text.encode()) >= 0
                return hashlib.sha256(data).hexdigest() if holds else None
    except (OSError, ValueError):  # it was deleted after it was loaded
        return None


@dataclass(frozen=True)
class Kernel:
    op: str
    device: torch.device
    state: bool
    digest: str

    def holds(self) -> bool:
        try:
            return digest(lookup_op(self.op), self.device, self.state) == self.digest
        except AttributeError:  # no such op
            return False


def note(op: OpOverload, device: torch.device, state: bool) -> Kernel:
    """Note that the graph rests on the op's kernels. See Note [Premises of a cached graph]."""
    premise = Kernel(op.name(), device, state, digest(op, device, state))
    premises.note(premise, premise)
    return premise

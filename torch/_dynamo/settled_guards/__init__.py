"""Spares a call the guards on a model that has not changed.

Note [Settled guards]
A decoder has thousands of guards on its modules, and walking them takes longer than replaying its
step. Most have an answer that is *settled* by a few things: what some dicts hold, the modules'
types, and the weights' metadata. Those can be compared all at once.

``plan`` picks the settled guards, from a list of what it understands. A second tree of guards is
built without them, with one test in their place: is the model as it was when the whole tree last
passed? ``snapshot`` answers that. After any difference the whole tree decides, so no guard is lost.
"""

from __future__ import annotations

import copy
from typing import Any, TYPE_CHECKING

import torch

from .plan import ReadPlan
from .snapshot import can_take_snapshots, Snapshots


if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import CodeType

    from torch._guards import Guard

    from ..guards import GuardBuilder

_WORTH_A_SNAPSHOT = 256  # guards


def skip_settled_guards(
    manager: Any, builder: GuardBuilder, guards: Sequence[Guard], code: CodeType
) -> None:
    """Give a ``CheckFunctionManager`` the quicker tree, if that gains."""
    output, whole = manager.output_graph, manager.guard_manager
    if len(guards) < _WORTH_A_SNAPSHOT or output.export or not can_take_snapshots():
        return
    with torch._C.DisableTorchFunction():
        plan = ReadPlan(builder)
        rest = [guard for guard in guards if not plan.settles(guard)]
        if len(guards) - len(rest) < _WORTH_A_SNAPSHOT:
            return
        manager.torch_function_mode_stack = output.torch_function_mode_stack
        own_builder, manager.guard_manager = manager.build_guards(
            rest, whole.diff_guard_sources, code, output, False
        )
        manager.compile_check_fn(own_builder, rest, whole.guard_fail_fn)
    root = manager.guard_manager.root
    snapshots = Snapshots(plan.steps, whole.root.check, builder.scope["G"])
    root.add_lambda_guard(snapshots.check, ["the modules are unchanged"], None)
    manager.guard_manager = quick = copy.copy(whole)
    quick.root, quick.check_verbose = root, whole.check_verbose

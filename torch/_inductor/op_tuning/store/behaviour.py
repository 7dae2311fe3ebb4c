"""What a tuned call's graph rests on. See Note [Premises of a cached graph]."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

from torch._library.utils import lookup_op
from torch.compiler._cache_keys import premises
from torch.compiler._cache_keys.fingerprint import fingerprint

from ... import config
from .. import candidates
from ..call import Call
from ..marks import registration_for
from ..tracing import behaviour_digest, op_body, op_fingerprint
from ..triton_launches import with_traceable_launches
from . import Store


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from ..options import Registration
    from .results import Result


def body_runner(call: Call) -> Callable[[Sequence[Any]], Any] | None:
    """Return the op's own Python code as a function of the call's inputs."""
    body = op_body(call.op, call.device)
    return body and functools.partial(call.invoke, with_traceable_launches(body), {})


def body_digest(call: Call) -> str | None:
    """Return what the op's own Python code does with the call, or None if no trace shows that."""
    return behaviour_digest(call, run) if (run := body_runner(call)) else None


def code_digest(call: Call) -> str:
    return fingerprint(
        (op_fingerprint(call.op), op_body(call.op, call.device)), state=False
    )


def of_candidates(
    registration: Registration, call: Call, trace_body: bool
) -> Sequence[object]:
    return [
        (
            candidate.name,
            candidate.unsupported
            or (candidate.run and behaviour_digest(call, candidate.run)),
            fingerprint((dict(candidate.config_patches), candidate.op_arguments)),
        )
        for candidate in candidates.offered(registration, call, None, trace_body)
    ]


def of_registered_op(subject: tuple[str, bool], arguments: dict[str, Any]) -> object:
    name, trace_body = subject
    call = Call(lookup_op(name), arguments, None)
    if (registration := registration_for(call.op)) is None:
        raise premises.NotRegistered
    own = code_digest(call), trace_body and body_digest(call)
    return own, of_candidates(registration, call, trace_body)


@dataclass(frozen=True)
class _Winner:
    result: Result
    revision: str
    is_outdated: bool  # so it would be timed again, if anything were

    def holds(self) -> bool:
        """Return whether the store still names this winner.

        A store that lacks the result gets it, unless it was cleared since.
        """
        if self.is_outdated and not config.custom_op_tuning_stored_only:
            return False
        store = Store.current()
        if (stored := store.get(self.result.key)) is None:
            if store.revision() not in ("", self.revision):
                return False
            stored = store.add(self.result, quietly=True)
        return stored.winner == self.result.winner


def note_winner(result: Result, is_outdated: bool = False) -> None:
    premises.note(result.key, _Winner(result, Store.current().revision(), is_outdated))

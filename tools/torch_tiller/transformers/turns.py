"""Lets the requests of many threads share one set of tensors, so that one recording serves all."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


_TURN = 0.05  # seconds

# While torch compiles, it changes how modules are called in every thread.
running = threading.RLock()


@dataclasses.dataclass(eq=False)
class Ticket:
    """A request's place in line, and its values while another request has the tensors."""

    aside: list[Tensor] | None = None


class Turns:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._since = list(tensors), 0.0
        self._changed, self._waiting = (
            threading.Condition(),
            collections.deque[Ticket](),
        )
        self._owner: Ticket | None = None
        self._stream: Any = None

    @contextlib.contextmanager
    def take(self, ticket: Ticket) -> Iterator[None]:
        """The tensors hold the request's values in the block, and may be another's after it."""
        with self._changed:
            if self._owner is not ticket:
                self._wait(ticket)
                self._follow_stream()
                if self._owner is not None:
                    self._owner.aside = [x.clone() for x in self._tensors]
                if ticket.aside:
                    torch._foreach_copy_(self._tensors, ticket.aside)
                self._owner, self._since, ticket.aside = ticket, time.monotonic(), None
            with running:
                yield

    def leave(self, ticket: Ticket) -> None:
        with self._changed:
            ticket.aside = None
            if self._owner is ticket:
                self._owner = None
                self._changed.notify_all()

    def _wait(self, ticket: Ticket) -> None:
        self._waiting.append(ticket)
        try:
            while True:
                left = self._since + _TURN - time.monotonic() if self._owner else 0
                if self._waiting[0] is ticket and left <= 0:
                    return
                self._changed.wait(left if left > 0 else _TURN)
        finally:
            self._waiting.remove(ticket)
            self._changed.notify_all()

    def _follow_stream(self) -> None:
        if (device := self._tensors[0].device).type == "cuda":
            stream = torch.cuda.current_stream(device)
            if self._stream not in (None, stream):
                self._stream.synchronize()
            self._stream = stream

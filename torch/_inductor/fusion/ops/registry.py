"""Which ops are tuned. Inductor always imports this, so the rest is imported on first use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

from ...op_tuning.marks import being_inlined, CHOSEN, registration_for, SETTINGS
from ...virtualized import V


if TYPE_CHECKING:
    from ...op_tuning.options import Registration


@dataclass(frozen=True)
class TunedLowering:
    """An entry of ``user_lowerings``, where None stands for the usual lowering."""

    registration: Registration

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = lower_if_tuned(self.registration.op, args, kwargs)
        return None if result is NotImplemented else result


def _user_lowerings() -> dict[Any, Any]:
    from ...lowering import user_lowerings

    return user_lowerings


def register(registration: Registration) -> None:
    _user_lowerings()[registration.op] = TunedLowering(registration)


def lower_if_tuned(target: Any, args: Any, kwargs: Any) -> Any:
    """Lower a call of a tuned op, or return NotImplemented.

    This runs before the op's layout constraints, which would keep the winner from
    fusing.
    """
    for call in being_inlined.get():
        if call.op is target:
            from ...lowering import fallback_handler

            opaque = fallback_handler(target, add_to_fallback_set=False)
            return (
                opaque(*args, **kwargs) if call.is_from_its_lowering else NotImplemented
            )
    node, entry = V.graph.current_node, _user_lowerings().get(target)
    if getattr(node, "target", None) is not target:
        return NotImplemented  # another lowering calls it
    if CHOSEN in node.meta:
        from .inlining import lower_as

        chosen = node.meta[CHOSEN]
        return NotImplemented if chosen is None else lower_as(chosen, args, kwargs)
    if SETTINGS in node.meta:
        from .inlining import lower_with_settings

        return lower_with_settings(node)
    if isinstance(entry, TunedLowering):
        from .lowering import lower_call

        return lower_call(entry.registration, args, kwargs)
    return NotImplemented


def is_tuned(op: object) -> bool:
    return registration_for(op) is not None


def cache_key() -> list[str]:
    """Return the options of all registrations. See Note [Premises of a cached graph] for the rest.

    A graph does not show the ops that its backward will call.
    """
    tuned = filter(None, map(registration_for, _user_lowerings()))
    return sorted(registration.options_digest() for registration in tuned)

"""The causes for which a region is inlined."""

from __future__ import annotations

import enum

from torch.fx._analysis.errors import first_line


class Refusal(enum.Enum):
    """A cause, which completes "it was inlined, because ...", and what to change."""

    UNTRACEABLE = "tracing it as one graph failed ({})", "Move that code out."
    RAISES = "it raises {}", "Catch the exception inside."
    CANNOT_RUN_ALONE = "it cannot run on its own ({})", "Move that code out."
    UNDER_TRANSFORM = (
        "it is called under a torch.func transform or forward-mode AD",
        "Apply the transform inside the region.",
    )
    UNDER_OPERATOR = (
        "it was not marked, and is called under a higher-order operator other than a checkpoint",
        "Mark it with nested_compile_region.",
    )
    CHANGES_STATE = (
        "it leaves the grad mode, autocast or the like changed",
        "Switch the mode in the caller.",
    )
    STARTS_GRADIENTS = (
        "it starts to record gradients that its caller does not",
        "Switch the mode in the caller.",
    )
    ADDS_HOOK = (
        "it puts a hook on a tensor that the compiled function made",
        "Register the hook in the caller.",
    )
    TAKES_SYMBOLIC_SCALAR = (
        "it takes a symbolic float or bool",
        "Pass a tensor instead.",
    )
    SWITCHES_GRADIENT = (
        "it calls detach_ or requires_grad_ on an input",
        "Use the out-of-place form.",
    )
    RESHAPES_INPUT = (
        "it changes the shape or the storage of an input",
        "Use the out-of-place form.",
    )
    WRITES_OVERLAPPING_INPUT = (
        "it writes to an input that overlaps another of its inputs",
        "Pass the tensor once, and make the views inside.",
    )
    ORDERED_EFFECT = (
        "it has an ordered effect, and also trains or writes to an input",
        "Move that op out.",
    )
    WRITES_IN_BACKWARD = (
        "its backward writes to an input or a result",
        "Call that function outside the region.",
    )
    SPARSE_GRADIENT = "it has a sparse gradient", "Move that op out."
    UNUSED_RESULT = (
        "one of its results gets no gradient, which changes what backward runs",
        "Detach that result inside the region.",
    )
    CHANGING_FLOAT = (
        "it was not marked, and reads {}, a float that changes between calls",
        "Hold it in a tensor.",
    )
    SIZE_FROM_DATA = (
        "a size that it computes from data cannot be handed to its caller",
        "Return a tensor of that very size. For export or cpp_wrapper, compute it outside.",
    )
    RETURNS_OPAQUE_ALIAS = "it returns an alias made by {}", "Return a clone."
    LAZY_SIGN = (
        "it takes or returns a lazily conjugated or negated tensor",
        "Call resolve_conj or resolve_neg first.",
    )
    EXPORTS_VMAP = "it uses vmap, and is being exported", "Move that code out."
    INTERNAL_ERROR = (
        "the compiler failed on it ({})",
        "This is a bug in the compiler, not in your code. Please report it.",
    )

    def __init__(self, cause: str, fix: str) -> None:
        self.cause, self.fix = cause, fix


class CannotKeepRegion(Exception):
    """Carries a refusal from the pass that finds it to the code that restarts the frame."""

    def __init__(self, refusal: Refusal, detail: object = "") -> None:
        super().__init__(refusal.cause.format(detail))
        self.refusal = refusal


def internal_error(error: Exception) -> CannotKeepRegion:
    refused = CannotKeepRegion(
        Refusal.INTERNAL_ERROR, f"{type(error).__name__}: {first_line(error)}"
    )
    refused.__cause__ = error
    return refused

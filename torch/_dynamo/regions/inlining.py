"""Reports a refusal, and has the region's code traced as a part of its caller."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, NoReturn, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.options import SAFEGUARDS, settings_of
from torch._higher_order_ops.regions.refusals import (
    CannotKeepRegion,
    first_line,
    Refusal,
)

from .. import config, exc
from .frame import frame_regions, name_of, Region


if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..symbolic_convert import InstructionTranslatorBase

_warned: set[tuple[str, str]] = set()


class RegionInlinedWarning(UserWarning):
    """A region was compiled as a part of its caller, with the same results."""


def restart_inlined(
    tx: InstructionTranslatorBase, region: Region, cause: CannotKeepRegion
) -> NoReturn:
    """Have the frame traced again, with plain calls in the region's place."""
    if region.is_discovered:
        record_inlined(tx, region, cause)
    if not region.is_discovered or cause.refusal is Refusal.INTERNAL_ERROR:
        _report(region.name, cause, _safeguards(region))
    region.is_inlined = True
    tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason=str(cause)) from None


def record_inlined(
    tx: InstructionTranslatorBase, region: Region, cause: CannotKeepRegion
) -> None:
    """Put the cause in the record of decisions, once for each frame."""
    from torch._inductor import decisions

    recorded = frame_regions(tx).recorded_causes
    if (region.identity, str(cause)) not in recorded:
        recorded.add((region.identity, str(cause)))
        decisions.publish(
            [{"kind": "inlined", "name": region.name, "cause": str(cause)}]
        )


def _report(name: str, cause: CannotKeepRegion, kept: dict[str, Any]) -> None:
    is_bug = cause.refusal is Refusal.INTERNAL_ERROR
    if config.strict_compile_regions or (is_bug and config.verify_compile_regions):
        setting = "strict" if config.strict_compile_regions else "verify"
        raise exc.TorchDynamoException(
            f"The region {name} cannot be kept, because {cause}. {cause.refusal.fix} To have it "
            f"inlined, turn torch._dynamo.config.{setting}_compile_regions off."
        ) from cause.__cause__
    if (name, str(cause)) not in _warned:
        _warned.add((name, str(cause)))
        message = (
            f"The region {name} was inlined and its options were not applied, because {cause}. "
            f"{cause.refusal.fix}"
        )
        if kept:
            message += f" It keeps {kept}, and runs eagerly if it has a graph break."
        warnings.warn(message, RegionInlinedWarning, stacklevel=1)


def _safeguards(region: Region) -> dict[str, Any]:
    from torch._higher_order_ops.regions.phases import safeguards

    return safeguards(settings_of(region.options))


@contextlib.contextmanager
def keeping_safeguards(region: Region) -> Iterator[None]:
    """Annotate the nodes of an inlined region with the settings that guard its results."""
    with contextlib.ExitStack() as stack:
        if kept := _safeguards(region):
            traceback = torch.fx.traceback
            enclosing = (
                traceback.get_current_meta().get("custom", {}).get(SAFEGUARDS, {})
            )
            stack.enter_context(traceback.preserve_node_meta())
            stack.enter_context(traceback.annotate({SAFEGUARDS: {**enclosing, **kept}}))
        yield


@contextlib.contextmanager
def entered_from_export(function: object) -> Iterator[None]:
    """Surround a call that non-strict export hands to Dynamo. A failure skips the block."""
    try:
        with config.patch(replay_side_effects=True, side_effect_replay_policy="silent"):
            yield
    except exc.TorchDynamoException as error:
        if config.strict_compile_regions or Refusal.INTERNAL_ERROR.fix in str(error):
            raise
        _report(
            name_of(function),
            CannotKeepRegion(Refusal.UNTRACEABLE, first_line(error)),
            {},
        )

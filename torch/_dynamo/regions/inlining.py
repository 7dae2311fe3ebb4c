"""Reports a refusal, and has the region's code traced as a part of its caller."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any, NoReturn, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.options import SAFEGUARDS, settings_of
from torch._higher_order_ops.regions.refusals import (
    CannotKeepRegion,
    internal_error,
    Refusal,
)
from torch.fx._analysis.errors import first_line

from .. import config, exc
from .frame import frame_regions, name_of, Region


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..output_graph import OutputGraph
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
    _restart(tx, [region], cause)


def _restart(
    tx: InstructionTranslatorBase, regions: list[Region], cause: CannotKeepRegion
) -> NoReturn:
    for region in regions:
        region.is_inlined = True
    tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason=str(cause)) from None


def inline_if_backend_fails(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method by which Dynamo hands a graph to the backend.

    Nobody asked for the regions that a mode found, so they may not be why a compile fails. An error
    that has another cause is raised by the next attempt.
    """

    @functools.wraps(compile_graph)
    def call(output: OutputGraph, *args: Any, **kwargs: Any) -> Any:
        try:
            return compile_graph(output, *args, **kwargs)
        except (exc.ShortenTraceback, exc.Unsupported) as failure:
            cause, marked_too = _refusal_for(
                getattr(failure, "inner_exception", failure)
            )
            regions = [
                region
                for region in frame_regions(output.root_tx).regions
                if not region.is_inlined and (region.is_discovered or marked_too)
            ]
            if cause is None or not regions:
                raise
        for region in regions:
            if region.is_discovered:
                record_inlined(output.root_tx, region, cause)
            else:
                _report(region.name, cause, _safeguards(region))
        _restart(output.root_tx, regions, cause)

    return call


def _refusal_for(error: Exception) -> tuple[CannotKeepRegion | None, bool]:
    """Return the cause that a backend's error stands for, and whether it holds for marked regions."""
    if isinstance(error, CannotKeepRegion):
        return error, True
    if "modified by an inplace operation" in str(error):
        return CannotKeepRegion(Refusal.UNUSED_RESULT), False
    # A limit that regions do not meet is the user's to raise, and the error says how far.
    has_limit = getattr(torch._functorch.config, "memory_limit", None) is not None
    if config.verify_compile_regions or has_limit:
        return None, False
    return internal_error(error), False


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

"""The report for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from .findings import summarize
from .groups import grouped, Record


def as_text(records: Sequence[Record], seconds: float | None = None) -> str:
    summary = summarize(records, seconds)
    lines = ["This run", *(f"  {x}" for x in summary.figures), ""] * bool(
        summary.figures
    )
    lines.append(summary.opening)
    for section in summary.sections:
        lines += ["", section.heading]
        for number, finding in enumerate(section.findings, 1):
            lines += [
                f"  {number}. {finding.cost}. {finding.cause}",
                f"     {finding.advice}",
            ]
        if section.note:
            lines.append(f"  {section.note}")
    if groups := grouped(records):
        lines += ["", "Decisions"]
    for group in groups:
        lines += [f"  {group.title}", *(f"    {line}" for line in group.details)]
    return "\n".join(
        "".join(c if c.isprintable() else ascii(c)[1:-1] for c in x) for x in lines
    )

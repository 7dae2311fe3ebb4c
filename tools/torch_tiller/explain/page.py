"""The report as one page, which loads nothing and runs no script."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

from .findings import Section, summarize
from .groups import grouped, Record


# These two mark a file as one that may be overwritten.
OPENING = '<!doctype html><html lang="en"><meta charset="utf-8"><style>'
TITLE = "<title>Compile decisions</title>"

_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.2rem; margin: 2rem 0 .5rem }
h3 { font-size: 1rem; margin: 1.5rem 0 .5rem }
h3, td, li { overflow-wrap: anywhere }
li { margin: .6rem 0 }
li p { margin: .1rem 0 }
.advice { color: #2166ac }
.note { color: #555; font-size: .9rem }
td:has(+ .chart) { width: 25% }
.chart + td { white-space: nowrap; text-align: right }
table { border-collapse: collapse; width: 100% }
td { padding: .2rem .5rem; border-top: 1px solid #ddd }
.strip { display: flex; height: 2rem; margin-bottom: .5rem }
.strip div { flex-basis: 0 }
.chart { width: 30% }
.chart div { height: 1rem; background: #aaa }
.captured, .chart .winner { background: #2166ac }
.outside { background: #e08214 }
svg { width: 100%; height: 12rem; fill: #2166ac }
svg path { stroke: #aaa; stroke-width: 2; vector-effect: non-scaling-stroke }
svg .limit { stroke: #e08214 }
"""


def as_page(records: Sequence[Record], seconds: float | None = None) -> str:
    summary = summarize(records, seconds)
    parts = [
        f'{OPENING}{_STYLE}</style>{TITLE}<meta name="viewport" content="width=device-width">',
        "<h1>Compile decisions</h1><table>",
        *(f"<tr>{_cells(line)}</tr>" for line in summary.figures),
        f"</table><p>{escape(summary.opening)}</p>",
    ]
    for section in summary.sections:
        parts += _findings(section)
    if groups := grouped(records):
        parts.append("<h2>Decisions</h2>")
    for group in groups:
        parts.append(f"<h3>{escape(group.title)}</h3>")
        if chart := _CHARTS.get(group.record["kind"]):
            parts += chart(group.record)
        if chart is not _tuning:  # whose chart has the details in it
            rows = (f"<tr>{_cells(line)}</tr>" for line in group.details)
            parts.append(f"<table>{''.join(rows)}</table>")
    return "\n".join(parts) + "\n"


def _findings(section: Section) -> Iterator[str]:
    yield f"<h2>{section.heading}</h2><ol>"
    for finding in section.findings:
        yield f"<li><p><b>{escape(finding.cost)}.</b> {escape(finding.cause)}</p>"
        yield f'<p class="advice">{escape(finding.advice)}</p></li>'
    yield f'</ol><p class="note">{escape(section.note)}</p>'


def _cells(*values: object) -> str:
    return "".join(f"<td>{escape(str(value))}</td>" for value in values)


def _memory(record: Record) -> Iterator[str]:
    levels, limit = [int(level) for level in record["levels"]], int(record["limit"])
    top, width = max(*levels, min(limit, 2 * max(levels)), 1), max(len(levels) - 1, 1)
    points = " ".join(
        f"{i / width:.4f},{1 - level / top:.4f}" for i, level in enumerate(levels)
    )
    middle, ceiling = min(int(record["backward_from"]) / width, 1), 1 - limit / top
    yield (
        '<svg viewBox="0 -0.02 1 1.02" preserveAspectRatio="none" role="img" '
        f'aria-label="Memory over the step"><polygon points="0,1 {points} 1,1"/>'
        f'<path class="limit" d="M0,{ceiling:.4f}H1"/><path d="M{middle:.4f},0V1"/></svg>'
    )
    yield (
        f"<p>Memory after each allocation, from 0 to {top / 2**20:,.1f} MiB. Backward starts at "
        f"the grey line.{' The orange one is the limit.' * (limit <= top)}</p>"
    )


def _partitions(record: Record) -> Iterator[str]:
    blocks = []
    for index, partition in enumerate(record["partitions"]):
        place, nodes = (
            "captured" if partition["captured"] else "outside",
            int(partition["nodes"]),
        )
        title = f"{index}: {place}, {nodes} nodes"
        blocks.append(
            f'<div class="{place}" style="flex-grow:{nodes}" title="{title}"></div>'
        )
    yield f'<div class="strip">{"".join(blocks)}</div>'
    yield "<p>Blue is captured, and orange runs outside. Width is the number of nodes.</p>"


def _tuning(record: Record) -> Iterator[str]:
    slowest = (
        max((row["microseconds"] or 0 for row in record["candidates"]), default=0) or 1
    )
    yield "<table>"
    for row in record["candidates"]:
        time, won = row["microseconds"], row["name"] == record["winner"]
        style = f'class="{"winner" if won else "other"}" style="width:{(time or 0) / slowest:.1%}"'
        verdict = ": ".join(
            filter(None, ["winner" if won else row["verdict"], row["reason"]])
        )
        yield f'<tr>{_cells(row["name"])}<td class="chart"><div {style}></div></td>'
        yield f"{_cells('' if time is None else f'{time:.1f} µs', verdict)}</tr>"
    yield "</table>"


_CHARTS = {"memory": _memory, "partitions": _partitions, "tuning": _tuning}

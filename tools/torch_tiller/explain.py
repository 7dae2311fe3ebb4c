"""Runs a program, and reports the regions, memory plans, partitions and tuning of its compiles."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from .tree import Tree

Record = dict[str, Any]

_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1rem; margin: 2rem 0 .5rem }
h2, td { overflow-wrap: anywhere }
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


def observe(arguments: Sequence[str]) -> tuple[int, list[Record]]:
    """The program's exit status, and the records of all its processes."""
    environment = Tree.for_environment().environment()
    with tempfile.TemporaryDirectory(prefix="torch-tiller-") as directory:
        environment["TORCHINDUCTOR_DECISIONS_DIR"] = directory
        program = subprocess.Popen([sys.executable, *arguments], env=environment)
        try:
            program.wait()
        except KeyboardInterrupt:  # how a server is stopped; the program got the signal too
            program.wait()
        files = sorted(Path(directory).glob("*.jsonl"))
        # What follows the last newline was cut off by a kill.
        lines = [line for path in files for line in path.read_text().split("\n")[:-1]]
    status = program.returncode
    return 128 - status if status < 0 else status, list(map(json.loads, lines))


def as_text(records: Sequence[Record]) -> str:
    text = "\n".join(record["text"] for record in records)
    printable = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return printable or "Nothing was compiled with a region, a partition or a tuned op."


def as_page(records: Sequence[Record]) -> str:
    parts = [f'<!doctype html><html lang="en"><meta charset="utf-8"><style>{_STYLE}</style>']
    parts.append("<title>Compile decisions</title><h1>Compile decisions</h1>")
    for record in records:
        title = record["text"].partition("\n")[0]
        parts += [f"<h2>{escape(title)}</h2>", *_SECTIONS[record["kind"]](record)]
    return "\n".join(parts if records else [*parts, f"<p>{as_text(records)}</p>"]) + "\n"


def _cells(*values: object) -> str:
    return "".join(f"<td>{escape(str(value))}</td>" for value in values)


def _region(record: Record) -> Iterator[str]:
    rows = (f"<tr>{_cells(line.strip())}</tr>" for line in record["text"].split("\n")[1:])
    yield f"<table>{''.join(rows)}</table>"


def _memory(record: Record) -> Iterator[str]:
    levels, limit = [int(level) for level in record["levels"]], int(record["limit"])
    top, width = max(*levels, min(limit, 2 * max(levels)), 1), max(len(levels) - 1, 1)
    points = " ".join(f"{i / width:.4f},{1 - level / top:.4f}" for i, level in enumerate(levels))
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
    yield from _region(record)


def _partitions(record: Record) -> Iterator[str]:
    blocks, rows = [], []
    for index, partition in enumerate(record["partitions"]):
        place, nodes = "captured" if partition["captured"] else "outside", int(partition["nodes"])
        title = f"{index}: {place}, {nodes} nodes"
        blocks.append(f'<div class="{place}" style="flex-grow:{nodes}" title="{title}"></div>')
        for split in partition["splits"]:
            rows.append(_cells(index, split["op"], split["reason"], split["source"] or ""))
    yield f'<div class="strip">{"".join(blocks)}</div>'
    yield "<p>Blue is captured, and orange runs outside. Width is the number of nodes.</p>"
    yield f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _tuning(record: Record) -> Iterator[str]:
    slowest = max((row["microseconds"] or 0 for row in record["candidates"]), default=0) or 1
    yield "<table>"
    for row in record["candidates"]:
        time, won = row["microseconds"], row["name"] == record["winner"]
        style = f'class="{"winner" if won else "other"}" style="width:{(time or 0) / slowest:.1%}"'
        verdict = ": ".join(filter(None, ["winner" if won else row["verdict"], row["reason"]]))
        yield f'<tr>{_cells(row["name"])}<td class="chart"><div {style}></div></td>'
        yield f"{_cells('' if time is None else f'{time:.1f} µs', verdict)}</tr>"
    yield "</table>"


_SECTIONS = {
    "region": _region,
    "inlined": _region,
    "traces": _region,
    "memory": _memory,
    "partitions": _partitions,
    "tuning": _tuning,
}

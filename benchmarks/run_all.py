"""Reruns the benchmarks, writes their tables into docs/performance.md, and redraws its plots.

Arguments name the benchmarks to rerun; ``plots`` alone only redraws. A section's marker on that page
has a benchmark's name and arguments, and "training Qwen3" reruns that one section.
"""

from __future__ import annotations

import operator
import re
import subprocess
import sys
from pathlib import Path
from typing import Any


HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs/performance.md"
SECTION = re.compile(r"(?s)(<!-- (\w[\w ]*) -->\n)(.*?)(<!-- end -->)")


def sections() -> dict[str, str]:
    return {found[2]: found[3] for found in SECTION.finditer(PAGE.read_text())}


def sections_of(name: str) -> list[str]:
    return [own for own in sections() if name in (own, own.split()[0])]


def write(name: str, tables: str) -> None:
    def fill(found: re.Match[str]) -> str:
        return (
            f"{found[1]}{tables.strip()}\n{found[4]}" if found[2] == name else found[0]
        )

    PAGE.write_text(SECTION.sub(fill, PAGE.read_text()))


def tables_of(name: str) -> list[list[list[str]]]:
    """Return the cells of each table, with its header as the first row."""
    texts = (sections()[own].strip() for own in sections_of(name))
    blocks = [text for text in "\n\n".join(texts).split("\n\n") if text.startswith("|")]
    tables = [
        [line for line in text.splitlines() if "| --- |" not in line] for text in blocks
    ]
    return [
        [[cell.strip() for cell in line[1:-1].split("|")] for line in own]
        for own in tables
    ]


def draw_training(figure: Any, tables: list[list[list[str]]]) -> None:
    for index, (header, *rows) in enumerate(tables, 1):
        axes = figure.add_subplot(1, len(tables), index)
        ours = sorted({(float(row[4]), float(row[5])) for row in rows})
        axes.plot(*zip(*ours, strict=True), "o-", label="ours, by memory_limit")
        curves: dict[str, list[tuple[float, float]]] = {}
        for way, peak, milliseconds, *_ in filter(operator.itemgetter(0), rows):
            is_budget = way.startswith(("budget", "whole model"))
            label = "activation_memory_budget" if is_budget else way.split(" with ")[0]
            curves.setdefault(label, []).append((float(peak), float(milliseconds)))
        for label, points in curves.items():
            axes.plot(*zip(*sorted(points), strict=True), "s--", label=label)
        axes.set(
            title=header[0],
            xlabel="peak above the start, GiB",
            ylabel="device time, ms",
        )
    axes.legend(fontsize=7)


def draw() -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((9, 4.2), layout="constrained")
    draw_training(
        figure, [table for table in tables_of("training") if table[-1][3] != "none"]
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PAGE.with_name("training.svg"), metadata={"Date": None})


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name != "plots" and not sections_of(name)]:
        sys.exit(
            f"There is no benchmark {unknown.pop()}. They are: {', '.join(sections())}."
        )
    chosen = [own for name in names or sections() for own in sections_of(name)]
    for name in chosen:
        print(f"Running {name}", flush=True)
        script, *arguments = name.split()
        command = [sys.executable, str(HERE / f"{script}.py"), *arguments]
        write(
            name,
            subprocess.run(
                command, stdout=subprocess.PIPE, text=True, check=True
            ).stdout,
        )
    draw()


if __name__ == "__main__":
    main(sys.argv[1:])

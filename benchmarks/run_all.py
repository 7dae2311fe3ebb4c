"""Reruns the benchmarks, writes their tables into docs/performance.md, and redraws its plots.

Arguments name the benchmarks to rerun; ``plots`` alone only redraws.
"""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs/performance.md"
SECTION = re.compile(r"(?s)(<!-- (\w+) -->\n)(.*?)(<!-- end -->)")


def sections() -> dict[str, str]:
    return {found[2]: found[3] for found in SECTION.finditer(PAGE.read_text())}


def write(name: str, tables: str) -> None:
    def fill(found: re.Match[str]) -> str:
        return f"{found[1]}{tables.strip()}\n{found[4]}" if found[2] == name else found[0]

    PAGE.write_text(SECTION.sub(fill, PAGE.read_text()))


def rows_of(name: str) -> list[list[str]]:
    lines = [line for line in sections()[name].splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]


def draw() -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    memory, depth = (Figure((7.5, 4.2), layout="constrained") for _ in range(2))
    axes, rows = memory.subplots(), rows_of("region_memory")
    for way, marker in zip(dict.fromkeys(row[0] for row in rows), "s^o", strict=True):
        points = sorted((float(x), float(y), text) for own, text, x, y in rows if own == way)
        axes.plot(*list(zip(*points, strict=True))[:2], marker, label=way)
        for x, y, text in points:
            shift = (6, -2) if marker != "o" else (-2, -11)  # so that close points stay legible
            axes.annotate(text, (x, y), shift, textcoords="offset points", fontsize=7)
    axes.set(xlabel="peak memory, GiB", ylabel="step time, ms")
    axes.margins(0.14)
    axes.legend()

    axes, rows = depth.subplots(), rows_of("region_compile_time")
    for column, (shift, label) in enumerate([(-0.2, "2 layers"), (0.2, "32 layers")], 2):
        places, seconds = [i + shift for i in range(len(rows))], [float(r[column]) for r in rows]
        axes.bar_label(axes.barh(places, seconds, 0.4, label=label), padding=2)
    axes.set_yticks(range(len(rows)), [f"{how} ({who})" for how, who, *_ in rows])
    axes.set(xlabel="cold compile, s")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.legend()

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        for name, figure in {"memory": memory, "compile-time": depth}.items():
            figure.savefig(PAGE.with_name(f"{name}.svg"), metadata={"Date": None})


def main(names: list[str]) -> None:
    if unknown := set(names) - {*sections(), "plots"}:
        sys.exit(f"There is no benchmark {unknown.pop()}. They are: {', '.join(sections())}.")
    for name in [name for name in names or sections() if name != "plots"]:
        print(f"Running {name}", flush=True)
        command = [sys.executable, str(HERE / f"{name}.py")]
        write(name, subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)
    draw()


if __name__ == "__main__":
    main(sys.argv[1:])

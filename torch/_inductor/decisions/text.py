"""The text of each kind of record, for logs and for ``torch-tiller explain``."""

from __future__ import annotations

import itertools
from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

Record = dict[str, Any]


def describe(entry: Record) -> str:
    lines = {
        "region": _region,
        "inlined": _inlined,
        "unchanged": _unchanged,
        "traces": _traces,
        "memory": _memory,
        "partitions": _partitions,
        "skipped": lambda entry: iter([entry["cause"]]),
        "tuning": _tuning,
        "compile": _compile,
        "calls": _calls,
    }
    return "\n  ".join(lines[entry["kind"]](entry))


def _compile(entry: Record) -> Iterator[str]:
    cause = (
        f"again, after this check failed: {entry['cause']}"
        if entry["cause"]
        else "for the first time"
    )
    yield f"{entry['seconds']:.1f} s to compile {entry['name']} [{entry['number']}] {cause}"


def _calls(entry: Record) -> Iterator[str]:
    places = {
        "on_host": "on the host",
        "on_device": "on the GPU",
        "period": "from one to the next",
    }
    times = ", ".join(
        f"{entry[k] * 1e3:.2f} ms {x}"
        for k, x in places.items()
        if entry[k] is not None
    )
    part = ", forward only" * entry["trains"]
    count = (
        f"{entry['calls']:,}" + f" ({entry['replayed']:,} replayed)" * entry["on_gpu"]
    )
    yield f"calls of {entry['name']} [{entry['number']}]{part}: {count}, {times}"


def _inlined(entry: Record) -> Iterator[str]:
    yield f"block {entry['name']} is inlined, because {entry['cause']}"


def _unchanged(entry: Record) -> Iterator[str]:
    if "source" not in entry:
        yield f"{entry['name']} is left as it is, because {entry['cause']}"
    else:
        source = f" at {entry['source']}" if entry["source"] else ""
        yield f"{entry['name']} is not used{source}, because {entry['cause']}"


def _traces(entry: Record) -> Iterator[str]:
    yield f"region {entry['name']}: calls {entry['calls']}, traced {entry['traced']}"
    yield from _causes(entry)


def _causes(entry: Record) -> Iterator[str]:
    first: dict[tuple[str, str], Record] = {}
    for cause in entry["causes"]:
        first.setdefault((cause["source"], cause["advice"]), cause)
    for cause in first.values():
        source = f" at {cause['source']}" if cause["source"] else ""
        yield f"traced again, because {cause['cause']}{source}. {cause['advice']}"


def _region(entry: Record) -> Iterator[str]:
    yield (
        f"region {entry['name']} ({entry['graph']}): "
        f"calls {entry['calls']}, bodies compiled {entry['bodies']}"
    )
    if "traced" in entry:
        yield f"calls traced {entry['traced']}"
        yield from _causes(entry)
    for number, difference in enumerate(entry["differences"], 2):
        yield f"body {number} {difference}"
    if entry["saved_bytes"]:
        yield f"saves {entry['saved_bytes']:,} bytes for backward, over all calls"
    for key, value in entry["settings"].items():
        yield f"{key} = {value}"


def _memory(entry: Record) -> Iterator[str]:
    def budget(value: float | None) -> str:
        return (
            "as without a limit" if value is None else f"with a budget of {value:.2g}"
        )

    yield f"memory: peak {entry['peak']:,} bytes, limit {entry['limit']:,}"
    yield f"the peak is {entry['basis']}"
    if entry["sizes"]:
        yield f"it is for dynamic sizes of {entry['sizes']}, and holds for all others that fit"
    yield f"the graph is partitioned {budget(entry['budget'])}"
    for call, equal in itertools.groupby(
        enumerate(entry["calls"], 1), lambda pair: pair[1]
    ):
        first, *rest = (number for number, _ in equal)
        numbers = f"calls {first} to {rest[-1]}" if rest else f"call {first}"
        saved = f"{call['saved_bytes']:,} bytes saved"
        yield f"{numbers} ({call['name']}): {budget(call['budget'])}, {saved}{' each' * bool(rest)}"
    for tensor in entry["largest"]:
        yield f"at the peak: {tensor['what']}, {tensor['bytes']:,} bytes"


def _partitions(entry: Record) -> Iterator[str]:
    partitions = entry["partitions"]
    captured = sum(partition["captured"] for partition in partitions)
    outside = len(partitions) - captured
    yield f"partitions ({entry['graph']}): {captured} captured, {outside} outside"
    for index, partition in enumerate(partitions):
        place = "captured" if partition["captured"] else "outside"
        yield f"{index:>3} {place:<8} {partition['nodes']} nodes"
        if "skipped" in partition:
            yield f"      not replayed: {partition['skipped']}"
        for split in partition["splits"]:
            source = f" at {split['source']}" if split["source"] else ""
            yield f"      {split['op']}{source}: {split['reason']}"


def _tuning(entry: Record) -> Iterator[str]:
    yield f"{entry['name']}({entry['arguments']}): calls {entry['calls']}, {entry['basis']}"
    yield from candidate_rows(entry["candidates"], entry["winner"])


def candidate_rows(candidates: Sequence[Record], winner: str) -> Iterator[str]:
    width = max((len(row["name"]) for row in candidates), default=0)
    for row in candidates:
        time = "-" if row["microseconds"] is None else f"{row['microseconds']:.1f} us"
        error = "-" if row["error"] is None else f"{row['error']:.1e}"
        verdict = "winner" if row["name"] == winner else row["verdict"]
        reason = f": {row['reason']}" if row["reason"] else ""
        yield f"{row['name']:<{width}} {time:>11}  error {error:<7}  {verdict}{reason}"

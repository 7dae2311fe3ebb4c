"""Joins the records that say the same, as those of several ranks or of recompiles do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


@dataclass
class Group:
    record: Record  # the first one
    counts: Counter[int] = field(default_factory=Counter)  # by process

    @property
    def title(self) -> str:
        times, notes = max(self.counts.values()), []
        if times > 1:
            notes.append(f"{'up to ' * (min(self.counts.values()) < times)}{times} times")
        if len(self.counts) > 1:
            notes.append(f"in each of {len(self.counts)} processes")
        title = self.record["text"].partition("\n")[0]
        return f"{title} [{' '.join(notes)}]" if notes else title

    @property
    def details(self) -> list[str]:
        if self.record["kind"] != "partitions":
            return [line.removeprefix("  ") for line in self.record["text"].split("\n")[1:]]
        return [
            f"{counted(count, 'call')} of {where}: {reason}"
            for (where, reason), count in splits_in(self.record).items()
        ]


def splits_in(record: Record) -> Counter[tuple[str, str]]:
    """Count the ops outside CUDA graphs by place and reason, since each layer repeats them."""
    return Counter(
        (" at ".join(filter(None, [split["op"], split["source"]])), split["reason"])
        for partition in record["partitions"]
        for split in partition["splits"]
    )


def grouped(records: Iterable[Record]) -> list[Group]:
    groups: dict[Hashable, Group] = {}
    for record in records:
        groups.setdefault(_key(record), Group(record)).counts[record.get("process", 0)] += 1
    return list(groups.values())


def _key(record: Record) -> Hashable:
    if record["kind"] != "tuning":
        return record["text"]
    # Each rank measures times of its own, or finds those of another in the store.
    verdicts = [(row["name"], row["verdict"]) for row in record["candidates"]]
    return *(record[key] for key in ("name", "arguments", "graph", "calls", "winner")), *verdicts

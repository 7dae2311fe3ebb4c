"""Joins the records that say the same, as those of several ranks or of recompiles do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any


Record = dict[str, Any]

THE_OP = "the op itself"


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
            notes.append(
                f"{'up to ' * (min(self.counts.values()) < times)}{times} times"
            )
        if len(self.counts) > 1:
            notes.append(f"in each of {len(self.counts)} processes")
        title = self.record["text"].partition("\n")[0]
        return f"{title} [{' '.join(notes)}]" if notes else title

    @property
    def details(self) -> list[str]:
        if self.record["kind"] != "partitions":
            return [
                line.removeprefix("  ") for line in self.record["text"].split("\n")[1:]
            ]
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
    decided = (x for x in records if x["kind"] not in ("compile", "calls"))
    for record in _join_unsupported(decided):
        groups.setdefault(_key(record), Group(record)).counts[
            record.get("process", 0)
        ] += 1
    return list(groups.values())


def _join_unsupported(records: Iterable[Record]) -> Iterator[Record]:
    """Make one record of the calls that an op's candidates all leave out for one reason."""
    joined: dict[tuple[int, str, str], dict[str, int]] = {}
    first: dict[tuple[int, str, str], Record] = {}
    for record in records:
        others = [row for row in record.get("candidates", ()) if row["name"] != THE_OP]
        if others and all(row["verdict"] == "left out" for row in others):
            reason = "; ".join(dict.fromkeys(row["reason"] for row in others))
            key = record.get("process", 0), record["name"], reason
            first.setdefault(key, record)
            joined.setdefault(key, {})[record["arguments"]] = record["calls"]
        else:
            yield record
    for (process, name, reason), calls in joined.items():
        lines = [f"calls {count}: {arguments}" for arguments, count in calls.items()]
        yield {
            "kind": "unsupported",
            "process": process,
            "graph": (one := first[process, name, reason])["graph"],
            "is_builtin": one.get("is_builtin"),
            "name": name,
            "reason": reason,
            "calls": sum(calls.values()),
            "text": "\n".join([f"{name} is not tuned: {reason}", *lines]),
        }


def _key(record: Record) -> Hashable:
    if record["kind"] == "partitions":
        # A recompile at another size has other numbers of nodes.
        return record["text"].partition("\n")[0], *splits_in(record).items()
    if record["kind"] != "tuning":
        return record["text"]
    # Each rank measures times of its own, or finds those of another in the store.
    verdicts = [(row["name"], row["verdict"]) for row in record["candidates"]]
    return *(
        record[key] for key in ("name", "arguments", "graph", "calls", "winner")
    ), *verdicts

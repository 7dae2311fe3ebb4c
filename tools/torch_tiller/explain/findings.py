"""Picks from the records what costs time, and says what to change.

A cost is only ever a count or a time that a record holds, or a product or difference of those.
"""

from __future__ import annotations

import re
import runpy
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..series import SOURCE
from . import times
from .finding import Finding, START_UP, STEP
from .groups import counted, grouped, Record, splits_in, THE_OP


_MOST_SHOWN = 4
_NOTHING = (
    "Nothing was compiled. torch.compile(model) compiles the calls of the model that it returns, and none "
    "of its methods. So generate runs in eager, unless it gets a compile_config and a static cache, or "
    "you call torch_tiller.transformers.generate."
)
_ASKED_FOR = re.compile(r"\brule |cudagraph_unsafe|partition.op|triton.cudagraphs")
_TIMES = (
    "Times are the tuner's for one call, multiplied by the places in the graph that make it. "
    "A place inside a region runs once for each call of the region."
)


@dataclass(frozen=True)
class Section:
    heading: str
    findings: list[Finding]
    note: str


@dataclass(frozen=True)
class Summary:
    opening: str
    figures: list[str]
    sections: list[Section]


def summarize(records: Sequence[Record], seconds: float | None) -> Summary:
    if not records:
        return Summary(_NOTHING, [], [])
    found = [*times.timed_findings(records), *_bodies(records)]
    if not any(finding.topic[0] == "compiles" for finding in found):
        found += _recompiles(records)
    for group in grouped(records):
        found += _FINDERS[group.record["kind"]](group.record)
    if times.is_on_cpu(records):
        found = [
            x
            for x in found
            if x.topic[0] not in ("forced split", "skipped", "built-in")
        ]
    costliest: dict[tuple[str, ...], Finding] = {}
    for finding in sorted(found, key=lambda x: (-x.seconds, -x.microseconds, -x.count)):
        costliest.setdefault(finding.topic, finding)

    def weight(heading: str) -> tuple[float, float]:
        measured = max((x.seconds for x in found if x.heading == heading), default=0)
        return -measured, -times.seconds_under(heading, records)

    sections = [
        _section(heading, own)
        for heading in sorted((START_UP, STEP), key=weight)
        if (
            own := [
                finding for finding in costliest.values() if finding.heading == heading
            ]
        )
    ]
    opening = (
        "What to change, by its cost."
        if found
        else "These compiles show nothing to change."
    )
    if seconds is not None:
        opening += f" The last record came {seconds:.1f} s after the program started."
    return Summary(opening, times.figures(records), sections)


def _section(heading: str, findings: list[Finding]) -> Section:
    shown, notes = findings[:_MOST_SHOWN], []
    if len(findings) > len(shown):
        notes.append(f"The decisions below show {len(findings) - len(shown)} more.")
    if any(finding.microseconds for finding in shown):
        notes.append(_TIMES)
    if len(shown) > 1 and not all(x.seconds or x.microseconds for x in shown):
        notes.append("What was not timed is ordered by the work that it repeats.")
    return Section(heading, shown, " ".join(notes))


def _recompiles(records: Sequence[Record]) -> Iterator[Finding]:
    graphs = Counter(
        (
            record["name"],
            record.get("graph"),
            repr(record.get("settings")),
            record.get("process"),
        )
        for record in records
        if record["kind"] in ("region", "traces")
    )
    for (name, *_), count in graphs.items():
        if count > 1:
            yield Finding(
                START_UP,
                ("graphs", name),
                counted(count - 1, "extra graph"),
                f"The region {name} is in {count} graphs, after recompiles or graph breaks.",
                "TORCH_LOGS=recompiles,graph_breaks gives the causes. If a size changes, mark it "
                "with torch._dynamo.mark_dynamic before the first call.",
                count - 1,
            )


def _traces(record: Record) -> Iterator[Finding]:
    by_place: dict[tuple[str, str], list[str]] = {}
    for cause in record.get("causes", ()):
        by_place.setdefault((cause["source"], cause["advice"]), []).append(
            cause["cause"]
        )
    for (source, advice), causes in by_place.items():
        where = f" at {source}" if source else ""
        yield Finding(
            START_UP,
            ("traces", record["name"], source, advice),
            counted(len(causes), "extra trace"),
            f"The region {record['name']} is traced again, because {causes[0]}{where}.",
            advice,
            len(causes),
        )


def _bodies(records: Sequence[Record]) -> Iterator[Finding]:
    """Find regions with several bodies. A memory limit needs one for each budget that it gives."""
    planned: Counter[str] = Counter()
    for record in records:
        if record["kind"] == "memory":
            budgets = {
                (call["name"], call["budget"]) for call in record.get("calls", ())
            }
            planned |= Counter(name for name, _ in budgets)
    for record in records:
        if record["kind"] != "region":
            continue
        name, bodies = record["name"], record["bodies"]
        needed = max(planned[name], 1)
        if bodies > needed:
            yield Finding(
                START_UP,
                ("bodies", name),
                counted(bodies - needed, "extra body", "extra bodies"),
                f"The region {name} is compiled {bodies} times for "
                f"{counted(record['calls'], 'call')}. "
                + (
                    f"The memory limit needs only {needed}."
                    if needed > 1
                    else f"The second body {record['differences'][0]}."
                ),
                "Unless the calls are meant to differ, give them the same code and inputs of one "
                "shape, layout, dtype and requires_grad.",
                bodies - needed,
            )


def _inlined(record: Record) -> Iterator[Finding]:
    # The file imports nothing of torch's, and a record has only the text of its refusal.
    refusals = runpy.run_path(
        str(SOURCE / "torch/_higher_order_ops/regions/refusals.py")
    )
    fixes = (
        refusal.fix
        for refusal in refusals["Refusal"]
        if re.fullmatch(
            ".*".join(map(re.escape, refusal.cause.split("{}"))),
            record["cause"],
            re.DOTALL,
        )
    )
    yield Finding(
        START_UP,
        ("inlined", record["name"], record["cause"]),
        "Every call compiled apart",
        f"The block {record['name']} is inlined, because {record['cause']}.",
        " ".join(fixes),
        float("inf"),  # no call shares a trace or a body with another
    )


def _partitions(record: Record) -> Iterator[Finding]:
    for (where, reason), count in splits_in(record).items():
        is_asked_for = _ASKED_FOR.search(reason)
        yield Finding(
            STEP,
            (
                "split" if is_asked_for else "forced split",
                record["graph"],
                where,
                reason,
            ),
            f"{counted(count, 'call')} outside CUDA graphs",
            f"The {record['graph']} graph is split at {where}: {reason}.",
            "If it can be captured, drop that rule, tag or setting. If not, "
            "triton.cudagraph_direct_replay makes splits cheaper in inference."
            if is_asked_for
            else "Keep that work on the GPU, with sizes that do not depend on data, or move it "
            "out of the compiled function.",
            count,
        )


def _skipped(record: Record) -> Iterator[Finding]:
    cause = record["cause"].removeprefix("skipping cudagraphs due to ").strip()
    yield Finding(
        STEP,
        ("skipped", cause),
        "calls without CUDA graphs",
        f"A graph is not replayed, because of {cause.partition(chr(10))[0].rstrip('.')}.",
        "Remove that cause: each kernel is then no longer launched from Python.",
        1,
    )


def _memory(record: Record) -> Iterator[Finding]:
    budgets = [call["budget"] for call in record.get("calls", ())]
    count = sum(budget is not None and budget < 1 for budget in budgets)
    if count or record.get("budget") not in (None, 1):
        what = (
            f"{count} of {counted(len(budgets), 'region call')}"
            if count
            else "The graph"
        )
        yield Finding(
            STEP,
            ("memory",),
            f"{what} on a memory budget",
            f"Backward recomputes activations to stay within {record['limit'] / 2**20:,.1f} MiB.",
            "Raise memory_limit, or use a smaller batch.",
            count or 1,
        )


def _unsupported(record: Record) -> Iterator[Finding]:
    is_builtin = record.get("is_builtin")
    # The kernels for decoding have nothing to give to a training step.
    if (calls := record["calls"]) and not (
        is_builtin and record["graph"] != "inference"
    ):
        yield Finding(
            STEP,
            (
                "built-in" if is_builtin else "unsupported",
                record["name"],
                record["reason"],
            ),
            f"Not tuned in {counted(calls, 'place')}",
            f"No candidate of {record['name']} applies: {record['reason']}.",
            "It is for a decode step in bfloat16 or float16."
            if is_builtin
            else "Change what the candidates do not take, or register one that takes it.",
            0,  # the op itself may be the fastest, as a large matmul is
        )


def _unchanged(record: Record) -> Iterator[Finding]:
    for start, (heading, cost, advice) in _LEFT_ALONE.items():
        if record["name"].startswith(start):
            yield Finding(
                heading, (start, record["cause"]), cost, f"{record['text']}.", advice, 2
            )


def _tuning(record: Record) -> Iterator[Finding]:
    name, winner, calls = record["name"], record["winner"], record["calls"]
    if not calls:
        return  # it gave way to another match
    rows = record["candidates"]
    call = f"{name}({textwrap.shorten(record['arguments'], 80, placeholder=' ...')})"
    times = {
        row["name"]: row["microseconds"]
        for row in rows
        if row["microseconds"] is not None
    }
    spent, places = times.get(winner, 0.0) * calls, counted(calls, "place")
    # What a candidate that was never timed would save is unknown, but it is less than all.
    cost = f"Up to {spent:,.1f} us in {places}" if spent else f"Not tuned in {places}"
    others = [row for row in rows if row["name"] not in (winner, THE_OP)]
    for row in others:
        if row["verdict"] not in ("passed", "left out"):
            yield Finding(
                STEP,
                ("dropped", name, row["verdict"]),
                cost,
                f"{call} dropped {row['name']} ({row['verdict']}): {row['reason']}.",
                "Free memory on the device, and run again."
                if row["verdict"] == "out of memory"
                else "Correct the candidate or its registration. If it cannot take this call, "
                "say so with supports=.",
                calls,
                spent,
            )
    fastest = min(times, key=times.__getitem__, default=winner)
    if winner == THE_OP and (lost := spent - times.get(fastest, 0.0) * calls) > 0:
        yield Finding(
            STEP,
            ("threshold", name),
            f"{lost:,.1f} us in {places}",
            f"{call} keeps the op itself, at {times[winner]:,.1f} us, though {fastest} took "
            f"{times[fastest]:,.1f} us.",
            "If the registration is yours, lower its min_speedup_threshold.",
            calls,
            lost,
        )


# By the start of a record's name. Anything else costs what it does on stock torch.
_LEFT_ALONE = {
    "chunked_loss": (
        STEP,
        "The logits exist whole",
        "Give the head's result to a plain cross-entropy inside the compiled function, and use it for nothing else.",
    ),
    "the mask of attention": (
        STEP,
        "Attention reads a dense mask",
        "Remove that cause, and attention skips what a causal, padded or packed mask hides.",
    ),
    "the next start": (
        START_UP,
        "Traced at each start",
        "Remove that cause, and the function is stored.",
    ),
}
_FINDERS = {
    "region": _traces,
    "unsupported": _unsupported,
    "inlined": _inlined,
    "unchanged": _unchanged,
    "traces": _traces,
    "memory": _memory,
    "partitions": _partitions,
    "skipped": _skipped,
    "tuning": _tuning,
}

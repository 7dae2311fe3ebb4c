"""A record of what the compile controls decided: regions, partitions and tuned calls.

Records are plain JSON values. They are cached with the compiled graph and published whenever
it is loaded, so a warm start reports the same as a cold one. If ``TORCHINDUCTOR_DECISIONS_DIR``
is set, each process also appends them to a file there.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import weakref
from typing import Any, TYPE_CHECKING

from torch._logging import getArtifactLogger, trace_structured, warning_once

from .virtualized import V


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from .graph import GraphLowering

Record = dict[str, Any]

log = logging.getLogger(__name__)
_logs = {
    "region": getArtifactLogger(__name__, "compile_regions"),
    "inlined": getArtifactLogger(__name__, "compile_regions"),
    "traces": getArtifactLogger(__name__, "compile_regions"),
    "memory": getArtifactLogger(__name__, "compile_regions"),
    "partitions": getArtifactLogger(__name__, "cudagraph_partitions"),
    "tuning": getArtifactLogger(__name__, "custom_op_tuning"),
}
_pending: weakref.WeakKeyDictionary[GraphLowering, list[Record]] = (
    weakref.WeakKeyDictionary()
)
_collectors: dict[int, list[Record]] = {}
_offered: list[Record] = []
_held: list[list[Record]] = []


@contextlib.contextmanager
def collect() -> Iterator[list[Record]]:
    """Yields a list that receives the records of each graph compiled or loaded in the block.

    Example::

        with decisions.collect() as records:
            torch.compile(model)(x)
        print(*map(decisions.describe, records), sep="\\n")
    """
    records: list[Record] = []
    _collectors[id(records)] = records
    try:
        yield records
    finally:
        del _collectors[id(records)]


def root_graph() -> GraphLowering:
    graph = V.graph
    while hasattr(graph, "parent"):
        graph = graph.parent
    return graph


def record(kind: str, **fields: object) -> Record:
    """Adds a record to the graph being compiled. The caller may go on filling it in."""
    graph = root_graph()
    entry = {"kind": kind, "graph": graph.get_training_phase(), **fields}
    _pending.setdefault(graph, []).append(entry)
    return entry


def adopt(records: Sequence[Record]) -> None:
    """Adds records that were made before the graph being compiled existed."""
    for entry in records:
        record(**{key: value for key, value in entry.items() if key != "graph"})


def recorded(graph: GraphLowering) -> list[Record]:
    return _pending.get(graph, [])


@contextlib.contextmanager
def offering_traces(records: Sequence[Record]) -> Iterator[None]:
    """Has Dynamo's account of each region join the record that Inductor publishes in the block.

    Those that are left, as all are under another backend, are published when it ends.
    """
    _offered.extend(records)
    try:
        yield
    finally:
        rest, _offered[:] = _offered[:], []
    publish(rest)


@contextlib.contextmanager
def withdrawn_on_failure() -> Iterator[None]:
    """Publishes the records of the block only when it ends, and only if it does not raise."""
    _held.append([])
    try:
        yield
    finally:
        records = _held.pop()
    publish(records)


def _with_traces(entry: Record) -> Record:
    for traces in _offered if entry["kind"] == "region" else ():
        if traces["name"] == entry["name"]:
            _offered.remove(traces)
            return {**entry, "traced": traces["traced"], "causes": traces["causes"]}
    return entry


def publish(records: Sequence[Record]) -> None:
    if _held:
        _held[-1].extend(records)
    if _held or not records:
        return
    records = list(map(_with_traces, records))
    for collector in _collectors.values():
        collector.extend(records)
    for entry in records:
        if _logs[entry["kind"]].isEnabledFor(logging.DEBUG):
            _logs[entry["kind"]].debug("%s", describe(entry))
    if directory := os.environ.get("TORCHINDUCTOR_DECISIONS_DIR"):
        _append(directory, records)
    trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": "compile_decisions", "encoding": "json"},
        payload_fn=lambda: list(records),
    )


def _append(directory: str, records: Sequence[Record]) -> None:
    """A report is no reason to fail a compile. A worker may outlive the directory's owner."""
    lines = [json.dumps({**e, "text": describe(e)}) + "\n" for e in records]
    try:
        with open(os.path.join(directory, f"{os.getpid()}.jsonl"), "a") as file:
            file.writelines(lines)
    except OSError as error:
        warning_once(
            log,
            "Compile decisions are not recorded, since TORCHINDUCTOR_DECISIONS_DIR "
            "(%s) cannot be written to: %s",
            directory,
            error.strerror,
        )


def publish_for(graph: GraphLowering) -> None:
    publish(recorded(graph))


def describe(entry: Record) -> str:
    lines = {
        "region": _region,
        "inlined": _inlined,
        "traces": _traces,
        "memory": _memory,
        "partitions": _partitions,
        "tuning": _tuning,
    }
    return "\n  ".join(lines[entry["kind"]](entry))


def _inlined(entry: Record) -> Iterator[str]:
    yield f"block {entry['name']} is inlined, because {entry['cause']}"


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
        yield f"holds for dynamic sizes up to {entry['sizes']}"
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

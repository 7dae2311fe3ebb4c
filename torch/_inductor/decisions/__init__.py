"""A record of what the compile controls decided: regions, partitions and tuned calls.

Records are plain JSON values. They are cached with the compiled graph and published whenever
it is loaded, so a warm start reports the same as a cold one. If ``TORCHINDUCTOR_DECISIONS_DIR``
is set, each process also appends them to a file there.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import weakref
from typing import TYPE_CHECKING

from torch._logging import getArtifactLogger, trace_structured, warning_once

from ..virtualized import V
from .text import candidate_rows, describe, Record  # noqa: F401


if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..graph import GraphLowering

log = logging.getLogger(__name__)
_logs = {
    "region": getArtifactLogger(__name__, "compile_regions"),
    "inlined": getArtifactLogger(__name__, "compile_regions"),
    "unchanged": getArtifactLogger(__name__, "compile_regions"),
    "traces": getArtifactLogger(__name__, "compile_regions"),
    "memory": getArtifactLogger(__name__, "compile_regions"),
    "partitions": getArtifactLogger(__name__, "cudagraph_partitions"),
    "skipped": getArtifactLogger(__name__, "cudagraph_partitions"),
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
    append_to_directory(records)
    trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": "compile_decisions", "encoding": "json"},
        payload_fn=lambda: list(records),
    )


def publish_unchanged(name: str, cause: str) -> None:
    """Says why a mode leaves some code as stock torch compiles it."""
    publish([{"kind": "unchanged", "name": name, "cause": cause}])


def mark_not_captured(
    records: Sequence[Record], cause: str, index: int | None = None
) -> None:
    """Amends the record of one of the partitions that were meant for CUDA graphs, or of all."""
    rows = [row for entry in records for row in entry.get("partitions", ())]
    meant = [row for row in rows if row["captured"] or "skipped" in row]
    for row in meant if index is None else meant[index : index + 1]:
        row.update(captured=False, skipped=row.get("skipped", cause))


def append_to_directory(records: Sequence[Record]) -> None:
    """A report is no reason to fail a compile. A worker may outlive the directory's owner."""
    if not (directory := os.environ.get("TORCHINDUCTOR_DECISIONS_DIR")):
        return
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

"""The run's own figures, and the findings that follow from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .finding import Finding, START_UP, STEP
from .groups import counted, Record


_MOST_LINES = 6
_FEWEST_CALLS = 8  # for a median to mean anything
_LONG_COMPILE = 5.0  # seconds
_LARGE_GRAPH = 100  # ops; a smaller one is slow only while the compiler sets itself up


def _of_kind(records: Sequence[Record], kind: str) -> list[Record]:
    """Return those of the process that has most, since ranks repeat each other."""
    own: dict[int, list[Record]] = {}
    for record in records:
        if record["kind"] == kind:
            own.setdefault(record.get("process", 0), []).append(record)
    return max(own.values(), key=len, default=[])


def _total(calls: Record) -> float:
    return calls["calls"] * max(calls["on_host"], calls["on_device"] or 0)


def figures(records: Sequence[Record]) -> list[str]:
    compiles = sorted(_of_kind(records, "compile"), key=lambda x: -x["seconds"])
    calls = sorted(_of_kind(records, "calls"), key=lambda x: -_total(x))
    return [x["text"] for own in (compiles, calls) for x in own[:_MOST_LINES]]


def seconds_under(heading: str, records: Sequence[Record]) -> float:
    """Return the most that a finding without a time of its own could cost."""
    if heading == START_UP:
        return sum(x["seconds"] for x in _of_kind(records, "compile"))
    return sum(map(_total, _of_kind(records, "calls")))


def is_on_cpu(records: Sequence[Record]) -> bool:
    calls = _of_kind(records, "calls")
    return bool(calls) and not any(x["on_gpu"] for x in calls)


def timed_findings(records: Sequence[Record]) -> Iterator[Finding]:
    compiles, calls = _of_kind(records, "compile"), _of_kind(records, "calls")
    has_regions = any(x["kind"] in ("region", "traces", "inlined") for x in records)
    has_partitions = any(x["kind"] in ("partitions", "skipped") for x in records)
    for source in dict.fromkeys(x["source"] for x in compiles):
        first, *later = own = [x for x in compiles if x["source"] == source]
        name = f"{first['name']} ({source})"
        if again := [x for x in later if x["cause"]]:
            seconds, cause = sum(x["seconds"] for x in again), again[-1]["cause"]
            advice = (
                "Mark the size with torch._dynamo.mark_dynamic before the first call, and leave dynamic unset."
                if "size mismatch" in cause
                else "Keep that the same from call to call. Pass a number that changes as a tensor."
            )
            cost = f"{seconds:.1f} s in {counted(len(again), 'further compile')}"
            yield Finding(
                START_UP,
                ("compiles", source),
                cost,
                f"{name} is compiled again, after this check failed: {cause}.",
                advice,
                len(again),
                seconds=seconds,
            )
        is_long = first["seconds"] >= _LONG_COMPILE and first["ops"] >= _LARGE_GRAPH
        if is_long and not has_regions:
            advice = 'If its model repeats a block, mode="regional" compiles that once.'
            cause = f"{name} is compiled without regions."
            yield Finding(
                START_UP,
                ("long", source),
                f"Up to {first['seconds']:.1f} s",
                cause,
                advice,
                1,
                seconds=first["seconds"] / 2,
            )
        for reason in dict.fromkeys(reason for x in own for reason in x["breaks"]):
            advice = "Move that out of the compiled code. TORCH_LOGS=graph_breaks shows the line."
            yield Finding(
                STEP,
                ("break", reason),
                "A graph break",
                f"{name} leaves its graph: {reason}.",
                advice,
                1,
            )
    steady = [x for x in calls if x["calls"] >= _FEWEST_CALLS and not x["trains"]]
    for record in steady:
        host, device = record["on_host"], record["on_device"]
        if device is not None and host > device:
            advice = (
                "See the other findings about CUDA graphs."
                if has_partitions or record["replayed"]
                else 'Replay it from a CUDA graph, as mode="regional-autotune" does.'
            )
            cause = f"The GPU waits for the host in {record['name']}."
            cost = f"{(host - device) * 1e3:.2f} ms in each of {counted(record['calls'], 'call')}"
            yield Finding(
                STEP,
                ("host", record["source"]),
                cost,
                cause,
                advice,
                1,
                seconds=(host - device) * record["calls"],
            )
    if steady and not any(x["trains"] for x in calls):
        main = max(steady, key=_total)
        inside = seconds_under(STEP, records) / main["calls"]
        if (outside := (main["period"] or 0) - inside) > inside:
            cause = f"Most of the time between two calls of {main['name']} is spent outside compiled graphs."
            advice = (
                "Compile the rest of the step too, or take it out of the loop. For transformers' generate, "
                "use torch_tiller.transformers.generate."
            )
            cost = f"{outside * 1e3:.2f} ms in each of {counted(main['calls'], 'step')}"
            yield Finding(
                STEP,
                ("outside",),
                cost,
                cause,
                advice,
                1,
                seconds=outside * main["calls"],
            )

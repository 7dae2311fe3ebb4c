import pytest

from torch._higher_order_ops.regions.refusals import CannotKeepRegion, Refusal
from torch._inductor import decisions
from torch._inductor.op_tuning.candidates import LEFT_OUT, THE_OP
from torch_tiller.explain import as_page, as_text
from torch_tiller.explain.findings import summarize


def record(kind, **fields):
    entry = {"kind": kind, "graph": "inference", "process": 0, **fields}
    return {**entry, "text": decisions.describe(entry)}


def region(name="Layer", differences=(), **fields):
    counts = {"calls": 32, "bodies": len(differences) + 1, "saved_bytes": 0}
    return record(
        "region", name=name, differences=differences, settings={}, **counts, **fields
    )


def tuning(name, *rows, winner=THE_OP, calls=1, arguments="x", **fields):
    candidates = [
        {
            "name": name,
            "verdict": verdict,
            "microseconds": time,
            "reason": "why",
            "error": None,
        }
        for name, verdict, time in rows
    ]
    chosen = {"winner": winner, "candidates": candidates, "basis": "tuned"}
    return record(
        "tuning", name=name, arguments=arguments, calls=calls, **chosen, **fields
    )


def findings(*records):
    return [
        finding
        for section in summarize(records, None).sections
        for finding in section.findings
    ]


def test_start_up_is_ordered_by_the_work_that_is_repeated():
    causes = [
        {
            "cause": f"self.n is {n}",
            "source": "model.py:7",
            "advice": "Hold it in a tensor.",
        }
        for n in range(31)
    ]
    traced = region(traced=32, causes=causes)
    first, second = findings(region("Head", ["takes 3 inputs, not 2"]), traced)
    assert (first.cost, first.advice) == ("31 extra traces", "Hold it in a tensor.")
    assert "model.py:7" in first.cause
    assert second.cost == "1 extra body" and "takes 3 inputs" in second.cause


@pytest.mark.parametrize("refusal", Refusal)
def test_an_inlined_block_comes_with_the_fix_for_its_cause(refusal):
    cause = str(CannotKeepRegion(refusal, "a (.*\ndetail"))
    (finding,) = findings(record("inlined", name="Layer", cause=cause))
    assert finding.advice == refusal.fix


def test_a_step_is_ordered_by_time_and_what_was_not_timed_gets_none():
    found = findings(
        tuning("unsupported", ("a", LEFT_OUT, None), (THE_OP, "passed", None), calls=9),
        tuning("close", ("a", "passed", 9.5), (THE_OP, "passed", 10.0), calls=4),
        tuning(
            "broken", ("a", "wrong", None), ("b", "passed", 20.0), winner="b", calls=2
        ),
        tuning("fine", ("a", "passed", 99.0), ("b", LEFT_OUT, None), winner="a"),
        tuning("gave way", ("a", "wrong", None), (THE_OP, "passed", 99.0), calls=0),
    )
    assert [(finding.topic[1], finding.cost) for finding in found] == [
        ("broken", "Up to 40.0 us in 2 places"),
        ("close", "2.0 us in 4 places"),
        ("unsupported", "Not tuned in 9 places"),
    ]


def test_an_op_that_no_candidate_takes_comes_after_what_is_known_to_cost():
    found = findings(
        tuning("matmul", ("a", LEFT_OUT, None), (THE_OP, "passed", None), calls=99),
        tuning("broken", ("a", "wrong", None), (THE_OP, "passed", None)),
    )
    assert [finding.topic[1] for finding in found] == ["broken", "matmul"]


def test_a_split_that_each_layer_repeats_is_one_finding_and_one_line():
    def outside(op, reason):
        splits = [{"op": op, "source": "model.py:3", "reason": reason}]
        return {"captured": False, "nodes": 1, "splits": splits}

    rows = [outside("item", "cpu ops"), *[outside("attention", "rule is_long")] * 32]
    asked, forced = findings(split := record("partitions", partitions=rows))
    assert (
        asked.cost == "32 calls outside CUDA graphs"
        and "drop that rule" in asked.advice
    )
    assert "on the GPU" in forced.advice
    assert (
        as_text([split]).count("attention") == as_page([split]).count("attention") == 2
    )
    recompiled = record("partitions", partitions=[{**row, "nodes": 2} for row in rows])
    assert "33 outside [2 times]" in as_text([split, recompiled])


def test_calls_that_no_candidate_takes_are_counted_and_listed_together():
    rows = ("a", LEFT_OUT, None), (THE_OP, "passed", None)
    calls = [tuning("op", *rows, arguments=f"x{n}", calls=n) for n in (1, 2, 3)]
    records = [{**call, "process": rank} for call in calls * 2 for rank in (0, 1)]
    assert [finding.cost for finding in findings(*records)] == ["Not tuned in 6 places"]
    for report in as_text(records), as_page(records):
        assert report.count("op is not tuned: why [in each of 2 processes]") == 1
        assert all(report.count(f"calls {n}: x{n}") == 1 for n in (1, 2, 3))


def memory(*budgets):
    calls = [
        {"name": "Layer", "budget": budget, "saved_bytes": 8} for budget in budgets
    ]
    return record(
        "memory",
        calls=calls,
        limit=9,
        peak=8,
        basis="",
        sizes=[],
        budget=None,
        largest=[],
    )


@pytest.mark.parametrize(
    ("budget", "costs"), [(None, []), (0.0, ["1 of 2 region calls"])]
)
def test_a_memory_limit_costs_only_if_it_binds(budget, costs):
    found = findings(memory(budget, None))
    assert [finding.cost.partition(" on ")[0] for finding in found] == costs


@pytest.mark.parametrize(("bodies", "costs"), [(2, []), (3, ["1 extra body"])])
def test_a_body_that_the_memory_limit_needs_is_not_blamed_on_the_model(bodies, costs):
    found = findings(
        region(differences=["differs"] * (bodies - 1)), memory(0.0, 0.0, 0.8)
    )
    assert [finding.cost for finding in found if finding.heading == "Start-up"] == costs


def test_ranks_are_grouped_and_only_graphs_of_one_process_are_recompiles():
    ranks = [region(process=rank) for rank in range(4)]
    ranks += [
        tuning("op", (THE_OP, "passed", 1.0 + rank), process=rank) for rank in range(4)
    ]
    assert not findings(*ranks, region(graph="backward"))
    assert as_text(ranks).count("[in each of 4 processes]") == 2
    assert [finding.cost for finding in findings(*ranks * 3)] == ["2 extra graphs"]
    for report in as_text(ranks * 3), as_page(ranks * 3):
        assert report.count("bodies compiled 1 [3 times in each of 4 processes]") == 1


def test_both_reports_open_with_the_few_costliest():
    records = [region(f"Block{n}", ["differs"] * n) for n in range(1, 8)]
    for report in as_text(records, 12.34), as_page(records, 12.34):
        opening = report[: report.index("Decisions")]
        assert (
            opening.index("12.3 s") < opening.index("Block7") < opening.index("Block4")
        )
        assert "Block3" not in opening and "3 more" in opening and "Block3" in report


def calls(**fields):
    about = {
        "name": "step",
        "source": "m.py:1",
        "number": "0/0",
        "calls": 100,
        "trains": False,
    }
    times = {
        "on_gpu": True,
        "replayed": 0,
        "on_host": 1e-3,
        "on_device": 1e-3,
        "period": 1e-3,
    }
    return record("calls", **about | times | fields)


def test_a_gpu_that_waits_for_the_host_comes_before_a_cheaper_compile():
    again = {
        "name": "step",
        "source": "m.py:1",
        "number": "0/1",
        "seconds": 0.2,
        "breaks": [],
    }
    compiles = [record("compile", cause=cause, **again) for cause in (None, "x == 1")]
    first, second = findings(*compiles, calls(on_host=5e-3, period=5e-3))
    assert "waits for the host" in first.cause and first.cost.startswith("4.00 ms")
    assert "regional-autotune" in first.advice and "x == 1" in second.cause


def test_a_program_on_the_cpu_hears_nothing_of_cuda_graphs_or_decode_kernels():
    split = {
        "captured": False,
        "nodes": 1,
        "splits": [{"op": "sin", "source": "", "reason": "cpu ops"}],
    }
    rows = ("a", LEFT_OUT, None), (THE_OP, "passed", None)
    records = (
        record("partitions", partitions=[split]),
        tuning("skinny_linear", *rows, is_builtin=True),
    )
    assert len(findings(*records, calls())) == 2
    assert not findings(*records, calls(on_gpu=False, on_device=None))


def test_a_training_step_hears_of_its_loss_and_mask_and_not_of_decode_kernels():
    rows = ("a", LEFT_OUT, None), (THE_OP, "passed", None)
    found = findings(
        tuning("skinny_linear", *rows, is_builtin=True, graph="forward"),
        record(
            "unchanged",
            name="chunked_loss",
            source="m.py:2",
            cause="it takes no weights",
        ),
        record(
            "unchanged",
            name="the mask of attention at m.py:3",
            cause="it is not causal",
        ),
    )
    assert [x.cost for x in found] == [
        "The logits exist whole",
        "Attention reads a dense mask",
    ]


@pytest.mark.parametrize(("ops", "count"), [(7, 0), (400, 1)])
def test_regions_are_advised_only_for_a_large_graph(ops, count):
    about = {"name": "step", "source": "m.py:1", "number": "0/0", "breaks": []}
    found = findings(record("compile", cause=None, seconds=11.0, ops=ops, **about))
    assert ["regional" in x.advice for x in found] == [True] * count

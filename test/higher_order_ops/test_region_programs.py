"""Random programs with regions and split ops, against eager.

TORCH_TILLER_EXAMPLES sets how many to try.
"""

import collections
import contextlib
import itertools
import os
import re
import warnings
from dataclasses import dataclass
from unittest import mock

from hypothesis import assume, example, given, HealthCheck, Phase, settings
from hypothesis import strategies as st

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.regions import boundary
from torch._higher_order_ops.invoke_subgraph import NestedCompileRegionOptions
from torch._higher_order_ops.regions.graphs import direct_calls
from torch._inductor import config, scheduler
from torch.compiler import nested_compile_region
from torch.fx._analysis.values import attribute_of
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    gpu,
    inlining_allowed,
    isolated,  # noqa: F401
    on_each_device,
    partitioned_on_cpu,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


examples = settings(
    max_examples=int(os.environ.get("TORCH_TILLER_EXAMPLES", 12)),
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
watch = {"partitions": None, "captured": 0}


def halve(x: Tensor) -> Tensor:
    watch["captured"] += bool(watch["partitions"] and watch["partitions"].running)
    watch["captured"] += x.is_cuda and torch.cuda.is_current_stream_capturing()
    return x.contiguous() / 2


def add_half(total: Tensor, x: Tensor) -> None:
    total.add_(halve(x))


halve_op = define_op(halve, fake=lambda x: x.new_empty(x.shape))
halve_op.register_autograd(lambda ctx, grad: halve_op(grad))
add_half_op = define_op(add_half, mutates=["total"], fake=lambda total, x: None)

# Every value is a square of one size, so any step can take any two.
STEPS = {
    "tanh": lambda a, b: a.tanh(),
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "matmul": lambda a, b: a @ b / 2,
    "transpose": lambda a, b: a.t(),
    "view": lambda a, b: a.reshape(-1).view(a.shape),
    "tail": lambda a, b: torch.cat([a, b * 2])[a.shape[0] - 1 : -1],
    "same": lambda a, b: a,
    "detach": lambda a, b: a.detach(),
    "dropout": lambda a, b: F.dropout(a, 0.5),
    "add_": lambda a, b: a.add_(b * 0.5),
    "row_": lambda a, b: (a[1].copy_(b[2] * 0.5), a)[1],
    "split": lambda a, b: halve_op(a),
    "split_": lambda a, b: (add_half_op(a, b.detach() + 1), a)[1],
}
positions = st.integers(0, 7)


@dataclass(frozen=True)
class Program:
    """Blocks from three values to two. A step is a name or an earlier block. The last runs."""

    blocks: tuple
    training: bool
    checkpointed: tuple = ()  # the blocks that are called under a checkpoint
    budget: tuple = (None, 1.0)  # each region's own, and the global one
    way: str = "static"

    def build(self, mark):
        functions = []
        draws = any(step[0] == "dropout" for steps, _ in self.blocks for step in steps)
        for index, (steps, results) in enumerate(self.blocks):
            steps = tuple(
                (STEPS.get(step) or functions[step], *at) for step, *at in steps
            )
            body = self.block(steps, results, draws)
            body.__qualname__ = f"block{index}"
            functions.append(self.call_of(mark(body), index in self.checkpointed))
        return body

    @staticmethod
    def call_of(block, is_checkpointed):
        if is_checkpointed:
            return lambda a, b, w: checkpoint(block, a, b, w, use_reentrant=False)
        return lambda a, b, w: block(a, b, w)

    @staticmethod
    def block(steps, results, draws):
        steps = tuple(
            (step, step.__code__.co_argcount == 3, i, j) for step, i, j in steps
        )

        def body(x, y, w):
            values = [x, y, w]
            for step, is_block, i, j in steps:
                a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
                values.extend(step(a, b, w) if is_block else [step(a, b)])
            if draws:
                # A draw that nothing uses may be skipped, which shifts the later masks.
                values.append(sum(values) / len(values))
            return tuple(values[-1 - i % len(values)] for i in results)

        return body

    def function(self, mark):
        run = self.build(mark)
        # Results are computed from, so that which of them alias is not the program's business.
        # Every input gets a gradient, because a region may give zeros where eager gives None.
        return lambda x, state, w: [*(y * 1.5 for y in run(x * 1.5, state, w)), x + w]

    def inputs(self, device, size=4):
        trained = [self.training, False, self.training]
        return [
            torch.randn(size, size, device=device, requires_grad=flag)
            for flag in trained
        ]

    def as_region(self, block):
        if self.budget[0] is None and "export" not in self.way:
            return nested_compile_region(block)
        options = NestedCompileRegionOptions(activation_memory_budget=self.budget[0])
        return nested_compile_region(block, backend_options=options)


@st.composite
def programs(draw, names, ways=("static",)):
    blocks, read_only = [], []
    for index in range(draw(st.integers(2, 3))):
        plain = st.tuples(st.sampled_from(names), positions, positions)
        steps = draw(st.lists(plain, min_size=1, max_size=4))
        for _ in range(draw(st.integers(1, 3)) if index else 0):
            call = draw(st.tuples(st.integers(0, index - 1), positions, positions))
            steps.insert(draw(st.integers(0, len(steps))), call)
        blocks.append((tuple(steps), (0, draw(positions))))
        if all(
            s in read_only or (s in STEPS and not s.endswith("_")) for s, _, _ in steps
        ):
            read_only.append(index)
    way = draw(st.sampled_from(ways))
    if "export" in way or not draw(st.booleans()):
        return Program(tuple(blocks), "export" in way and draw(st.booleans()), way=way)
    checkpointed = tuple(index for index in read_only if draw(st.booleans()))
    budget = draw(st.sampled_from([(None, 1.0), (None, 0.0), (0.0, 1.0), (0.4, 0.0)]))
    return Program(tuple(blocks), True, checkpointed, budget, way)


def memory(tensors):
    return {x.untyped_storage().data_ptr() for x in tensors}


class Provenance(TorchDispatchMode):
    """Knows, for each piece of memory, the calls in which its contents were computed."""

    def __init__(self):
        super().__init__()
        self.running, self.sources, self.alive = [], collections.defaultdict(set), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not op.is_view:
            self.alive.append(result)
            sources = self.of(filter(torch.is_tensor, tree_leaves(args))) | set(
                self.running
            )
            self.sources[result.untyped_storage().data_ptr()] |= sources
        return result

    def of(self, tensors):
        return set().union(*(self.sources[address] for address in memory(tensors)))


def expected_regions(program):
    """Return the calls with work to compile, those whose work is used, and what may be inlined."""
    calls, may_inline, provenance, numbers = {}, set(), Provenance(), itertools.count()
    detaches = any(step[0] == "detach" for steps, _ in program.blocks for step in steps)

    def checkpoints_a_block(block):
        steps, _ = program.blocks[int(block.__qualname__.removeprefix("block"))]
        return any(step[0] in program.checkpointed for step in steps)

    def observed(block):
        def run(*inputs):
            versions, computed = [x._version for x in inputs], len(provenance.alive)
            provenance.running.append(next(numbers))
            results, number = block(*inputs), provenance.running.pop()
            writes = versions != [x._version for x in inputs]
            if writes or len(provenance.alive) > computed:  # even if nothing reads that
                calls[number] = block.__qualname__
            has_history = detaches and any(x._version for x in results)
            # A view that is made under a checkpoint cannot move to the caller.
            returns_view = len(memory(results) - memory(inputs)) < len(results)
            hides_view = returns_view and checkpoints_a_block(block)
            if (writes and len(memory(inputs)) < 3) or has_history or hides_view:
                may_inline.add(block.__qualname__)
            return results

        return run

    inputs = program.inputs("cpu")
    with provenance:
        results = program.function(observed)(*inputs)
    used = provenance.of([*results, *inputs]) & calls.keys()
    return list(calls.values()), [calls[number] for number in used], may_inline


def count_calls(gm):
    """Count each call once for each time that it runs."""
    children = [
        attribute_of(n) for n in gm.graph.find_nodes(op="get_attr") for _ in n.users
    ]
    subgraphs = [child for child in children if isinstance(child, torch.fx.GraphModule)]
    return len(direct_calls(gm)) + sum(map(count_calls, subgraphs))


def check(program, device, context=contextlib.nullcontext, mode=None):
    try:
        with warnings.catch_warnings(record=True) as caught, inlining_allowed():
            warnings.simplefilter("always")
            kept = compare(program, program.as_region, device, context, mode)
    except AssertionError:
        try:
            compare(program, lambda block: block, device)
        except AssertionError:
            # Plain torch.compile, with no region and no split, is wrong on it too.
            assume(False)
        raise
    inlined = set(
        re.findall(r"The region (\w+) was inlined", str([w.message for w in caught]))
    )
    calls, used, may_inline = expected_regions(program)
    assert inlined <= may_inline
    least, most = (
        sum(name not in inlined for name in names) for names in (used, calls)
    )
    assert least <= kept <= most


class Exported(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x, state, w):
        return self.fn(x, state, w)


def compare(program, mark, device, context=contextlib.nullcontext, mode=None):
    """Return how many region calls were kept."""
    fn = program.function(mark)
    torch.manual_seed(0)
    args = program.inputs(device)
    try:
        assert_matches_eager(fn, *args, compiled=fn)
    except RuntimeError:
        assume(False)  # eager refuses it too
    torch.compiler.reset()
    if "export" in program.way:
        examples, strict = tuple(program.inputs(device)), program.way == "strict export"
        exported = torch.export.export(Exported(fn), examples, strict=strict)
        assert_matches_eager(fn, *args, compiled=exported.module())
        return count_calls(exported.graph_module)
    # Reordering two draws would change which mask each gets.
    exact_masks = config.patch(
        fallback_random=True, reorder_for_locality=False, reorder_for_peak_memory=False
    )
    budget = torch._functorch.config.patch(activation_memory_budget=program.budget[1])
    kept, verify = [0], boundary.verify_boundaries

    def counting(gm):
        return (verify(gm), kept.append(count_calls(gm)))

    with (
        exact_masks,
        budget,
        mock.patch.object(boundary, "verify_boundaries", counting),
        context(),
    ):
        compiled = torch.compile(
            fn, fullgraph=True, mode=mode, dynamic=program.way == "dynamic"
        )
        for call in range(3 if mode else 1):  # CUDA graphs warm up, record and replay
            assert_matches_eager(fn, *(x + call for x in args), compiled=compiled)
        if program.way == "dynamic":
            with torch.compiler.set_stance("fail_on_recompile"):
                larger = program.inputs(device, 6)
                assert_matches_eager(fn, *(x + 0 for x in larger), compiled=compiled)
    return kept[-1]


MATMUL, MUL = ((((name, 2, 0), ("tanh", 0, 0)), (0, 0)) for name in ("matmul", "mul"))
RECYCLES_A_SAVED_BUFFER = (
    ("add", 2, 2),
    (0, 0, 0),
    ("mul", 5, 5),
    (0, 0, 0),
    ("add", 0, 3),
)
DONATES_AN_INPUT = (("matmul", 0, 0), (0, 0, 0), (0, 0, 0), (0, 0, 0))
WITHOUT_SPLITS = [name for name in STEPS if "split" not in name]


@on_each_device
@examples
@example(Program((MATMUL, (RECYCLES_A_SAVED_BUFFER, (0, 0))), True))
@example(Program((MUL, (DONATES_AN_INPUT, (0, 0))), True))
@given(programs(WITHOUT_SPLITS, ["static", "dynamic"]))
def test_regions_change_nothing(device, program):
    check(program, device)


@examples
@given(programs(WITHOUT_SPLITS, ["export", "strict export"]))
def test_exported_regions_change_nothing(program):
    check(program, "cpu")


programs_with_splits = programs(
    [n for n in STEPS if n != "dropout"] + ["split", "split_"] * 2
)
WRITES_UNSEEN = (("tanh", 3, 0), ("split_", 7, 4), ("tail", 6, 3)), (0, 5)


@examples
@example(
    Program(
        (WRITES_UNSEEN, (((0, 5, 5), (0, 6, 0), ("add_", 5, 2), (0, 4, 7)), (0, 7))),
        True,
    )
)
@given(programs_with_splits)
def test_splits_change_nothing_and_no_split_op_is_captured(program):
    @contextlib.contextmanager
    def partitioned():
        with partitioned_on_cpu() as watch["partitions"]:
            yield

    check_split(program, "cpu", partitioned)


@gpu
@examples
@given(programs_with_splits)
def test_replaying_split_cuda_graphs_changes_nothing(program):
    check_split(program, "cuda", mode="reduce-overhead")


def check_split(*args, **kwargs):
    for op in (halve_op, add_half_op):
        scheduler.register_should_partition_rule(op, lambda *args: True)
    watch["captured"] = 0
    check(*args, **kwargs)
    assert watch["captured"] == 0

"""Random programs with regions and split ops, against eager.

TORCH_TILLER_EXAMPLES sets how many to try.
"""

import contextlib
import functools
import os
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, example, given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch._inductor import config, scheduler
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    gpu,
    isolated,  # noqa: F401
    on_each_device,
    partitioned_on_cpu,
    strict_regions,  # noqa: F401
)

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

# Every value is 4 x 4, so any step can take any two.
STEPS = {
    "tanh": lambda a, b: a.tanh(),
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "matmul": lambda a, b: a @ b / 2,
    "transpose": lambda a, b: a.t(),
    "view": lambda a, b: a.reshape(2, 8).view(4, 4),
    "tail": lambda a, b: torch.cat([a, b * 2])[3:7],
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

    def build(self, mark):
        functions = []
        draws = any(step[0] == "dropout" for steps, _ in self.blocks for step in steps)
        for steps, results in self.blocks:
            steps = tuple((STEPS.get(step) or functions[step], *at) for step, *at in steps)
            body = self.block(steps, results, draws)
            functions.append(mark(body))
        return body

    @staticmethod
    def block(steps, results, draws):
        def body(x, y, w):
            values = [x, y, w]
            for step, i, j in steps:
                a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
                values.extend(step(a, b, w) if hasattr(step, "__wrapped__") else [step(a, b)])
            if draws:  # a draw that nothing uses may be skipped, which shifts the later masks
                values.append(sum(values) / len(values))
            return tuple(values[-1 - i % len(values)] for i in results)

        return body


@st.composite
def programs(draw, names):
    blocks = []
    for index in range(draw(st.integers(2, 3))):
        plain = st.tuples(st.sampled_from(names), positions, positions)
        steps = draw(st.lists(plain, min_size=1, max_size=4))
        for _ in range(draw(st.integers(1, 3)) if index else 0):
            call = draw(st.tuples(st.integers(0, index - 1), positions, positions))
            steps.insert(draw(st.integers(0, len(steps))), call)
        blocks.append((tuple(steps), (0, draw(positions))))
    return Program(tuple(blocks), draw(st.booleans()))


def check(program, device, context=contextlib.nullcontext, mode=None):
    try:
        compare(program, nested_compile_region, device, context, mode)
    except AssertionError:
        try:
            compare(program, lambda f: functools.wraps(f)(lambda *args: f(*args)), device)
        except AssertionError:
            assume(False)  # plain torch.compile, with no region and no split, is wrong on it too
        raise


def compare(program, mark, device, context=contextlib.nullcontext, mode=None):
    run = program.build(mark)
    # Results are computed from, so that which of them alias is not the program's business.
    # Every input gets a gradient, because a region may give zeros where eager gives None.
    fn = lambda x, state, w: [*(y * 1.5 for y in run(x * 1.5, state, w)), x + w]
    torch.manual_seed(0)
    trained = [program.training, False, program.training]
    args = [torch.randn(4, 4, device=device, requires_grad=flag) for flag in trained]
    try:
        assert_matches_eager(fn, *args, compiled=fn)
    except RuntimeError:
        assume(False)  # eager refuses it too
    torch.compiler.reset()
    # Reordering two draws would change which mask each gets.
    exact_masks = config.patch(
        fallback_random=True, reorder_for_locality=False, reorder_for_peak_memory=False
    )
    with exact_masks, warnings.catch_warnings(), context():
        warnings.filterwarnings("ignore", "The region .* was inlined")
        compiled = torch.compile(fn, fullgraph=True, mode=mode)
        for call in range(3 if mode else 1):  # CUDA graphs warm up, record and replay
            assert_matches_eager(fn, *(x + call for x in args), compiled=compiled)


MATMUL, MUL = ((((name, 2, 0), ("tanh", 0, 0)), (0, 0)) for name in ("matmul", "mul"))
RECYCLES_A_SAVED_BUFFER = (("add", 2, 2), (0, 0, 0), ("mul", 5, 5), (0, 0, 0), ("add", 0, 3))
DONATES_AN_INPUT = (("matmul", 0, 0), (0, 0, 0), (0, 0, 0), (0, 0, 0))


@on_each_device
@examples
@example(Program((MATMUL, (RECYCLES_A_SAVED_BUFFER, (0, 0))), True))
@example(Program((MUL, (DONATES_AN_INPUT, (0, 0))), True))
@given(programs([name for name in STEPS if "split" not in name]))
def test_regions_change_nothing(device, program):
    check(program, device)


programs_with_splits = programs([n for n in STEPS if n != "dropout"] + ["split", "split_"] * 2)
WRITES_UNSEEN = (("tanh", 3, 0), ("split_", 7, 4), ("tail", 6, 3)), (0, 5)


@examples
@example(
    Program((WRITES_UNSEEN, (((0, 5, 5), (0, 6, 0), ("add_", 5, 2), (0, 4, 7)), (0, 7))), True)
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

"""Random models under the modes, against eager, over several steps with an optimizer.

TORCH_TILLER_EXAMPLES sets how many to try. A failure prints the model's source.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import operator
import os
import random
import sys
import types
from unittest import mock

import pytest

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch._dynamo.regions import boundary
from torch._dynamo.utils import counters
from torch._higher_order_ops.regions.graphs import calls_by_body
from torch.testing._internal.compile_controls import (
    define_op,
    isolated,  # noqa: F401
    on_each_device,
)
from torch.utils.checkpoint import checkpoint


EXAMPLES = int(os.environ.get("TORCH_TILLER_EXAMPLES", 2))
DEPTH, LENGTH, WIDTH, CLASSES, STEPS = 3, 4, 8, 32, 4


def halve(x: Tensor) -> None:
    x.mul_(0.5)


def show_first_columns(mask: Tensor) -> None:
    mask[..., :2] = True


def double(x: Tensor, total: Tensor) -> Tensor:
    return x * 2


def double_backward(ctx, gradient):
    ctx.saved_tensors[0].add_(gradient.sum(0))
    return gradient * 2, None


halve_ = define_op(halve, ["x"], fake=lambda x: None)
show_first_columns_ = define_op(show_first_columns, ["mask"], fake=lambda mask: None)
logged_double = define_op(double)
logged_double.register_autograd(
    double_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


class Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.save_for_backward(total)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].add_(gradient.sum(0))
        return gradient, None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1.5

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Frozen(Reverse):
    @staticmethod
    def backward(ctx, gradient):
        return None


class Kind(enum.Enum):
    A, B, C = 1, 2, 3


Pair = collections.namedtuple("Pair", "low high")
Settings = dataclasses.make_dataclass("Settings", ["gain"])


def attend(x, mask):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, mask)
    return mixed.transpose(1, 2).flatten(2)


def under(mode, x):
    with mode():
        return x.sin()


def scaling(factor):
    return lambda x: x * factor


# What layer i holds, and how it changes x with it. The caller may do the same first.
ATTRIBUTES = [
    ("slice(i, i + 2)", "x + x[..., {}].sum(-1, keepdim=True)"),
    ("(..., slice(i, i + 1))", "x + x[{}]"),
    ("range(i + 1)", "x * 0.5 + sum(x[..., j, None] for j in {})"),
    ("range(i, 4)", "x * len({}) / 4"),
    ("[operator.add, operator.mul, operator.sub][i]", "{}(x, 0.5)"),
    ("[max, min, pow][i]", "x * {}(1, 2)"),
    ("[int, float, bool][i]", "x * {}(1.5)"),
    ("[torch.sin, F.gelu, Tensor.tanh][i]", "{}(x)"),
    ("[Reverse, Frozen, Reverse][i]", "x + {}.apply(x)"),
    ("[Reverse.apply, Frozen.apply, torch.sin][i]", "x + {}(x)"),
    ("[torch.no_grad, torch.enable_grad, torch.no_grad][i]", "x + under({}, x)"),
    ("scaling(1 + i / 4)", "{}(x)"),
    ("functools.lru_cache(scaling(1 + i / 4))", "x * {}(1)"),
    ("functools.partial(torch.roll, shifts=i, dims=-1)", "{}(x)"),
    ("operator.itemgetter(i)", "x * {}((0.5, 1.0, 1.5))"),
    ("Pair(i / 4, 1.0)", "x * {0}.high + {0}.low"),
    ("Pair(i / 4, 1.0)", "x + sum({})"),
    ("list(Kind)[i]", "x * {}.value / 2"),
    ("list(Kind)[i]", "x.sin() if {} is Kind.A else x.cos()"),
    ("Settings(1 + i / 4)", "x * {}.gain"),
    ("types.SimpleNamespace(gain=1 + i / 4)", "x * {}.gain"),
    ("types.MappingProxyType({'gain': 1 + i / 4})", "x * {}['gain']"),
    ("collections.deque([1 + i / 4])", "x * {}[0]"),
    ("collections.defaultdict(float, gain=1 + i / 4)", "x * {}['gain']"),
    ("{'gain': i, 'other': 1}.keys() - {['gain', 'other', ''][i]}", "x * len({})"),
    ("frozenset([i])", "x.sin() if 0 in {} else x.cos()"),
    ("torch.Size([2**i, 8 // 2**i])", "x.unflatten(-1, {}).softmax(-1).flatten(-2)"),
    ("[torch.float32, torch.float64, torch.int64][i]", "x + (x * 0 + 1.5).to({}).float()"),
    ("['sin', 'cos', 'tanh'][i]", "getattr(x, {})()"),
    ("[i / 4, [1.0, i / 2]]", "x * {0}[1][0] + {0}[1][1]"),
    ("i", "x.roll({}, -1)"),
    ("1 + i / 4", "x * {}"),
]  # fmt: skip
COMPUTING = [
    "x = x + self.first(x).tanh()",
    "y = self.second(y + x) / 2",
    "x = x * y.sigmoid() + slot / 4",
    "x, y = y, x",
    "x = F.layer_norm(x, x.shape[-1:])",
    "x = x + attend(x, mask)",
    "y = y + x.detach()",
    "x = x + x.amax(-1, keepdim=True) / 2",
    "y = Reverse.apply(self.second(y)) / 2",
    "x = x + Frozen.apply(y)",
    "noted = torch.special.entr((self.first(x)[..., :4] + self.hidden).softmax(-1)).sum()",
    "noted = self.second(y).square().sum().mul(0).sqrt()",
    "noted = x.transpose(0, 1)",
]
WRITING = [
    "self.keys.index_copy_(0, position, x.detach()[0, :1])\n"
    "self.values.index_copy_(0, position, y.detach()[0, :1])\n"
    "x = x + self.keys - self.values",
    "self.values.mul_(0.5).add_(x.detach().mean(0))\ny = y + self.values",
    "slot.add_(x.detach().mean(0))\nx = x + slot / 4",
    "slot[1:3].copy_(y.detach()[0, :2])\nx = x + slot.sum(0) / 8",
    "before = slot.clone()\nhalve_(slot[1:])\nx = x + before - slot",
    "halve_(self.values)\nhalve_(self.keys[:, 2:])",
    "x = self.norm(x.flatten(0, 1)).view(x.shape)",
]
COUNTING = [
    "x * min(1.0, self.steps / 8)",
    "x * (2.0 if self.steps in range(1, 3) else 1.0)",
    "x + self.steps",
    "x + torch.arange(8, device=x.device) * 0.1 * (self.steps % 2)",
    "x * 0.9**self.steps",
    "x * (1 + max(self.steps, 2) // 2) / 2",
    "x.sin() if self.steps > 2 else x",
]
# A block with one of these may be left to its caller.
UNUSUAL = [
    "x = Accumulate.apply(x, self.total)",
    "y = logged_double(y, self.total) / 2",
    "x = x / temperature",
    "x = x * self.rate",
    "x = x + state.offset",
    "x = x.sin() if state.step > 1 else x",
]
MASKS = [
    "",
    "mask = torch.zeros(4, 4, device=x.device).masked_fill(~mask, -torch.inf)",
    "mask = mask & padding[:, None, None]",
    "mask = mask.triu(-1)",
    "mask[:, :2] = True",
    "mask.data[:, :2] = True",
    "mask.detach().T[:2].fill_(True)",
    "show_first_columns_(mask)",
    "torch._foreach_add_([mask], [torch.ones_like(mask)])",
    "torch.logical_or(mask.clone(), mask.T.clone(), out=mask)",
]
SLOTS = ["slots[i]", "slots[-1 - i]", "slots[0]", "slots.flatten(0, 1)[i + 1 : i + 5]"]
BETWEEN_BLOCKS = ["", "", "y = Reverse.apply(self.between(y))", "y = y.tanh()", "y = y.detach()"]  # fmt: skip
LOSSES = [
    "x.square().mean()",
    "x.square().mean() + y.sin().mean()",
    "y.square().mean() + self.between.bias.sum()",
    "F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())",
]
CHANGES = ["batch", "freeze", "eval", "choice", "padding"]

SOURCE = """
class Block(nn.Module):
    def __init__(self, i, cache):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("total", torch.zeros(4, 8))
        self.register_buffer("hidden", torch.full((4, 4), -torch.inf).triu(1))
        self.keys, self.values = cache
        self.steps, self.rate, self.choice = 0, 1.0, choice(i)

    def forward(self, x, y, slot, position, mask, temperature, state):
        noted = x.sum()
        {block}
        return x, y, noted


def choice(i):
    return {choice}


class Model(nn.Module):
    def __init__(self, caches):
        super().__init__()
        self.table, self.between, self.head = nn.Embedding(32, 8), nn.Linear(8, 8), nn.Linear(8, 32)
        self.blocks = nn.ModuleList(Block(*pair) for pair in enumerate(caches))

    def forward(self, tokens, padding, slots, position, temperature, states):
        x = self.table(tokens)
        y, notes = x.flip(-1), []
        mask = torch.ones(4, 4, dtype=torch.bool, device=x.device).tril()
        {mask}
        for i, block in enumerate(self.blocks):
            {caller}
            x, y, noted = {call}x, y, {slot}, position, mask, temperature, states[i])
            notes.append(noted.detach() + 1)
        return {loss}, notes
"""


@dataclasses.dataclass
class Program:
    source: str
    trains: bool
    changes: list
    keeps_regions: bool
    changed_layer: int


def generate(seed):
    draw = random.Random(seed)
    trains, (choice, use) = draw.random() < 0.65, draw.choice(ATTRIBUTES)
    steps = [COMPUTING[0], *draw.sample(COMPUTING, 3)]
    steps.append("x = " + use.format("self.choice"))
    effects = draw.sample(WRITING, draw.choice([0, 1, 1, 2]))
    if counts := draw.random() < 0.25:
        effects.append(f"self.steps += 1\nx = {draw.choice(COUNTING)}")
    unusual = draw.sample(UNUSUAL, draw.random() < 0.3)
    steps += effects + unusual
    draw.shuffle(steps)
    between = draw.choice(BETWEEN_BLOCKS)
    peek = draw.choice(["", "x = " + use.format("block.choice")])
    is_checkpointed = trains and not (effects or unusual) and draw.random() < 0.4
    source = SOURCE.format(
        block="\n".join(steps).replace("\n", "\n" + " " * 8),
        choice=choice,
        mask=draw.choice(MASKS),
        caller=f"{between}\n{' ' * 12}{peek}",
        call="checkpointed(block, " if is_checkpointed else "block(",
        slot=draw.choice(SLOTS),
        loss=draw.choice(LOSSES),
    )
    keeps_regions = not (unusual or counts or "Reverse" in between or "grad" in choice)
    changes = draw.sample(CHANGES, draw.choice([0, 1, 1]))
    return Program(source, trains, changes, keeps_regions, draw.randrange(DEPTH))


def checkpointed(block, *args):
    return checkpoint(block, *args, use_reentrant=False)


@contextlib.contextmanager
def loaded(program):
    module = types.ModuleType("generated_model")
    vars(module).update(globals() | {"__name__": module.__name__})
    vars(module).update(functools=functools, operator=operator, nn=nn)
    exec(compile(program.source, "generated_model.py", "exec"), vars(module))
    sys.modules[module.__name__] = module
    try:
        yield module
    finally:
        del sys.modules[module.__name__]


def run(program, module, device, compile_model):
    """Return all that each step has computed or changed."""
    torch.manual_seed(0)
    # The blocks get parts of these, and must leave the rest alone.
    caches = torch.randn(DEPTH + 2, 2, LENGTH, WIDTH, device=device)
    pool = torch.randn(5, DEPTH, LENGTH, WIDTH, device=device)
    model = module.Model(caches[1:-1]).to(device)
    # With this eps, rounding in a gradient near zero does not decide a step's direction.
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=0.1, weight_decay=0.5)
    step, seen, changed = compile_model(model), [], model.blocks[program.changed_layer]
    states = [types.SimpleNamespace(offset=0.5, step=0) for _ in range(DEPTH)]
    for number in range(STEPS):
        changes = program.changes if number >= 2 else []
        batch = 2 + number if "batch" in changes else 2
        tokens = torch.randint(CLASSES, (batch, LENGTH), device=device)
        padding = torch.ones_like(tokens, dtype=torch.bool)
        padding[0, -1] = "padding" not in changes
        if "freeze" in program.changes:
            changed.requires_grad_(bool(changes))
        if "eval" in changes:
            changed.eval()
        if "choice" in changes and number == 2:
            changed.choice = module.choice((program.changed_layer + 1) % DEPTH)
        changed.rate = states[program.changed_layer].offset = 1 - number / 8
        states[program.changed_layer].step = number
        position, slots = torch.tensor([number], device=device), pool[(3 - number) % 4]
        torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(program.trains):
            results = step(tokens, padding, slots, position, 2 - number / 8, states)
        if results[0].requires_grad:
            results[0].backward()
        observed = {
            "results": results,
            "gradients": {name: p.grad for name, p in model.named_parameters()},
            "state": dict(model.state_dict()),
            "memory": [caches, pool],
            "counters": [block.steps for block in model.blocks],
        }
        seen.append(torch.utils._pytree.tree_map_only(Tensor, copied, observed))
        optimizer.step()
        optimizer.zero_grad()
    return seen


def copied(x):
    return x.detach().clone()


def graphs_needed(program, module, device, expected, **options):
    torch.compiler.reset()
    counters.clear()
    got = run(program, module, device, functools.partial(torch.compile, **options))
    if expected is not None:
        leaves = torch.utils._pytree.tree_leaves_with_path
        for (path, x), (_, y) in zip(leaves(got), leaves(expected), strict=True):
            # An element that is a difference of large terms has their rounding.
            scale = (
                float(y.float().nan_to_num(0, 0, 0).abs().max())
                if torch.is_tensor(y)
                else 0
            )
            torch.testing.assert_close(
                x,
                y,
                rtol=0,
                atol=3e-3 * (1 + scale),
                equal_nan=True,
                msg=lambda text: f"{path}: {text}",
            )
    return counters["stats"]["unique_graphs"]


def check(seed, device, **options):
    program, kept, verify = generate(seed), [], boundary.verify_boundaries
    print(dataclasses.replace(program, source=""), program.source)
    backend = options.get("backend", "inductor")

    def counting(gm):
        verify(gm)
        kept.extend(calls_by_body(gm))

    with loaded(program) as module:
        expected = run(program, module, device, lambda model: model)
        compare = functools.partial(graphs_needed, program, module, device, expected)
        try:
            with (
                torch._dynamo.config.patch(auto_compile_regions="mode" not in options),
                mock.patch.object(boundary, "verify_boundaries", counting),
            ):
                graphs = compare(**options)
        except Exception:
            try:
                compare(backend=backend)
            except Exception as error:
                pytest.xfail(f"without a mode it fails too: {str(error)[:200]}")
            raise
        is_whole = not counters["graph_break"]
        assert kept or not (program.keeps_regions and is_whole)
        # A mask's guard may take one more.
        allowed = "autotune" in options.get("mode", "") and "padding" in program.changes
        stock = functools.partial(graphs_needed, program, module, device, None)
        # Behind AOTAutograd, stock too compiles again for a float that nothing reads.
        backends = dict.fromkeys(["eager", backend])
        assert graphs <= 1 or any(
            graphs <= stock(backend=x) + allowed for x in backends
        )


@pytest.mark.parametrize("seed", range(4 * EXAMPLES))
def test_automatic_regions_change_nothing(seed):
    check(seed, "cpu", backend="aot_eager")


@on_each_device
@pytest.mark.parametrize("seed", range(EXAMPLES))
@pytest.mark.parametrize(
    "mode", ["regional", "regional-autotune-no-cudagraphs", "regional-autotune"]
)
def test_a_mode_changes_nothing(device, mode, seed):
    check(f"{mode} {seed}", device, mode=mode)

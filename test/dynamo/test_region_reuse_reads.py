"""Which reads and stores leave a trace fit for reuse, and what is reported about the others."""

import collections
import copy
import enum
import functools
import inspect
import math
import os
import sys
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import decisions
from torch.compiler import mark_region, nested_compile_region
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch.testing._internal.compile_controls import (
    inlining_allowed,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)
from torch.utils.checkpoint import checkpoint


DEPTH = 4
CACHED = {n: functools.lru_cache(lambda x, n=n: x * n) for n in (2, 3)}


class Layer(nn.Module):
    def __init__(self, index, body, value=None):
        super().__init__()
        self.index, self.body, self.value, self.linear = (
            index,
            body,
            value,
            nn.Linear(4, 4),
        )

    def forward(self, x, state):
        return self.body(self, self.linear(x), state)


def stack(body, values=(None,) * DEPTH):
    return nn.ModuleList(
        Layer(index, body, value) for index, value in enumerate(values)
    )


def run_layers(layers, x, state):
    x = x * 1.5
    for layer in layers:
        x = layer(x, state) + x
    return x


def leaves(state):
    if isinstance(state, Slot):
        return leaves(vars(state))
    if isinstance(state, dict):
        return {key: leaves(value) for key, value in state.items()}
    return [*map(leaves, state)] if isinstance(state, (list, tuple)) else state


def compare(layers, state=None, run=run_layers, compiled=None, backend="aot_eager"):
    """Compares results, gradients and the state with eager's. Returns the region's record."""
    x, results = torch.randn(3, 4, requires_grad=True), []
    compiled = compiled or torch.compile(run, backend=backend)
    with (
        torch._dynamo.config.patch(auto_compile_regions=True),
        decisions.collect() as records,
    ):
        for fn, own in (run, copy.deepcopy(state)), (compiled, copy.deepcopy(state)):
            out = fn(layers, x, own)
            gradients = torch.autograd.grad(out.sum(), [x, *layers.parameters()])
            results.append([out, gradients, leaves(own)])
    torch.testing.assert_close(*results)
    return next((record for record in records if "traced" in record), None)


class Slot:
    def __init__(self):
        self.past, self.length = torch.randn(2, 4), 2

    def update(self, y):
        self.past, self.length = torch.cat([self.past, y]), self.length + 3
        return self.past


def slots():
    return [Slot() for _ in range(DEPTH)]


def tensors():
    return [torch.randn(3, 4) for _ in range(DEPTH)]


def replace_item(layer, y, state):
    state[layer.index] = state[layer.index] + y
    return y * state[layer.index]


def write_item(layer, y, state):
    return y + state[layer.index].add_(y.detach())


def collect(layer, y, state):
    state.append(y.sin())
    return y


def collect_if_asked(layer, y, state):
    for name in "results", "others":
        if name in state.keys() and state.get("layers") is None:  # noqa: SIM118
            state.get(name).append(y.sin())
    return y


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@torch.no_grad()
def largest(y):
    return y.amax(0)


@torch.enable_grad()
def squared(y):
    return y * y


def update_slot(layer, y, state):
    assert layer.index is not None and layer.index < len(state)
    return y + state[layer.index].update(y).mean(0)


def stash(layer, y, state):
    state.last, state.seen = (y.cos(), [y.sin()]), True
    return y


@torch.compiler.assume_constant_result
def two():
    return 2


class Table(collections.UserDict):
    def scale(self):
        return super().get("scale", 1)


SCALES = Table(scale=3)
# Each gives the body, and makes the state.
REUSED = {
    "a method of super()": (lambda layer, y, _: y * SCALES.scale(), list),
    "an object in a list": (update_slot, slots),
    "an object in a tuple": (update_slot, lambda: tuple(slots())),
    "an item of a list": (replace_item, tensors),
    "an item of a dict": (replace_item, lambda: dict(enumerate(tensors()))),
    "a tensor in a pool": (write_item, tensors),
    "a list of results": (collect, list),
    "a dict of such lists": (collect_if_asked, lambda: {"results": []}),
    "an item by get": (
        lambda layer, y, state: y + state.get(layer.index),
        lambda: dict(enumerate(tensors())),
    ),
    "an autograd function": (lambda layer, y, _: Doubled.apply(y), list),
    "a function under no_grad": (lambda layer, y, _: y * largest(y), list),
    "a function under enable_grad": (lambda layer, y, _: squared(y), list),
    "a stash": (stash, Slot),
    "a missing attribute": (lambda layer, y, _: y * getattr(layer, "groups", 3), list),
    "a constant function": (lambda layer, y, _: y * two(), list),
    "a cached function from a table": (lambda layer, y, _: y * CACHED[2](1), list),
    "a view": (lambda layer, y, _: torch.cat([y, y], 1)[:, 2:6], list),
    "a transposed weight": (lambda layer, y, _: y @ layer.linear.weight.T, list),
    "a partial": (
        lambda layer, y, _: functools.partial(torch.add, alpha=2)(y, y),
        list,
    ),
    "a checkpoint": (
        lambda layer, y, _: checkpoint(layer.linear, y, use_reentrant=False),
        list,
    ),
    "a signature": (
        lambda layer, y, _: y * len(inspect.signature(layer.forward).parameters),
        list,
    ),
}


@pytest.mark.parametrize("name", REUSED)
def test_one_trace_serves_all_layers(name):
    body, make_state = REUSED[name]
    record = compare(stack(body), make_state())
    assert (record["calls"], record["traced"], record["causes"]) == (DEPTH, 1, [])
    assert counters["compile_regions"]["reused_traces"] == DEPTH - 1


@pytest.mark.parametrize(
    "name", ["an object in a list", "an item of a dict", "a stash"]
)
def test_verification_traces_every_call(name):
    body, make_state = REUSED[name]
    with torch._dynamo.config.patch(verify_region_reuse=True):
        compare(stack(body), make_state())
    assert counters["compile_regions"]["verified_traces"] == DEPTH - 1
    assert not counters["compile_regions"]["reused_traces"]


def test_verification_fails_if_a_read_goes_unnoticed(monkeypatch):
    from torch._dynamo.regions.reuse.observations import Observations

    monkeypatch.setattr(Observations, "pin", lambda self, number: None)
    with torch._dynamo.config.patch(verify_region_reuse=True):
        with pytest.raises(
            Exception, match=r"Layer\.forward would have reused .* in its graph"
        ):
            compare(stack(lambda layer, y, _: y * layer.index))


def test_a_cache_that_the_compiled_function_makes():
    def run(layers, x, state):
        made = [Slot.__new__(Slot) for _ in layers]
        for slot, past in zip(made, state, strict=True):
            slot.past, slot.length = past * 2, 2
        return run_layers(layers, x, made).sum() + sum(
            s.past.sum() * s.length for s in made
        )

    assert compare(stack(update_slot), tensors(), run)["traced"] == 1


def test_a_changed_index_recompiles():
    layers, compiled = (
        stack(update_slot),
        torch.compile(run_layers, backend="aot_eager"),
    )
    compare(layers, slots(), compiled=compiled)
    layers[2].index, layers[3].index = 3, 2
    compare(layers, slots(), compiled=compiled)


@pytest.mark.parametrize(
    "indices", [(0, 1, 1, 2), (0, 1, 2, 0), (0, -1, 3, 1)], ids=str
)
@pytest.mark.parametrize("name", ["an object in a list", "an item of a list"])
def test_layers_that_share_a_slot(name, indices):
    body, make_state = REUSED[name]
    layers = stack(body)
    for layer, index in zip(layers, indices, strict=True):
        layer.index = index
    compare(layers, make_state())


def test_a_layer_that_also_reads_a_fixed_slot():
    def body(layer, y, state):
        return update_slot(layer, y, state) + state[2].past.sum()

    compare(stack(body), slots())


def test_layers_under_checkpoints():
    def run(layers, x, state):
        x = x * 1.5
        for layer in layers:
            x = checkpoint(layer, x, state, use_reentrant=False) + x
        return x

    assert compare(stack(lambda layer, y, _: y.tanh()), None, run)["traced"] == 1


@pytest.mark.parametrize("way", ["marked", "decorated"])
def test_a_forward_of_each_instance(way):
    layers = stack(lambda layer, y, _: y.tanh())
    for layer in layers:
        if way == "marked":
            mark_region(layer)
        else:
            layer.forward = nested_compile_region(layer.forward)
    assert compare(layers)["traced"] == 1


def test_an_attribute_that_is_set_between_calls_and_not_read():
    def run(layers, x, state):
        x = x * 1.5
        for position, layer in enumerate(layers):
            layer.position = position
            x = layer(x, state) + x
        return x

    assert compare(stack(lambda layer, y, _: y.tanh()), None, run)["traced"] == 1


def test_each_of_two_alternating_kinds_is_traced_once():
    record = compare(stack(lambda layer, y, _: y.sin() if layer.index % 2 else y))
    assert record["traced"] == 2 and "a test of index" in record["causes"][0]["cause"]


def scaled_by_index(layer, y, state):
    index = layer.index
    return y * index


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_the_record_names_the_line_that_forced_each_trace(backend):
    layers = stack(scaled_by_index)
    # Newer releases inline a body that is called once.
    layers[2].index, layers[3].index = (0, 1)
    record = compare(layers, backend=backend)
    assert record["kind"] == ("region" if backend == "inductor" else "traces")
    (cause,) = record["causes"]
    assert (
        "self.index, which is 1, not 0" in cause["cause"] and "index" in cause["advice"]
    )
    assert (
        cause["source"] == f"{__file__}:{scaled_by_index.__code__.co_firstlineno + 2}"
    )
    assert cause["source"] in decisions.describe(record)


class Kind(enum.Enum):
    FULL, SLIDING = 1, 2

    def __repr__(self):
        return "<Kind>"


class Box:
    __slots__ = ("inside",)

    def __init__(self, inside):
        self.inside = inside


def returning(n):
    return lambda: n


Pair = collections.namedtuple("Pair", "first second")

# The value of most layers, that of the last one, and a test that tells them apart.
OBSERVATIONS = {
    "text of a module": (nn.Dropout(0.5), nn.Dropout(0.0), lambda v: "p=0.0" in str(v)),
    "an enum": (Kind.FULL, Kind.SLIDING, lambda v: v is Kind.SLIDING),
    "the sign of a NaN": (math.nan, -math.nan, lambda v: math.copysign(1, v) < 0),
    "the sign of zero": (0.0, -0.0, lambda v: math.copysign(1, v) < 0),
    "a bool for an int": (1, True, lambda v: isinstance(v, bool)),
    "a storage": (
        torch.ones(4)[:4],
        torch.ones(8)[:4],
        lambda v: v.untyped_storage().size() > 16,
    ),
    "a stride": (torch.ones(2, 2), torch.ones(2, 2).T, lambda v: v.stride(0) == 1),
    "a cached function": (CACHED[2], CACHED[3], lambda v: v(1) == 3),
    "a copied int": (1, 2, lambda v: tuple(reversed([v, 0]))[1] == 2),
    "a sum": (1, 2, lambda v: v + 1 == 3),
    "a range": (1, 2, lambda v: len(range(v)) == 2),
    "a slice": (1, 2, lambda v: len([5, 6, 7][:v]) == 2),
    "a key": (1, 2, lambda v: 2 in {v: None}),
    "a named tuple": (1, 2, lambda v: max(Pair(v, 0)) == 2),
    "a name": ("sin", "cos", lambda v: getattr(math, v)(0) == 1),
    "a prefix": ("ab", "cb", lambda v: v.startswith("c")),
    "a set": ({1}, {2}, lambda v: 2 in v),
    "the order of keys": ({1: 0, 2: 0}, {2: 0, 1: 0}, lambda v: next(iter(v)) == 2),
    "a view of keys": ({1: 0}, {2: 0}, lambda v: 2 in v.keys()),  # noqa: SIM118
    "a view of values": ({1: [0]}, {1: [2]}, lambda v: [2] in v.values()),
    "the dict of a view": ({1: [0]}, {1: [2]}, lambda v: v.keys().mapping[1] == [2]),
    "a key that is missing": (1, 2, lambda v: {2: True}.get(v, False)),
    "a default of get": (1, 2, lambda v: {}.get(0, v) == 2),
    "all attributes": (Slot(), Slot(), lambda v: "extra" in v.__dict__),
    "an attribute": (Slot(), Slot(), lambda v: hasattr(v, "extra")),
    "the mode of a decorator": (
        torch.enable_grad()(lambda: torch.is_grad_enabled()),
        torch.no_grad()(lambda: torch.is_grad_enabled()),
        lambda v: not v(),
    ),
    "a closure": (*map(returning, (1, 2)), lambda v: v() == 2),
    "a default": (*((lambda n=n: n) for n in (1, 2)), lambda v: v() == 2),
    "a partial": (*(functools.partial(max, n) for n in (1, 2)), lambda v: v(0) == 2),
}
OBSERVATIONS["all attributes"][1].extra = OBSERVATIONS["an attribute"][1].extra = 0
# Ways to hold a value, and to get it back.
HOLDERS = {
    "plain": (lambda v: v, lambda v: v),
    "list": (lambda v: [v], lambda v: v[0]),
    "tuple": (lambda v: (v, 0), lambda v: next(iter(v))),
    "dict": (lambda v: {"key": v}, lambda v: v.get("key")),
    "slot": (Box, lambda v: v.inside),
    "namespace": (
        lambda v: types.SimpleNamespace(v=v),
        lambda v: getattr(v, "v", None),
    ),
}


def check_observation(name, holders=()):
    usual, last, test = OBSERVATIONS[name]
    values = [copy.deepcopy(usual), copy.deepcopy(usual), last]
    assert [*map(test, values)] == [False, False, True]
    for holder in holders:
        values = [*map(HOLDERS[holder][0], values)]
    getters = tuple(HOLDERS[holder][1] for holder in reversed(holders))

    def body(layer, y, state):
        value = layer.value
        for get in getters:
            value = get(value)
        return y * 2 if test(value) else y.sin()

    with inlining_allowed():
        compare(stack(body, values), backend="eager")


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_a_layer_is_told_apart_by(name):
    check_observation(name)


@settings(max_examples=3 * int(os.environ.get("TORCH_TILLER_EXAMPLES", 6)))
@given(
    st.sampled_from(list(OBSERVATIONS)),
    st.lists(st.sampled_from(list(HOLDERS)), max_size=3),
)
def test_random_observations_match_eager(name, holders):
    torch.compiler.reset()
    check_observation(name, holders)


@pytest.mark.parametrize(
    "is_last",
    [
        lambda y, state: len(state.get("results")) == DEPTH - 1,
        lambda y, state: any(len(x) == DEPTH - 1 for x in state.values()),
        lambda y, state: len(state.keys().mapping["results"]) == DEPTH - 1,
    ],
    ids=["get", "values", "mapping"],
)
def test_a_list_that_grows_inside_a_dict_is_seen(is_last):
    def run(layers, x, state):
        made = {"results": []}
        for layer in layers:
            made["results"].append(x := layer(x * 1.5, made) + x)
        return x

    body = lambda layer, y, state: y * 2 if is_last(y, state) else y.sin()  # noqa: E731
    with inlining_allowed():
        compare(stack(body), run=run, backend="eager")


def test_a_dict_that_layers_pick_from_is_seen_through_its_view():
    def run(layers, x, state):
        for layer in layers:
            made = dict.fromkeys(range(DEPTH), x) | {-1: layer is layers[-1]}
            x = layer(x * 1.5, made)
        return x

    def body(layer, y, state):
        y = y + state[layer.index]
        return y * 2 if state.keys().mapping[-1] else y.sin()

    with inlining_allowed():
        compare(stack(body), run=run, backend="eager")


def test_a_tensor_in_a_set_is_seen():
    block = nested_compile_region(lambda x, a, b: x * 2 if x in {a, b} else x.sin())

    def run(x):
        for is_last in (False, False, True):
            x = x + 1
            x = block(x, x + 1, x if is_last else x + 2)
        return x

    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(run, backend="aot_eager")(x), run(x))
    assert counters["compile_regions"]["reused_traces"] == 1


def test_the_identity_of_tensors_and_a_handled_exception_are_seen():
    same = nested_compile_region(lambda x, other: x * 2 if other is x else x.sin())
    handles = nested_compile_region(lambda x: x * 2 if sys.exc_info()[0] else x.sin())

    def run(x):
        for is_last in (False, False, True):
            x = x + 1
            x = same(x, x.view_as(x) if is_last else x.float())
        x = handles(x + 1)
        try:
            raise ValueError
        except ValueError:
            return handles(x + 1)

    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(run, backend="aot_eager")(x), run(x))


USED_WHOLE = {
    "a slice": (
        [slice(i, i + 1) for i in range(DEPTH)],
        lambda value, y: y + y[:, value],
    ),
    "a range": ([range(i) for i in range(DEPTH)], lambda value, y: y + sum(value)),
    "a function": ([max, min, pow, max], lambda value, y: y * value(1, 2)),
    "a class": ([int, float, bool, int], lambda value, y: y * value(2.5)),
}


@pytest.mark.parametrize("name", USED_WHOLE)
def test_a_value_that_the_caller_has_read_is_each_layers_own(name):
    values, use = USED_WHOLE[name]

    def run(layers, x, state):
        for layer in layers:
            x = layer(use(layer.value, x), state)
        return x

    record = compare(stack(lambda layer, y, _: use(layer.value, y), values), run=run)
    assert record["traced"] >= 3


def test_blocks_in_checkpoint_wrappers_are_traced_once():
    layers = nn.ModuleList(
        map(checkpoint_wrapper, stack(lambda layer, y, state: y.sin()))
    )
    assert compare(layers)["traced"] == 1


class Forwarding(Layer):
    def __getattr__(self, name):
        return super().__getattr__(self.value if name == "chosen" else name)


@pytest.mark.parametrize(("names", "traces"), [("aaaa", 1), ("abab", 2)])
def test_a_getattr_that_picks_a_member(names, traces):
    layers = nn.ModuleList(
        Forwarding(0, lambda layer, y, _: y * layer.chosen, x) for x in names
    )
    for layer in layers:
        layer.a, layer.b = nn.Buffer(torch.randn(4)), nn.Buffer(torch.randn(4))
    assert compare(layers)["traced"] == traces


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, weight):
        return self.function(weight)


@pytest.mark.parametrize(
    ("functions", "traces"), [([torch.sin] * 4, 1), ([torch.sin, torch.cos] * 2, 2)]
)
def test_parametrized_weights(functions, traces):
    layers = stack(lambda layer, y, state: y.tanh())
    for layer, function in zip(layers, functions, strict=True):
        nn.utils.parametrize.register_parametrization(
            layer.linear, "weight", Scaled(function)
        )
    assert compare(layers)["traced"] == traces


@pytest.mark.parametrize(("factors", "traces"), [([2] * 4, 1), ([2, 3] * 2, 2)])
def test_classes_that_one_piece_of_code_made(factors, traces):
    def made(factor):
        return type(
            "Part",
            (nn.Module,),
            {"factor": factor, "forward": lambda self, y: y * self.factor},
        )()

    layers = stack(lambda layer, y, state: layer.value(y), map(made, factors))
    compiled = torch.compile(run_layers, backend="aot_eager")
    assert compare(layers, compiled=compiled)["traced"] == traces
    type(layers[2].value).factor = 7
    compare(layers, compiled=compiled)


def test_sums_of_numbers_that_the_layers_hold():
    def body(layer, y, state):
        start = layer.value * 1
        return y * y[:, start : start + layer.value * 2].sum()

    assert compare(stack(body, [1] * DEPTH))["traced"] == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_caches_with_dynamic_lengths_share_a_trace_while_those_are_equal(backend):
    def body(layer, y, state):
        past = state[layer.index]
        return y / len(past) * (past.sum(0) if backend == "aot_eager" else 1)

    layers, compiled = stack(body), torch.compile(run_layers, backend=backend)

    def traces(*lengths):
        record = compare(
            layers, [torch.randn(n, 4) for n in lengths], compiled=compiled
        )
        return record and record["traced"]

    assert [traces(*[n] * DEPTH) for n in (5, 6, 7)] == [1, 1, None]
    assert traces(7, 7, 9, 7) == 2

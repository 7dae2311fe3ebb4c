"""A call that is emitted without tracing must do what a traced one does, now and after changes."""

import contextlib
import contextvars
import os
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    inlining_allowed,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


DEPTH = 6
shared = types.SimpleNamespace()
level = 1.0
variable = contextvars.ContextVar("variable", default=1.0)


class Settings:
    scale = 1.0


class Layer(nn.Module):
    def __init__(self, index, body, width=4):
        super().__init__()
        self.layer_idx, self.body, self.flag, self.settings = (
            index,
            body,
            False,
            Settings(),
        )
        self.up, self.down = nn.Linear(4, width), nn.Linear(width, 4)
        self.register_buffer("count", torch.zeros(()))

    @nested_compile_region
    def forward(self, x):
        return self.body(self, self.down(self.up(x).tanh()))


def stack(body=lambda layer, y: y, between=lambda layer, index: None):
    layers = nn.ModuleList(Layer(index, body) for index in range(DEPTH))

    def run(x):
        x = x * 1.5
        for index, layer in enumerate(layers):
            between(layer, index)
            x = layer(x) + x
        return x

    return layers, run


def reused():
    return counters["compile_regions"]["reused_traces"]


def check(layers, run, compiled=None, x=None):
    compiled = compiled or torch.compile(run, backend="aot_eager", fullgraph=True)
    x = torch.randn(3, 4, requires_grad=True) if x is None else x
    start, results = {k: v.clone() for k, v in layers.state_dict().items()}, []
    for fn in (run, compiled):
        layers.load_state_dict(start)
        layers.zero_grad()
        out = fn(x)
        out.float().sum().backward()
        buffers = [buffer.clone() for buffer in layers.buffers()]
        results.append([out, buffers, [weight.grad for weight in layers.parameters()]])
    tolerance = 0.1 if getattr(run, "casts", False) else 1e-5
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    return compiled


def flagged(layer, y):
    return y.sin() if layer.flag else y * layer.settings.scale


def counting(layer, y):
    return y + layer.count.add_(1)


def test_layers_after_the_first_are_not_traced():
    check(*stack(flagged))
    assert reused() == DEPTH - 1


def test_a_function_of_intermediates_is_traced_once():
    block = nested_compile_region(lambda x, y: ((x * y).sin(), None, [x + y]))

    def run(x):
        x, y = x * 2, x + 1
        for _ in range(DEPTH):
            x, _, (y,) = block(x.mul_(0.5), y)
        return x, y

    assert_matches_eager(run, torch.randn(4, requires_grad=True), backend="aot_eager")
    assert reused() == DEPTH - 1


def test_only_the_first_call_runs_the_body_on_fake_tensors():
    runs = []

    @torch.compiler.allow_in_graph
    def noted(y):
        runs.append(None)
        return y.cos()

    def count(depth):
        layers = nn.Sequential(
            *(Layer(0, lambda _, y: noted(y.t()).t() + 1) for _ in range(depth))
        )
        runs.clear()
        torch.compile(lambda x: layers(x * 2), backend=lambda gm, _: lambda *_: [0])(x)
        return len(runs)

    x = torch.randn(3, 4, requires_grad=True)
    assert count(2) == count(6)
    assert reused() == 1 + 5


def test_a_write_to_a_tensor_of_known_value_is_seen_after_each_call():
    block = nested_compile_region(lambda x, count: x * count.add_(1))

    def run(x):
        for _ in range(DEPTH):
            count = torch.tensor(1.0)
            x = block(x * 2, count) + count.item()
        return x

    assert_matches_eager(run, torch.randn(4), backend="aot_eager")


def test_a_copy_of_forward_on_each_instance_is_traced_once():
    layers, run = stack()
    plain = Layer.forward.__marked_compile_region_fn__
    for layer in layers:
        own = types.FunctionType(plain.__code__, plain.__globals__)
        layer.forward = types.MethodType(nested_compile_region(own), layer)
    check(layers, run)
    assert reused() == DEPTH - 1


def test_a_variable_of_a_closure_that_the_caller_sets_is_seen():
    scale, block = 1, nested_compile_region(lambda x: x.sin() * scale)

    def run(x):
        nonlocal scale
        for scale in (2, 2, 3):
            x = block(x)
        return x

    assert_matches_eager(run, torch.randn(4, requires_grad=True), backend="aot_eager")


def test_weights_passed_as_arguments_are_not_mixed_up():
    block = nested_compile_region(lambda x, w: (x @ w).tanh())

    def run(x, weights):
        for weight in weights:
            x = block(x * 2, weight)
        return x

    weights = [torch.randn(4, 4, requires_grad=True) for _ in range(DEPTH)]
    assert_matches_eager(
        run, torch.randn(3, 4, requires_grad=True), weights, backend="aot_eager"
    )
    assert reused() == DEPTH - 1


def test_dynamic_sizes_are_reused_without_recompiling():
    layers, run = stack()
    compiled = torch.compile(run, backend="aot_eager", dynamic=True, fullgraph=True)
    for rows in (3, 7):
        check(layers, run, compiled, torch.randn(rows, 4, requires_grad=True))
    assert 0 < reused() < DEPTH


CHANGES = {
    "a flag": lambda layer: setattr(layer, "flag", True),
    "an inner object": lambda layer: setattr(layer.settings, "scale", 3.0),
    "a function": lambda layer: setattr(layer, "body", lambda layer, y: -y),
    "a submodule": lambda layer: setattr(
        layer, "up", nn.Sequential(layer.up, nn.ReLU())
    ),
    "a bias": lambda layer: setattr(layer.up, "bias", None),
    "a shape": lambda layer: (
        setattr(layer, "up", nn.Linear(4, 8)),
        setattr(layer, "down", nn.Linear(8, 4)),
    ),
    "a frozen weight": lambda layer: layer.up.weight.requires_grad_(False),
    "a tied weight": lambda layer: setattr(layer.down, "weight", layer.up.weight),
    "a method": lambda layer: setattr(layer.up, "forward", lambda x: x * 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before compiling", "after compiling"])
def test_a_late_layer_that_differs_is_noticed(change, when):
    layers, run = stack(flagged)
    compiled = check(layers, run) if when == "after compiling" else None
    CHANGES[change](layers[4])
    check(layers, run, compiled)


def test_what_layers_reach_through_their_class_is_guarded_once():
    def module_class(factor):
        return type(
            "Scale", (nn.Module,), {"shift": 1.0, "forward": lambda self, y: y * factor}
        )

    layers, run = stack(lambda layer, y: layer.scale(y) + layer.scale.shift)
    first = module_class(2.0)
    for layer in layers:
        layer.scale = first()
    compiled = check(layers, run)
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(run.__code__)
    assert (
        reused() == DEPTH - 1
        and str(entry.guard_manager).count("cell_contents == 2.0") == 1
    )
    first.shift = 5.0
    check(layers, run, compiled)
    layers[4].scale.shift = 7.0
    check(layers, run, compiled)
    layers[3].scale = module_class(3.0)()
    check(layers, run, compiled)


def test_a_late_layer_with_a_hook_runs_it():
    layers, run = stack()
    layers[4].up.register_forward_hook(lambda module, args, out: out * 3)
    check(layers, run)


@torch.compiler.assume_constant_result
def is_marked(weight):
    return bool(weight[0] == 7)


READS = {
    "its index": lambda layer, y: y * 2 if layer.layer_idx == 4 else y,
    "a list by index": lambda layer, y: y * [1, 1, 1, 1, 2, 1][layer.layer_idx],
    "a formatted index": lambda layer, y: y * 2 if f"{layer.layer_idx}" == "4" else y,
    "a constant result": lambda layer, y: y * 2 if is_marked(layer.up.bias) else y,
    "its identity": lambda layer, y: y * 2 if layer is shared.layers[4] else y,
    "a weight's identity": lambda layer, y: (
        y * 2 if layer.up.weight is shared.weight else y
    ),
    "a list of layers": lambda layer, y: y * 2 if layer in shared.first_three else y,
    "a dict of layers": lambda layer, y: y * shared.scales[layer],
}


@pytest.mark.parametrize("read", READS)
def test_a_layer_that_tells_itself_from_the_others_is_traced(read):
    layers, run = stack(READS[read])
    shared.layers, shared.weight, shared.first_three = (
        layers,
        layers[4].up.weight,
        [*layers][:3],
    )
    nn.init.constant_(layers[4].up.bias, 7)
    shared.scales = {layer: 2 if layer.layer_idx == 4 else 1 for layer in layers}
    check(layers, run)


def set_level(layer, index):
    global level
    level = 2.0 if index == 4 else 1.0


def set_item(layer, index):
    shared.table["scale"] = 2.0 if index == 4 else 1.0


WRITES = {
    "a global": (lambda layer, y: y * level, set_level),
    "a dict": (lambda layer, y: y * shared.table["scale"], set_item),
    "the layer": (flagged, lambda layer, index: setattr(layer, "flag", index == 4)),
    "a shared object": (
        lambda layer, y: y * shared.settings.scale,
        lambda layer, index: setattr(
            shared.settings, "scale", 2.0 if index == 4 else 1.0
        ),
    ),
}


@pytest.mark.parametrize("write", WRITES)
def test_what_the_caller_changes_between_calls_is_seen(write):
    shared.table, shared.settings = {"scale": 1.0}, Settings()
    check(*stack(*WRITES[write]))


def test_weights_swapped_in_by_functional_call_are_not_mixed_up():
    layers, _ = stack()

    def run(x):
        for index in range(4):
            swapped = {"count": x.detach().sum() * index}
            x = torch.func.functional_call(layers[0], swapped, (x * 0.5,))
        return layers[0](x * 0.5)

    layers[0].body = lambda layer, y: y + layer.count
    check(layers, run)


def test_a_context_variable_set_between_calls_is_seen():
    layers, run = stack(
        lambda layer, y: y * variable.get(),
        lambda layer, i: variable.set(2.0 if i == 4 else 1.0),
    )
    # Older releases break the graph at a context variable.
    with inlining_allowed() if torch.__version__ < "2.16" else contextlib.nullcontext():
        check(layers, run, torch.compile(run, backend="aot_eager"))


def test_a_graph_break_between_reused_calls():
    layers, run = stack(flagged)

    def twice(x):
        x = run(x)
        torch._dynamo.graph_break()
        return run(x)

    check(layers, twice, torch.compile(twice, backend="aot_eager"))
    assert reused() >= 2 * (DEPTH - 1)


def test_every_call_has_its_side_effects():
    shared.seen = []
    layers, run = stack(lambda layer, y: (shared.seen.append(1), y)[1])
    check(layers, run)
    assert len(shared.seen) == 2 * DEPTH


def test_a_buffer_that_a_reused_call_updates_is_read_again():
    layers, _ = stack(counting)

    def run(x):
        for layer in layers:
            before = layer.count.item()
            x = layer(x * 1.5) * (layer.count.item() - before)
        return x

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(layers, run)
    assert reused() == DEPTH - 1


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (lambda layer, y: y + layer.count, DEPTH - 1),
        (lambda layer, y: y * layer.count.item(), None),
        (lambda layer, y: y if layer.count.item() > 2 else -y, 0),
    ],
    ids=["as a tensor", "as a number", "in a test"],
)
def test_an_integer_scalar_is_not_taken_for_another_layers(body, count):
    layers, run = stack(body)
    for layer in layers:
        layer.count = torch.tensor(layer.layer_idx)
    with torch._dynamo.config.patch(capture_scalar_outputs=True), inlining_allowed():
        compiled = torch.compile(run, backend="aot_eager")
        check(layers, run, compiled, torch.randn(DEPTH, 4, requires_grad=True))
    assert count in (None, reused())


def test_one_call_updates_its_buffer_without_gradients_among_others_that_train():
    layers, _ = stack(counting)

    def run(x):
        x = layers[0](x * 0.5)
        with torch.no_grad():
            y = layers[1](x * 0.5)
        return layers[2](x + y)

    check(layers, run)


MODES = {
    "plain": contextlib.nullcontext,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "no_grad": torch.no_grad,
}
BODIES = [flagged, READS["its index"], counting]
late_layers = st.integers(2, DEPTH - 1)
changes = st.lists(st.tuples(late_layers, st.sampled_from(list(CHANGES))), max_size=2)


@settings(
    max_examples=int(os.environ.get("TORCH_TILLER_EXAMPLES", 6)),
    deadline=None,
    derandomize=True,
)
@given(
    st.sampled_from(BODIES),
    changes,
    changes,
    st.dictionaries(late_layers, st.sampled_from(list(MODES)), max_size=2),
    st.lists(st.integers(0, DEPTH - 1), max_size=3),
)
def test_random_stacks_match_eager(body, before, after, modes, repeats):
    torch.compiler.reset()
    layers, _ = stack(body)
    order = [*range(DEPTH), *repeats]

    def run(x):
        for index in order:
            with MODES[modes[index]]() if index in modes else contextlib.nullcontext():
                y = layers[index](x * 0.5)
            x = x + y + (y.dtype == torch.bfloat16)
        return x

    run.casts, compiled = "autocast" in modes.values(), None
    for batch in (before, after):
        for index, change in batch:
            # Another change to the same layer may have removed the attribute.
            with contextlib.suppress(AttributeError):
                CHANGES[change](layers[index])
        try:
            run(torch.randn(3, 4))
        except RuntimeError:
            return  # the changes do not fit together
        compiled = check(layers, run, compiled)

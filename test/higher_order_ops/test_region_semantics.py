"""A region never changes what a program computes."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.region_tracing import RegionInlinedWarning
from torch._dynamo.utils import counters
from torch.compiler import nested_compile_region as region
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    define_op,
    graph_caches,
    inlining_allowed,
    isolated,  # noqa: F401
    on_each_device,
    strict_regions,  # noqa: F401
)
from torch.utils.checkpoint import checkpoint

training = pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])


def rand(*shape, grad=True, device="cpu"):
    return torch.randn(*shape or (8, 8), device=device, requires_grad=grad)


# ---- who owns a buffer


@on_each_device
def test_a_saved_view_keeps_the_callers_buffer_alive(device):
    loss = region(lambda x, w: (x @ w).tanh().sum())
    fn = lambda x, w: loss(x[0] * 2, w) + loss(x[1] * 2, w)
    assert_matches_eager(fn, rand(2, 4, 8, device=device), rand(device=device))


@on_each_device
def test_backward_overwrites_neither_inputs_nor_outputs(device):
    block = region(lambda x, w: (x * w).tanh())

    def fn(x, m):
        w = m @ m
        return block(block(block(x, w), w), w).view(-1)

    assert_matches_eager(fn, rand(device=device), rand(device=device))


@on_each_device
def test_saved_slices_of_one_buffer_keep_their_offsets(device):
    @region
    def attend(x, w):
        q, k, v = (x @ w).split(8, -1)
        return F.scaled_dot_product_attention(*(t.view(1, 1, 4, 8) for t in (q, k, v))).view(4, 8)

    fn = lambda x, w: attend(attend(x, w), w)
    assert_matches_eager(fn, rand(4, 8, device=device), rand(8, 24, device=device) / 4)


def test_an_output_with_an_offset_trains():
    tail = region(lambda x: (x @ x)[3:, 1:])
    assert_matches_eager(lambda x: tail(x).sin() + tail(x * 2).cos(), rand())


@training
def test_outputs_that_are_inputs_or_views_still_alias(grad):
    @region
    def block(x):
        y = x * 3 + 1
        return x, x.t()[1:], y, y.view(-1), y

    def fn(x):
        x = x * 1.5
        same, part, y, flat, again = block(block(x)[0])
        part.mul_(2)
        flat.add_(1)
        return x, same, y, again

    assert_matches_eager(fn, rand(grad=grad))


def test_a_view_that_escapes_through_a_side_effect():
    def fn(x):
        kept = []
        return keep_row(keep_row(x, kept), kept), kept

    @region
    def keep_row(x, kept):
        y = x.sin()
        kept.append(y[0])
        return y

    assert_matches_eager(fn, rand())


# ---- mutation


@training
@on_each_device
def test_updates_of_an_input_are_ordered_with_the_callers_reads(grad, device):
    @region
    def step(state, x):
        state.mul_(0.5).add_(x)
        return (state + 1).sin()

    def fn(state, x):
        before = state * 3
        first = step(state, x)
        between = state + 1
        return before, first, between, step(state, x), state * 2

    assert_matches_eager(fn, rand(grad=False, device=device), rand(grad=grad, device=device))


@training
def test_a_region_that_only_writes_to_slices_of_one_cache(grad):
    @region
    def write(row, x):
        row[2:4] = x[:2].cos()

    def fn(cache, x):
        for index in range(3):
            write(cache[index], x)
        return cache.sum(0)

    assert_matches_eager(fn, rand(3, 8, 8, grad=False), rand(grad=grad))


def test_writes_by_keyword_by_custom_op_and_by_an_inner_region():
    def accumulate(total: Tensor, x: Tensor) -> None:
        total.add_(x)

    op = define_op(accumulate, mutates=["total"])
    inner = region(lambda a, x: (torch.add(a, x, out=a), x.sin())[1])

    @region
    def outer(a, b, x):
        op(b, x)
        return inner(a, x)

    fn = lambda a, b, x: outer(a, b, outer(a, b, x))
    assert_matches_eager(fn, *(rand(grad=False) for _ in range(3)))


def test_batch_norm_updates_its_statistics_in_training():
    block = region(lambda x, mean, var: F.batch_norm(x, mean, var, training=True).tanh())
    fn = lambda x, mean, var: block(block(x, mean, var), mean, var)
    assert_matches_eager(fn, rand(), torch.zeros(8), torch.ones(8))


def test_the_caller_may_update_an_operand_that_backward_does_not_need():
    block = region(lambda x, w: x + w.sin())

    def fn(x, w):
        h = x * 2
        y = block(block(h, w), w)
        return y, h.add_(1)

    assert_matches_eager(fn, rand(), rand())


# ---- what a reused trace depends on


def holder(**attributes):
    module = nn.Module()
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize(
    "nest", [region, lambda f: lambda *a: checkpoint(f, *a, use_reentrant=False)]
)
def test_a_setting_that_only_a_nested_body_reads(nest):
    activate = nest(lambda m, x: x.relu() if m.kind == "relu" else x.tanh())
    block = region(lambda m, x: activate(m, x - 0.5) * 2)
    first, second = holder(kind="relu"), holder(kind="tanh")
    assert_matches_eager(lambda x: block(second, block(first, x)), rand())


def test_closures_of_one_function():
    def make(weight, shift):
        return region(lambda x: x * weight + shift)

    first, second = make(rand(grad=False), 1), make(rand(grad=False), 2)
    assert_matches_eager(lambda x: second(first(second(first(x)))), rand())


def test_graphs_that_differ_only_in_a_keyword_a_length_or_a_type():
    clamp = region(lambda x, bound: x.clamp(**{bound: 0}))
    join = region(lambda x, n: torch.cat([x] * n))
    scale = region(lambda x, factor: x.long() * factor)
    fn = lambda x: (
        clamp(x, "min"),
        clamp(x, "max"),
        join(x, 2),
        join(x, 3),
        scale(x, 2),
        scale(x, 2.0),
    )
    assert_matches_eager(fn, rand(grad=False))


def test_state_that_the_caller_changes_between_calls():
    settings, block = holder(gain=1), region(lambda x: x.sin() * settings.gain)

    def fn(x):
        for gain in (1, 2, 3):
            settings.gain = gain
            x = block(x)
        return x

    assert_matches_eager(fn, rand())


@training
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_each_call(dtype, grad):
    @region
    def block(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return x @ x, exact

    def fn(x):
        with torch.autocast("cpu", dtype):
            low = block(x)
        return low, block(x)

    assert_matches_eager(fn, rand(grad=grad) / 4, tol=5e-2)


def test_the_grad_mode_and_attention_backend_follow_each_call():
    block = region(lambda x: F.scaled_dot_product_attention(x, x, x))

    def fn(x):
        with torch.no_grad():
            frozen = block(x)
        with sdpa_kernel(SDPBackend.MATH):
            plain = block(x)
        return block(x) * frozen + plain

    assert_matches_eager(fn, rand(1, 2, 4, 8))


# ---- random state


@on_each_device
@pytest.mark.parametrize("wrapper", ["none", "checkpoint", "region", "budget"])
def test_backward_uses_the_mask_that_forward_drew(wrapper, device):
    drop = region(lambda x: F.dropout(x, 0.5))
    twice = lambda x: drop(x) * drop(x)
    call = {
        "checkpoint": lambda x: checkpoint(twice, x, use_reentrant=False),
        "region": region(twice),
    }
    fn = torch.compile(lambda x: [call.get(wrapper, twice)(x) for _ in "ab"], fullgraph=True)
    x = torch.ones(512, device=device, requires_grad=True)
    budget = 0.01 if wrapper == "budget" else 1.0
    with torch._functorch.config.patch(activation_memory_budget=budget):
        a, b = fn(x)
        (a + 3 * b).sum().backward()
    assert not torch.equal(a, b) and 64 < int(a.count_nonzero()) < 192
    torch.testing.assert_close(x.grad, 2 * a + 6 * b)


def test_a_call_without_a_gradient_among_equal_calls():
    drop = region(lambda x: F.dropout(x, 0.5))
    x = torch.ones(256, requires_grad=True)
    fn = torch.compile(lambda x: (drop(x).detach(), drop(x), drop(x).detach()), fullgraph=True)
    _, y, _ = fn(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)


# ---- ordinary code


CHANGES = {
    "add_": lambda value, w: value.add_(w.sum()),
    "detach_": lambda value, w: value.detach_(),
    "t_": lambda value, w: value.t_(),
    "as_strided_": lambda value, w: value.as_strided_((2, 2), (1, 2)),
}


@pytest.mark.parametrize("changed", ["operand", "result"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_caller_changes_in_place_what_a_call_was_traced_with(change, changed):
    block = region(lambda x: (x + 1).cumsum(-1).flatten().view(x.shape) + x.mean(0))

    def fn(x, w):
        operand = x * 2 if change == "detach_" else x.detach() * 2
        result = block(operand)
        CHANGES[change](operand if changed == "operand" else result, w)
        return result * 2, block(x * 3) * 2, x * w

    compiled = torch.compile(fn, fullgraph=True, backend="aot_eager")
    assert_matches_eager(fn, rand(2, 3), rand(2, 3), compiled=compiled)


def test_an_operand_that_needs_a_gradient_once_the_region_has_updated_it():
    block = region(lambda x, w: (x + 1, x.add_(w))[0])

    def fn(x, w):
        total = x.detach() * 2
        return block(total, w) * block(total, w) + x

    assert_matches_eager(fn, rand(), rand())


def test_a_write_keeps_its_gradient_though_the_caller_detaches_the_operand_later():
    block = region(lambda x, w: x.add_(w.sin()) + 1)

    def fn(x, w):
        total = x * 2
        result = block(total, w) + total
        return result * total.detach_()

    assert_matches_eager(fn, rand(), rand())


@training
def test_an_inner_region_returns_a_value_that_the_outermost_caller_uses_again(grad):
    swap = region(lambda x, y: (y, x))
    outer = region(lambda x, y: torch.add(*swap(x, y)).sin())
    assert_matches_eager(lambda x, y: outer(x, y) * x - y, rand(grad=grad), rand(grad=grad))


@training
@pytest.mark.parametrize("twice", ["as two arguments", "as an attribute", "in the closure"])
def test_one_tensor_in_two_parts_is_not_assumed_of_later_calls(twice, grad):
    layer = torch.nn.Linear(8, 8).requires_grad_(grad)
    block = region(lambda layer, x, y: (x - 2 * y).sin() + layer.weight)
    if twice == "in the closure":
        closed = region(lambda x, y: (x - 2 * y).sin() + layer.weight)
        block = lambda layer, x, y: closed(x, y)

    def fn(x, y):
        first = block(layer, x, x if twice == "as two arguments" else layer.weight)
        second = block(layer, block(layer, first, y), first)
        return block(layer, second, second)

    assert_matches_eager(fn, rand(8, 8, grad=grad), rand(8, 8, grad=grad))


@training
def test_a_region_called_from_another_region_and_then_directly(grad):
    inner = region(lambda x: x.tanh())
    outer = region(lambda x: inner(inner(x)) * 2)
    assert_matches_eager(lambda x: inner(outer(inner(outer(x)))), rand(grad=grad))


def test_a_region_that_writes_called_from_another_region_and_then_directly():
    inner = region(lambda x: x.add_(1).tanh())
    outer = region(lambda x: inner(x) + inner(x))
    assert_matches_eager(lambda x: outer(x) + inner(x) + outer(x), rand(grad=False))


@training
def test_unused_results_of_an_inner_region_whose_caller_is_called_twice(grad):
    inner = region(lambda x: (x.sin(), x.cos(), x.tanh()))
    outer = region(lambda x: torch.sub(*inner(x)[1:]))
    assert_matches_eager(lambda x: outer(outer(x)), rand(grad=grad))


def test_sizes_that_were_equal_when_traced_may_differ_later():
    block = region(lambda x: x.cumsum(0) / x.shape[0])
    fn = lambda x, y: (block(x), block(y))
    compiled = torch.compile(fn, fullgraph=True)
    for rows in ((2, 2), (3, 3), (4, 4), (4, 6), (7, 5)):
        assert_matches_eager(fn, *(rand(n, 8, grad=False) for n in rows), compiled=compiled)


@training
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
@pytest.mark.parametrize("use", ["inside", "as a result", "in another region", "as a number"])
def test_a_size_from_data_differs_between_calls(use, grad):
    total, positive = region(lambda x: x[x > 0].sin().sum()), region(lambda x: x[x > 0].sin())
    count = region(lambda x: (x.sin(), (x > 0).sum().item()))
    once = {
        "inside": total,
        "as a result": lambda x: positive(x) * 2,
        "in another region": lambda x: total(positive(x)),
        "as a number": lambda x: (lambda y, n: (y, torch.ones(n)))(*count(x)),
    }[use]
    fn = lambda x: (once(x), once(x - 1))
    compiled = torch.compile(fn, fullgraph=True)
    for _ in range(2):
        assert_matches_eager(fn, rand(grad=grad), compiled=compiled)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_from_data_that_no_result_shows_is_inlined():
    doubled = region(lambda x: x[x > 0].repeat(2))
    with inlining_allowed(), pytest.warns(RegionInlinedWarning, match="computes from data"):
        assert_matches_eager(lambda x: doubled(x) + 1, rand(), backend="aot_eager")


def test_a_returned_size_shapes_a_tensor_of_the_caller():
    block = region(lambda x: (x.tanh(), x.size(0) + 3))

    def fn(x):
        y, rows = block(block(x)[0])
        return y, torch.full((rows, 2), 1.5)

    assert_matches_eager(fn, rand(4, 8, grad=False), dynamic=True)


@training
def test_nested_regions_with_keywords_containers_and_none(grad):
    @region
    def inner(pair, *, bias=None, func=torch.sin):
        y = func(pair["a"] @ pair["b"][0])
        return {"y": y if bias is None else y + bias, "nothing": None, "ids": y.argmax(-1)}

    @region
    def outer(x, w):
        first = inner({"a": x, "b": [w]}, func=torch.cos)
        return inner({"a": first["y"], "b": [w]}, bias=w[first["ids"]])["y"], first["nothing"]

    fn = lambda x, w: outer(outer(x, w)[0], w)[0]
    assert_matches_eager(fn, rand(grad=grad), rand(grad=grad))


def scale_a_row(x):
    y = x.sin()
    y[0].mul_(2)
    return y.cos()


def update_after_a_read(x):
    y = (x @ x).tanh() / 2
    before = y.t() * 2
    return y.add_(1) * before


@pytest.mark.parametrize(
    "body", [scale_a_row, update_after_a_read, lambda x: (x @ x).relu_().sin()]
)
@pytest.mark.parametrize("also_direct", [False, True])
def test_an_inner_region_trains_with_in_place_ops_on_its_own_values(body, also_direct):
    inner = region(body)
    outer = region(lambda x: inner(inner(x)) / 2)
    assert_matches_eager(lambda x: outer(outer(inner(x) if also_direct else x)), rand(4, 4))


def test_an_outer_region_updates_a_view_that_an_inner_one_returned():
    inner = region(lambda x: (x @ x).t())
    outer = region(lambda x: inner(x).mul_(0.5).tanh())
    assert_matches_eager(lambda x: outer(outer(x)), rand(4, 4))


def test_an_outer_region_updates_what_it_passed_to_an_inner_one():
    inner = region(lambda x, w: x + w.sin())

    @region
    def outer(x):
        y = x * 2
        z = inner(y, x)
        return inner(y.add_(1), z).tanh()

    assert_matches_eager(lambda x: outer(outer(x)), rand(4, 4))


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


@pytest.mark.parametrize(
    "use", [torch.Tensor.detach, torch.ones_like, lambda y: y > 0], ids=["detach", "like", "mask"]
)
def test_an_operand_that_gets_no_gradient(use):
    block = region(lambda x, y: x.sin() * use(y))
    assert_matches_eager(lambda x: block(block(x, attend(x)), attend(x * 2)), rand())


@training
def test_a_region_called_once_holds_two_that_share_an_inner_one(grad):
    inner = region(lambda x: x.sin() * x.shape[0])
    left, right = region(lambda x: inner(x) + 1), region(lambda x: inner(x) * 2)
    outer = region(lambda x: right(left(x)))
    assert_matches_eager(lambda x: outer(x).cos(), rand(grad=grad))


def test_a_constant_made_inside_trains():
    block = region(lambda x: x * torch.tensor([[float(i + j) for i in range(8)] for j in range(8)]))
    assert_matches_eager(lambda x: block(block(x).sin()), rand() / 8)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    @region
    def step(self, layer, x):
        return x + layer(x).tanh()

    @region
    def finish(self, x):
        return x.sin()

    def forward(self, x):
        for layer in self.layers:
            x = self.step(layer, x)
        return self.finish(self.finish(x))


@pytest.mark.parametrize("strict", [True, False])
def test_export_keeps_one_body_and_trains(strict):
    model, x = Layers(), rand(grad=False)
    program = torch.export.export(model, (x,), strict=strict)
    calls = program.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.invoke_subgraph
    )
    if strict:
        assert (len(calls), len({call.args[0].target for call in calls})) == (5, 2)
    results = []
    for run in (model, program.module()):
        y = run(x)
        results.append((y, torch.autograd.grad(y.sum(), list(run.parameters()))))
    torch.testing.assert_close(*results)


def assert_exports(fn, x, strict):
    model = type("Model", (nn.Module,), {"forward": lambda self, x: fn(x)})()
    program = torch.export.export(model, (x,), strict=strict)
    assert_matches_eager(fn, x, compiled=program.module())


@pytest.mark.parametrize("strict", [True, False])
def test_export_keeps_keywords_and_side_effects(strict):
    @region
    def block(x, *, losses, scale=1):
        losses.append(x.square().mean())
        return x.sin() * scale

    def fn(x):
        losses = []
        return block(block(x, losses=losses, scale=3), losses=losses) + sum(losses)

    assert_exports(fn, rand(), strict)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])
def test_a_decomposed_export_keeps_a_regions_writes(strict, nested):
    @region
    def update(x, state):
        state.add_(x.detach() * 0.5)
        return x.sin() + state

    block = region(lambda x, state: update(x.cos(), state) * 2) if nested else update
    fn = lambda x, state: block(block(x, state), state)
    model = type("Model", (nn.Module,), {"forward": lambda self, x, state: fn(x, state)})()
    program = torch.export.export(model, (rand(grad=False), rand(grad=False)), strict=strict)
    assert_matches_eager(fn, rand(), rand(grad=False), compiled=program.module())
    decomposed = program.run_decompositions().module()
    assert_matches_eager(fn, rand(grad=False), rand(grad=False), compiled=decomposed)


def test_an_exported_region_inside_cond_has_gradients():
    block = region(lambda x: x.sin() * 2)
    assert_exports(lambda x: torch.cond(x.sum() > 0, block, block, (x,)), rand(), strict=True)


@pytest.mark.parametrize("cause", ["one graph failed", "uses vmap"])
@inlining_allowed()
def test_non_strict_export_inlines_what_it_cannot_keep(cause):
    block = region((lambda x, y: torch.vmap(torch.mul)(x, y)) if "vmap" in cause else breaks)
    with pytest.warns(RegionInlinedWarning, match=cause) as caught:
        assert_exports(lambda x: block(block(x, x), x), rand(), strict=False)
    assert sum(w.category is RegionInlinedWarning for w in caught) == 1


def test_nested_regions_start_warm():
    inner = region(lambda x: x.tanh() * 5)
    outer = region(lambda x: inner(inner(x + 1)).sin())
    with graph_caches():
        for _ in range(2):
            torch.compiler.reset()
            assert_matches_eager(lambda x: outer(outer(x)), rand())
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_a_warm_start_from_the_disk_cache():
    model = Layers()
    with graph_caches():
        for _ in range(2):
            torch.compiler.reset()
            assert_matches_eager(lambda x: model(x), rand())
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_the_eager_backend_trains():
    block = region(lambda x: x.sin())
    assert_matches_eager(lambda x: block(block(x)), rand(), backend="eager")


# ---- other features of PyTorch, around a region and inside it


@pytest.mark.parametrize(
    "write",
    [
        lambda a, b: torch._foreach_mul_([a, b], 2.0),
        lambda a, b: torch.aminmax(torch.stack([a * 2, b]), dim=0, out=(a, b)),
    ],
    ids=["foreach", "out"],
)
def test_a_write_that_returns_a_list_of_its_arguments(write):
    block = region(write)

    def fn(x, y):
        block(x, y)
        block(y, x)
        return x + y

    assert_matches_eager(fn, rand(grad=False), rand(grad=False))


@torch._inductor.config.patch(force_layout_optimization=True)
def test_convolutions_whose_saved_values_become_channels_last():
    block = region(lambda x, w: F.conv2d(x, w, padding=1).tanh())
    fn = lambda x, w: block(block(block(x, w), w), w) + F.conv2d(x, w, padding=1)
    x, w = (torch.randn(n, 4, 3, 3) / 4 for n in (2, 4))
    assert_matches_eager(fn, x.requires_grad_(), w.requires_grad_())


def test_a_custom_autograd_function_inside():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    block = region(lambda x, factor: Scale.apply(x, factor) * 2)
    assert_matches_eager(lambda x: block(block(block(x, 2), 2), 3), rand())


@training
def test_a_region_called_inside_and_outside_cond(grad):
    block = region(lambda x: x.sin() * 2)
    branches = lambda x: block(block(x)), lambda x: block(x).cos()
    assert_matches_eager(lambda x: torch.cond(x.sum() > 0, *branches, (block(x),)), rand(grad=grad))


def test_a_torch_function_mode_sees_the_ops_inside():
    class Swap(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))

    block, mode = region(lambda x: torch.sin(x) + torch.empty(0).is_meta), Swap()

    def fn(x):
        x = block(block(x))
        with mode:
            x = block(block(x))
        return block(x)

    x = rand()
    assert_matches_eager(fn, x, backend="aot_eager")
    with torch.device("meta"):
        assert_matches_eager(fn, x, backend="aot_eager")


def test_a_conjugated_gradient():
    block = region(lambda z: z * z)
    z = torch.randn(4, dtype=torch.cfloat, requires_grad=True)
    fn = lambda z: (block(block(z).conj() * z).conj() * 2).real
    assert_matches_eager(fn, z, backend="aot_eager")


def test_bound_methods_and_builtins_can_be_regions():
    linear, sine = region(nn.Linear(8, 8).forward), region(torch.sin)
    assert_matches_eager(lambda x: sine(linear(sine(linear(x)))), rand(), backend="aot_eager")


# ---- when a region cannot be kept


def breaks(x, y):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def raises(x, y):
    raise KeyError("not today")


def writes_overlapping(x, y):
    return x.add_(1) * y


def reshapes_input(x, y):
    return x.t_().sin()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (breaks, "tracing it as one graph failed"),
        (raises, "it raises KeyError"),
        (writes_overlapping, "overlaps another of its inputs"),
        (reshapes_input, "changes the shape or the storage of an input"),
    ],
)
def test_inlining_gives_right_results_and_one_warning_or_an_error(body, cause):
    block = region(body)

    def call(x):
        x = x * 2
        return block(x, x.view(8, 8))

    def guarded(x):
        try:
            return call(x)
        except KeyError:
            return x + 1

    step = guarded if body is raises else call
    fn = lambda x: step(step(x))
    with pytest.raises(Exception, match=f"{body.__name__} cannot be kept, because .*{cause}"):
        torch.compile(fn)(rand(grad=False))
    torch.compiler.reset()
    with (
        inlining_allowed(),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        assert_matches_eager(fn, rand(grad=False), fullgraph=body is not breaks)
    (message,) = [str(w.message) for w in caught if w.category is RegionInlinedWarning]
    assert cause in message and "options were not applied" in message


def hooks_its_input(x):
    x.register_hook(lambda grad: grad * 2)
    return x.sin()


def enables_grad(x):
    with torch.enable_grad():
        return x.sin()


def disables_grad(x):
    y = x.sin()
    torch.set_grad_enabled(False)
    return y


def prints(x):
    torch.ops.aten._print("")
    return x.sin()


@torch.compiler.allow_in_graph
def writes_and_views(x):
    return x.add_(1).t()


def twice(block, x):
    with torch.enable_grad():
        y = block(x * 2)
        z = y * x
    with torch.enable_grad():
        return block(y * 2) + z


def without_grad(block, x):
    with torch.no_grad():
        y = block(block(x))
    return y * x


def uses_its_operand_again(block, x):
    y, z = x * 2, x * 3
    return block(y) * block(z) + y * x + z


@pytest.mark.parametrize(
    ("body", "call", "cause"),
    [
        (hooks_its_input, twice, "puts a hook on a tensor"),
        (enables_grad, without_grad, "starts to record gradients"),
        (disables_grad, twice, "leaves the grad mode"),
        (lambda x: x.detach_() + 1, uses_its_operand_again, "calls detach_"),
        (lambda x: x.detach().add_(x.cos().detach() * (x + 1)), twice, "alias made by detach"),
        (prints, twice, "has an ordered effect"),
        (lambda x: (writes_and_views(x), x * 2), lambda f, x: sum(f(x * 2)), "writes_and_views"),
        (lambda x: x.sin(), lambda f, x: torch.vmap(f)(x), "under a torch.func transform"),
        (lambda x: x.sin().sum(), lambda f, x: torch.func.grad(f)(x), "torch.func transform"),
        (lambda x: x * 2, lambda f, x: f(torch.complex(x, x).conj().imag), "conjugated or negated"),
    ],
)
def test_what_cannot_cross_a_border_is_inlined(body, call, cause):
    block = region(body)
    with (
        inlining_allowed(),
        pytest.warns(RegionInlinedWarning, match=cause),
    ):
        assert_matches_eager(lambda x: call(block, x), rand(), backend="aot_eager")

"""The ways in which models spell a step of attention all go into one kernel, and lookalikes do not."""

import math

import pytest

import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    isolated,  # noqa: F401
    launches,
    no_gradients,  # noqa: F401
    run_under_interpreter,
    wherever_kernels_run,
)
from torch.testing._internal.fused_kernels import run_with_kernels


SIZE, LENGTH, HEADS, KV_HEADS = 16, 40, 4, 2


def test_under_the_interpreter():
    run_under_interpreter(__file__)


# Each takes heads of [batch, tokens, heads, size], and angles of [batch, tokens, 1, size, 2].
def negated_half(x, angles):
    low, high = x.chunk(2, -1)
    return x * angles[..., 0] + torch.cat([-high, low], -1) * angles[..., 1]


def two_products(x, angles, sign=1):
    (a, b), (cos, sin) = x.chunk(2, -1), angles[..., : x.shape[-1] // 2, :].unbind(-1)
    if sign < 0:
        return torch.cat([a * cos + b * sin, b * cos - a * sin], 3)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], 3)


def stacked_pairs(x, angles):
    x, f = x.float().unflatten(-1, (-1, 2)), angles[:1, ..., : SIZE // 2, :]
    pairs = [
        x[..., 0] * f[..., 0] - x[..., 1] * f[..., 1],
        x[..., 1] * f[..., 0] + x[..., 0] * f[..., 1],
    ]
    return torch.stack(pairs, -1).flatten(3).to(angles.dtype)


def by_turns(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3).to(x.dtype)


def every_two(x, angles):
    cos, sin = (angles[..., :4, i].repeat_interleave(2, 3) for i in (0, 1))
    first = x[..., :8]
    swapped = torch.stack([-first[..., 1::2], first[..., ::2]], -1).flatten(-2)
    return torch.cat([first * cos + swapped * sin, x[..., 8:]], -1)


ROTATIONS = {
    "negated half": negated_half,
    "two products": two_products,
    "reversed": lambda x, angles: two_products(x, angles, -1),
    "first half": lambda x, angles: torch.cat(
        [two_products(x[..., :8], angles), x[..., 8:]], -1
    ),
    "stacked pairs": stacked_pairs,
    "every two": every_two,
    "complex": by_turns,
}


# Each takes a cache, positions of [batch, tokens] and heads, and returns the cache by head.
def by_assignment(cache, at, new):
    cache[:, :, at[0]] = new.transpose(1, 2)
    return cache


def in_each_row(cache, at, new):
    cache[torch.arange(len(at), device=at.device)[:, None], :, at] = new
    return cache


def by_scatter(cache, at, new):
    new = new.transpose(1, 2)
    return cache.scatter_(2, at[:, None, :, None].expand_as(new), new)


def positions_first(cache, at, new):
    cache[:, at[0]] = new
    return cache.transpose(1, 2)


def rows_and_positions(cache, at, new):
    cache[torch.arange(len(at), device=at.device)[:, None], at] = new
    return cache.transpose(1, 2)


WRITES = by_assignment, in_each_row, by_scatter, positions_first, rows_and_positions


def fused(query, keys, values, shown, extra):
    return F.scaled_dot_product_attention(query, keys, values, shown)


def with_sinks(query, keys, values, shown, extra):
    scores = query @ keys.mT / 4 + torch.where(shown, 0, -math.inf).to(query.dtype)
    scores = torch.cat([scores, extra[:, :1, None].expand(*query.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ values


def with_alibi(query, keys, values, shown, extra):
    bias = extra.repeat(len(query), 1)[:, None]
    scores = bias.baddbmm(
        query.flatten(0, 1), keys.flatten(0, 1).mT, alpha=0.3
    ).unflatten(0, (-1, HEADS))
    return (scores + torch.where(shown, 0, -math.inf).to(query.dtype)).softmax(
        -1
    ) @ values


def filled_with(value):
    def attend(query, keys, values, shown, extra):
        scores = (query * 0.25) @ keys.mT + extra[:, None]
        return scores.masked_fill(~shown, value).softmax(-1) @ values

    return attend


def kept_where_shown(query, keys, values, shown, extra):
    return (
        torch.where(
            shown, query @ keys.mT * 0.25, torch.finfo(query.dtype).min
        ).softmax(-1)
        @ values
    )


ATTENTIONS = {
    "sinks": with_sinks,
    "alibi": with_alibi,
    "masked_fill": filled_with(-math.inf),
    "filled with a small number": filled_with(-2.0),
    "where": kept_where_shown,
}


def step_and_inputs(
    device,
    dtype,
    batch,
    tokens,
    rotate=negated_half,
    write=by_assignment,
    attend=fused,
    width=SIZE,
):
    def step(query, key, value, keys, values, at, angles, extra, scale):
        query, key = (
            rotate(F.rms_norm(x.unflatten(-1, (-1, SIZE)), [SIZE], scale, 1e-3), angles)
            for x in (query, key)
        )
        keys, values = (
            write(keys, at, key),
            write(values, at, value.unflatten(-1, (-1, width))),
        )
        keys, values = (
            x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (keys, values)
        )
        shown = torch.arange(LENGTH, device=at.device) <= at[:, None, :, None]
        return attend(query.transpose(1, 2), keys, values, shown, extra)

    order = (
        (LENGTH, KV_HEADS)
        if write in (positions_first, rows_and_positions)
        else (KV_HEADS, LENGTH)
    )
    shapes = [
        (batch, tokens, n) for n in (HEADS * SIZE, KV_HEADS * SIZE, KV_HEADS * width)
    ]
    shapes += [
        (batch, *order, SIZE),
        (batch, *order, width),
        (batch, tokens, 1, SIZE, 2),
        (HEADS, LENGTH),
        (SIZE,),
    ]
    *first, angles, extra, scale = (
        torch.randn(x, device=device, dtype=dtype) * 0.7 for x in shapes
    )
    if rotate is by_turns:
        angles = torch.view_as_complex(angles[..., : SIZE // 2, :].float())
    apart = 7 * (write not in (by_assignment, positions_first))
    at = 3 + apart * torch.arange(batch)[:, None] + torch.arange(tokens).flip(0)
    return step, [*first, at.to(device), angles, extra, scale]


def operands_used(step, inputs, **launch):
    theirs = [x.clone() for x in inputs]
    got, sites, _ = run_with_kernels(
        step, *inputs, decode_attention={"block_t": 16, **launch}
    )
    tolerance = 4e-2 if got.is_cuda else 6e-3
    torch.testing.assert_close(
        [got, inputs], [step(*theirs), theirs], rtol=tolerance, atol=tolerance
    )
    return {name for site in sites for name, x in site.items() if x is not False}


EVERYTHING = {"position", "rotates_query", "rotates_key", "query_weight", "key_weight"}
# With as many tokens as sequences or key heads, only the order tells them apart.
SHAPES = pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 2)])


@wherever_kernels_run
@SHAPES
@pytest.mark.parametrize("rotation", ROTATIONS)
def test_each_rotation(device, dtype, batch, tokens, rotation):
    case = step_and_inputs(device, dtype, batch, tokens, ROTATIONS[rotation])
    assert operands_used(*case, grouped=True) >= EVERYTHING


@wherever_kernels_run
@SHAPES
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_norm_after_the_rotation(device, dtype, batch, tokens, is_weighted):
    weight = torch.randn(SIZE, device=device, dtype=dtype) if is_weighted else None

    def rotate(x, angles):
        return F.rms_norm(two_products(x, angles, -1), [SIZE], weight, 1e-2)

    used = operands_used(*step_and_inputs(device, dtype, batch, tokens, rotate))
    assert used >= {
        "rotates_query",
        "rotates_key",
        "norms_last",
        "key_weight" if is_weighted else "norms_key",
    }


@wherever_kernels_run
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (1, 3), (3, 1), (2, 2)])
@pytest.mark.parametrize("write", WRITES)
def test_each_write(device, dtype, batch, tokens, write):
    assert (
        operands_used(
            *step_and_inputs(device, dtype, batch, tokens, write=write), grouped=True
        )
        >= EVERYTHING
    )


@wherever_kernels_run
@pytest.mark.parametrize(
    ("batch", "tokens", "launch"),
    [(1, 1, {"splits": 2}), (2, 2, {"grouped": True})],
    ids=str,
)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_each_kind_of_scores(device, dtype, batch, tokens, launch, name):
    case = step_and_inputs(device, dtype, batch, tokens, attend=ATTENTIONS[name])
    assert operands_used(*case, **launch) >= EVERYTHING


@wherever_kernels_run
@pytest.mark.parametrize(
    ("tokens", "width", "launch"),
    [(1, 8, {"splits": 2}), (16, 40, {"grouped": True})],
    ids=str,
)
def test_values_of_another_size_than_the_keys(device, dtype, tokens, width, launch):
    assert (
        operands_used(*step_and_inputs(device, dtype, 1, tokens, width=width), **launch)
        >= EVERYTHING
    )


@wherever_kernels_run
@pytest.mark.parametrize("fill", [-math.inf, -1e4])
def test_masked_fill_replaces_a_nan_and_an_empty_row_is_as_in_eager(
    device, dtype, fill
):
    def attend(query, keys, values, hidden):
        return (query @ keys.mT).masked_fill(hidden, fill).softmax(-1) @ values

    inputs = [
        torch.randn(2, 1, n, SIZE, device=device, dtype=dtype) / 2 for n in (1, 20, 20)
    ]
    hidden = torch.tensor([[0, 1] * 10, [1] * 20], device=device).bool()[:, None, None]
    inputs[1][:, :, 5] = math.nan
    got, (_,), _ = run_with_kernels(attend, *inputs, hidden)
    torch.testing.assert_close(
        got, attend(*inputs, hidden), rtol=2e-2, atol=2e-2, equal_nan=True
    )


def written_to_the_other_row(cache, at, new):
    cache[torch.arange(1, -1, -1, device=at.device)[:, None], :, at] = new
    return cache


def added_to(cache, at, new):
    return cache.index_add_(2, at[0], new.transpose(1, 2))


def reshaped_and_not_transposed(cache, at, new):
    cache[:, :, at[0]] = new.reshape(len(new), KV_HEADS, -1, SIZE)
    return cache


def by_head(x, angles):
    """With two of each, the angles of the tokens serve the heads."""
    return negated_half(
        x.unflatten(2, (-1, 2)), angles.transpose(1, 2)[:, None]
    ).flatten(2, 3)


def mixes_other_pairs(x, angles):
    low, high = x.chunk(2, -1)
    return x * angles[..., 0] + torch.cat([-high.flip(-1), low], -1) * angles[..., 1]


@wherever_kernels_run
@pytest.mark.parametrize(
    ("parts", "outside"),
    [
        ({"write": written_to_the_other_row}, "position"),
        ({"write": added_to}, "position"),
        ({"write": reshaped_and_not_transposed}, "rotates_key"),
        ({"rotate": mixes_other_pairs}, "rotates_query"),
        ({"rotate": by_head}, "rotates_query"),
        (
            {
                "rotate": lambda x, angles: torch.add(
                    x * angles[..., 0], x * angles[..., 1], alpha=2
                )
            },
            "rotates_query",
        ),
    ],
)
def test_a_lookalike_stays_outside_the_kernel(device, dtype, parts, outside):
    used = operands_used(*step_and_inputs(device, dtype, 2, 2, **parts), grouped=True)
    assert "keys" in used and outside not in used


@wherever_kernels_run
@pytest.mark.parametrize(
    "parts",
    [
        {"rotate": by_turns, "write": rows_and_positions, "attend": with_alibi},
        {
            "rotate": stacked_pairs,
            "write": by_scatter,
            "attend": ATTENTIONS["masked_fill"],
        },
    ],
    ids=["complex", "pairs"],
)
def test_in_a_compile_with_a_dynamic_batch(device, dtype, parts):
    step, inputs = step_and_inputs(device, dtype, 3, 2, **parts)
    for x in inputs[:7]:
        torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(
        step, fullgraph=True, mode="regional-autotune-no-cudagraphs"
    )
    with config.patch({"test_configs.force_custom_op_decomposition": True}):
        assert_matches_eager(step, *inputs, compiled=compiled, tol=4e-2)
        _, inputs = step_and_inputs(device, dtype, 2, 2, **parts)
        with launches() as counts, torch.compiler.set_stance("fail_on_recompile"):
            assert_matches_eager(step, *inputs, compiled=compiled, tol=4e-2)
    assert counts == {"decode_attention": 1}

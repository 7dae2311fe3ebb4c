"""A mixture of experts is one built-in, however its rows reach the experts and whichever router it has."""

import itertools
import math

import pytest

import torch
import torch.nn.functional as F
from torch._inductor import config, decisions
from torch.testing._internal.compile_controls import (
    isolated,  # noqa: F401
    launches,
    no_gradients,  # noqa: F401
    run_under_interpreter,
    wherever_kernels_run,
)
from torch.testing._internal.fused_kernels import find_sites, run_with_kernels


SIZE, INNER, EXPERTS, TOP = 40, 24, 12, 3


def test_under_the_interpreter():
    run_under_interpreter(__file__)


def softmax_then_top(logits, preference):
    return logits.softmax(-1).topk(TOP)


def top_then_softmax(logits, preference):
    scores, chosen = logits.topk(TOP)
    return scores.softmax(-1), chosen


def preferring(logits, preference):
    scores = logits.softmax(-1)
    chosen = (scores + preference).topk(TOP).indices
    shares = scores.gather(1, chosen)
    return shares / shares.sum(-1, keepdim=True).clamp(min=0.4), chosen


def in_groups(outside, best):
    def route(logits, preference):
        merits = (scores := logits.sigmoid()) + preference
        groups = merits.view(-1, 4, 3).topk(best).values.sum(-1).topk(2).indices
        is_kept = (
            torch.zeros_like(merits[:, :4])
            .scatter(1, groups, 1)
            .repeat_interleave(3, 1)
            .bool()
        )
        chosen = merits.masked_fill(~is_kept, outside).topk(TOP, sorted=False).indices
        shares = scores.gather(1, chosen)
        return shares / (shares.sum(-1, keepdim=True) + 1e-6) * 2.5, chosen

    return route


ROUTERS = {
    "softmax": softmax_then_top,
    "top first": top_then_softmax,
    "preference": preferring,
    "groups by two": in_groups(-math.inf, 2),
    "groups by one": in_groups(0.0, 1),
}
# The kernel takes what these choose.
OTHER_ROUTERS = {
    "capped": lambda logits, _: (30 * (logits / 30).tanh()).softmax(-1).topk(TOP),
    "clamped": lambda logits, _: logits.clamp(max=80).softmax(-1).topk(TOP),
    "warmer": lambda logits, _: (logits * 0.999).softmax(-1).topk(TOP),
    "smallest": lambda logits, _: logits.softmax(-1).topk(TOP, largest=False),
    "biased shares": lambda logits, preference: (logits.sigmoid() + preference).topk(
        TOP
    ),
}


@torch.library.custom_op("test::by_groups", mutates_args=())
def by_groups(
    x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    experts = torch.searchsorted(
        ends, torch.arange(len(x), device=x.device), right=True
    )
    return (x[:, None] @ weight[experts])[:, 0]


@torch.library.custom_op("test::by_clamped_groups", mutates_args=())
def by_clamped_groups(
    x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    return by_groups(x, weight, ends).clamp(-500, 500)


for op in by_groups, by_clamped_groups:
    op.register_fake(lambda x, weight, ends: x.new_empty(x.shape[0], weight.shape[2]))


# Each returns the rows, their experts, a matmul by those, and what puts its rows back in order.
def gathered(x, chosen):
    return (
        x.repeat_interleave(TOP, 0),
        chosen,
        lambda y, w: (w[chosen] @ y[..., None])[..., 0],
        lambda y: y,
    )


def gathered_on_the_right(x, chosen):
    return (
        x.repeat_interleave(TOP, 0),
        chosen,
        lambda y, w: (y[:, None] @ w[chosen].mT)[:, 0],
        lambda y: y,
    )


def sorted_for(
    matmul=None,
    back=lambda y, order: torch.empty_like(y).index_put((order,), y),
    rows=lambda i: i // TOP,
):
    def dispatch(x, chosen):
        experts, order = chosen.sort()
        ends = (
            experts.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        )
        own = matmul or (torch._grouped_mm if x.is_cuda else by_groups)
        return (
            x[rows(order)],
            experts,
            lambda y, w: own(y, w.mT, ends),
            lambda y: back(y, order),
        )

    return dispatch


def halves(project):
    gate, up = project("up").chunk(2, -1)
    return F.silu(gate) * up


def clamped_pairs(project):
    both = project("up")
    gate, up = both[:, 1::2].clamp(max=0.7), both[:, ::2].clamp(-0.7, 0.7)
    return (up + 1) * (gate * torch.sigmoid(1.702 * gate))


GATES = {
    "halves": halves,
    "clamped pairs": clamped_pairs,
    "two weights": lambda project: project("one") * F.gelu(project("other")),
    "none": lambda project: F.relu(project("one")).square(),
}


def layer_and_input(
    device,
    dtype,
    tokens,
    route=softmax_then_top,
    dispatch=gathered,
    gate=halves,
    biased=False,
    shared=False,
):
    def make(*shape):
        return torch.randn(shape, device=device).mul(shape[-1] ** -0.5).to(dtype)

    widths = {"up": 2 * INNER, "one": INNER, "other": INNER}
    weights = {name: make(EXPERTS, n, SIZE) for name, n in widths.items()} | {
        "down": make(EXPERTS, SIZE, INNER)
    }
    if gate is clamped_pairs:
        weights = {name: x.mT.contiguous().mT for name, x in weights.items()}
    biases = {name: make(*x.shape[:2]) for name, x in weights.items()}
    router, router_bias, preference, scale = (
        make(EXPERTS, SIZE),
        make(EXPERTS),
        make(EXPERTS) / 3,
        make(SIZE) + 1,
    )
    shared_up, shared_down = make(2 * INNER, SIZE), make(SIZE, INNER)

    def layer(x):
        normed = F.rms_norm(x.float(), [SIZE], scale.float(), 1e-5).to(dtype)
        logits = F.linear(
            normed.float(), router.float(), router_bias.float() if biased else None
        )
        shares, chosen = route(logits, preference)
        rows, experts, matmul, restore = dispatch(normed, chosen.flatten())

        def project(name, rows=rows):
            return (
                matmul(rows, weights[name]) + biases[name][experts]
                if biased
                else matmul(rows, weights[name])
            )

        y = (
            (
                restore(project("down", gate(project))).view(-1, TOP, SIZE)
                * shares[..., None]
            )
            .sum(1)
            .to(dtype)
        )
        if shared:
            return x + (
                y + F.linear(halves(lambda _: F.linear(normed, shared_up)), shared_down)
            )
        return x + y * 0.5

    # Near ties are left out: they may fall either way.
    x = torch.randn(200, SIZE, device=device).to(dtype)
    logits = F.linear(
        F.rms_norm(x, [SIZE], scale), router, router_bias if biased else None
    ).float()
    chosen = [
        route(logits + 0.02 * torch.randn_like(logits), preference)[1].sort().values
        for _ in range(30)
    ]
    return layer, x[(torch.stack(chosen) == chosen[0]).all(0).all(1)][:tokens].clone()


def operands_used(layer, x, **launch):
    got, sites, left = run_with_kernels(
        layer, x, mixture_of_experts={"block_n": 32, "block_k": 32, **launch}
    )
    tolerance = 5e-2 if x.is_cuda else 6e-3
    torch.testing.assert_close(got, layer(x), rtol=tolerance, atol=tolerance)
    (site,) = (site for site in sites if "top" in site)
    return site, left


LAUNCHES = {
    1: {"sum_n": 16, "routes_apart": False},
    2: {},
    7: {"block_m": 16},
    16: {"block_m": 16, "block_n": 64},
}


@wherever_kernels_run
@pytest.mark.parametrize(("router", "tokens"), list(itertools.product(ROUTERS, [1, 7])))
def test_each_router_is_in_the_kernel(device, dtype, router, tokens):
    case = layer_and_input(device, dtype, tokens, ROUTERS[router], biased=tokens > 1)
    site, left = operands_used(*case, **LAUNCHES[tokens])
    assert {"router", "norm", "residual", "multiplier"} <= site.keys() and not left


@wherever_kernels_run
@pytest.mark.parametrize("router", OTHER_ROUTERS)
def test_any_other_router_stays_before_it(device, dtype, router):
    site, left = operands_used(
        *layer_and_input(device, dtype, 2, OTHER_ROUTERS[router]), block_m=16
    )
    assert "chosen" in site and "router" not in site and "aten.topk" in left


@wherever_kernels_run
@pytest.mark.parametrize(
    ("gate", "dispatch", "tokens"),
    [
        (gate, dispatch, tokens)
        for gate in GATES
        for dispatch, tokens in [
            (gathered_on_the_right, 1),
            (sorted_for(), 2),
            (sorted_for(), 16),
        ]
        if tokens < 16 or gate == "clamped pairs"
    ],
)
def test_each_gate_with_biases(device, dtype, gate, dispatch, tokens):
    case = layer_and_input(
        device, dtype, tokens, dispatch=dispatch, gate=GATES[gate], biased=True
    )
    site, left = operands_used(*case, **LAUNCHES[tokens])
    assert {"up_bias", "down_bias", "router_bias"} <= site.keys() and not left


@wherever_kernels_run
def test_a_nan_reaches_its_own_token_alone(device, dtype):
    layer, x = layer_and_input(device, dtype, 3, ROUTERS["groups by two"])
    x[1, 0] = math.nan
    got, _, _ = run_with_kernels(
        layer, x, mixture_of_experts={"block_n": 64, "block_m": 16}
    )
    torch.testing.assert_close(got, layer(x), rtol=5e-2, atol=5e-2, equal_nan=True)


def without_the_last_expert(x, chosen):
    rows, experts, matmul, _ = gathered(x, chosen)
    return (
        rows,
        experts,
        matmul,
        lambda y: y.masked_fill(chosen[:, None] >= EXPERTS - 1, 0),
    )


@pytest.mark.parametrize(
    "parts",
    [
        {"dispatch": sorted_for(back=lambda y, order: y[order])},
        {"dispatch": sorted_for(back=lambda y, order: y)},
        {"dispatch": sorted_for(rows=lambda order: order // (TOP + 1))},
        {"dispatch": sorted_for(by_clamped_groups)},
        {"dispatch": without_the_last_expert},
        {"dispatch": lambda x, chosen: gathered(x, chosen.clamp(max=EXPERTS - 2))},
        {
            "gate": lambda project: (
                F.silu(project("one")) * project("other").clamp(-1, 2) + 1
            )
        },
        {
            "route": lambda logits, _: (
                logits[:, :TOP],
                logits[:, :TOP].long().clamp(0, 3),
            )
        },
    ],
)
def test_a_lookalike_is_left_alone(parts):
    assert (
        find_sites(
            "mixture_of_experts", *layer_and_input("cpu", torch.float16, 2, **parts)
        )
        == []
    )


@wherever_kernels_run
@pytest.mark.parametrize(("router", "tokens"), [("groups by two", 4), ("top first", 1)])
def test_in_a_compile_with_shared_experts_every_configuration_passes(
    device, dtype, router, tokens
):
    layer, x = layer_and_input(
        device, dtype, tokens, ROUTERS[router], sorted_for(), shared=True
    )
    compiled = torch.compile(
        layer, mode="regional-autotune-no-cudagraphs", fullgraph=True
    )
    torch._dynamo.maybe_mark_dynamic(x, 0)
    with (
        config.patch({"test_configs.force_custom_op_decomposition": True}),
        decisions.collect() as records,
    ):
        torch.testing.assert_close(compiled(x), layer(x), rtol=5e-2, atol=5e-2)
    assert {row["verdict"] for r in records for row in r["candidates"]} == {"passed"}
    with launches() as counts, torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x[:3]), layer(x[:3]), rtol=5e-2, atol=5e-2)
    # The router's matmul, and the two of the shared experts.
    assert counts == {"mixture_of_experts": 1, "skinny_linear": 3}

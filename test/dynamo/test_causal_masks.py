"""Attention loses its mask only while that is causal, and always gives eager's results."""

import pytest

import torch
import torch.nn.functional as F
from torch._dynamo.graph_passes.causal_masks import blocks
from torch._dynamo.utils import counters
from torch._higher_order_ops.regions.graphs import direct_calls
from torch._inductor import decisions
from torch.compiler import nested_compile_region
from torch.fx._analysis.values import graphs_in
from torch.testing._internal.compile_controls import (
    assert_matches_eager,
    gpu,
    isolated,  # noqa: F401
    on_each_device,
    peak_bytes,
    strict_regions,  # noqa: F401
)
from torch.utils.checkpoint import checkpoint


MODE = "regional-autotune-no-cudagraphs"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_ELEMENTS", 48)


class Backend:
    """Has the mode's setting, and runs the graph without Inductor."""

    def __init__(self, fn, dynamic=False):
        self.fn, self.graphs = fn, []
        self.compiled = torch._dynamo.optimize(self, nopython=True, dynamic=dynamic)(fn)

    def check(self, *args):
        assert_matches_eager(self.fn, *args, compiled=self.compiled)
        return self.causal()

    def get_compiler_config(self):
        return {"builtin_candidates": True}

    def __call__(self, gm, inputs):
        self.graphs.append(gm)
        return torch._dynamo.lookup_backend("aot_eager")(gm, inputs)

    def causal(self):
        """Return, for each graph, whether each attention in it is causal."""

        def is_attention(node):
            return node.target is F.scaled_dot_product_attention

        found = [
            [n for g in graphs_in(gm) for n in g.graph.nodes] for gm in self.graphs
        ]
        return [
            [bool(n.kwargs.get("is_causal")) for n in filter(is_attention, x)]
            for x in found
        ]


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x * 2, x.sin(), mask[..., : x.shape[-2]])


def lower(n):
    return torch.arange(n)[None] <= torch.arange(n)[:, None]


def queries(length=8):
    return torch.randn(2, 2, length, 4, requires_grad=True)


def written(mask):
    mask[3, 1] = False
    return mask


MASKS = {
    "causal": (lower, True),
    "added": (lambda n: torch.where(lower(n), 0.0, -torch.inf), True),
    "added, finite": (lambda n: (~lower(n)).float() * torch.finfo().min, True),
    "a bias": (
        lambda n: torch.where(lower(n), torch.arange(n) * 0.5, -torch.inf),
        False,
    ),
    "only damped": (lambda n: torch.where(lower(n), 0.0, -3.0), False),
    "a window": (lambda n: lower(n) & ~lower(n).tril(-3), False),
    "transposed": (lambda n: lower(n).T, False),
    "one row": (lambda n: lower(n)[-1:], False),
    "written to": (lambda n: written(lower(n)), False),
    "random": (lambda n: lower(n) | (torch.rand(n, n) < 0), False),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_constant_mask(name):
    make, is_causal = MASKS[name]
    assert Backend(lambda x: attend(x, make(8))).check(queries()) == [[is_causal]]


def through_data(mask):
    mask.data[:, :3] = True


def through_numpy(mask):
    mask.numpy()[:, :3] = True


class Opening(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        through_data(mask)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None


@torch.compiler.allow_in_graph
def opaque(mask):
    mask.data.fill_(True)


library = torch.library.Library("test_causal_masks", "FRAGMENT")
library.define("open_(Tensor(a!) mask) -> ()")
library.impl("open_", through_data, "CompositeExplicitAutograd")

WRITES = {
    "data": through_data,
    "numpy": through_numpy,
    "detached": lambda mask: mask.detach().T[0].fill_(False)[0].fill_(True),
    "another dtype": lambda mask: mask.view(torch.uint8).fill_(1),
    "foreach": lambda mask: torch._foreach_copy_([mask], [torch.ones_like(mask)]),
    "out": lambda mask: torch.ge(torch.ones(8, 8), 0, out=mask.data),
    "library op": lambda mask: torch.ops.test_causal_masks.open_(mask[1:]),
    "opaque function": opaque,
    "region": nested_compile_region(lambda mask: (through_data(mask), mask + 1)[1]),
    "autograd function": lambda mask: Opening.apply(torch.ones(1), mask),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_mask_that_is_written_to_in_any_way_stays(name):
    def fn(x):
        WRITES[name](mask := lower(8))
        return attend(x, mask)

    with decisions.collect() as records:
        assert Backend(fn).check(queries()) == [[False]]
    assert any("may write to" in decisions.describe(record) for record in records)


def test_a_write_to_what_the_mask_is_made_from_is_seen():
    def fn(x, kept):
        kept.data[0, 5:] = 0
        return padded(x, kept)

    assert Backend(fn).check(*batch(8, 0)) == [[False]]


def test_an_in_place_op_that_only_reads_the_mask_is_no_write():
    def fn(x):
        scores = torch.zeros(8, 8).masked_fill_(mask := lower(8), 1)
        scores += mask
        return attend(x, mask) * scores.mean()

    assert Backend(fn).check(queries()) == [[True]]


def test_a_mask_with_a_length_from_data_stays():
    def fn(x, prefix):
        return attend(x, lower(8) | (torch.arange(8) < prefix.max().item()))

    backend = Backend(fn)
    for prefix in 0, 3:
        assert backend.check(queries(), torch.tensor([prefix])) == [[False]]


def test_a_write_between_two_calls_is_seen():
    def fn(x):
        mask = lower(8)
        return attend(attend(x, mask), written(mask))

    assert Backend(fn).check(queries().detach()) == [[False, False]]


@pytest.mark.parametrize("trains", [False, True])
def test_a_write_by_a_region_whose_trace_is_reused_is_seen(trains):
    @nested_compile_region
    def hide(x, mask):
        written(mask)
        return x * 2

    def fn(x):
        other, mask = lower(8), lower(8)
        return attend(hide(hide(x * 2, other), mask), mask)

    assert Backend(fn).check(queries().detach().requires_grad_(trains)) == [[False]]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_calls_of_a_region_share_a_body_for_each_kind_of_mask(checkpointed):
    region = nested_compile_region(lambda x, mask: attend(x, mask) + x)

    def fn(x):
        masks = lower(8), lower(8) & ~lower(8).tril(-3)
        x = x * 2
        for mask in masks * 2:
            x = (
                checkpoint(region, x, mask, use_reentrant=False)
                if checkpointed
                else region(x, mask)
            )
        return x

    backend = Backend(fn)
    assert sorted(backend.check(queries())[0]) == [False, True]
    assert counters["compile_regions"]["causal_masks"] == 2
    assert checkpointed or len(direct_calls(backend.graphs[0])) == 4


def padded(x, kept):
    return attend(x, lower(x.shape[-2]) & kept.bool()[:, None, None])


def batch(length, padding):
    kept = torch.ones(2, length, dtype=torch.long)
    kept[0, length - padding :] = 0
    return queries(length), kept


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_batch_takes_the_graph_that_its_mask_allows(dynamic):
    backend = Backend(padded, dynamic)
    for step, padding in enumerate([0, 3, 0, 1, 0]):
        backend.check(*batch(8 + step * dynamic, padding))
    assert backend.causal() == [[True], [False]]


def test_each_guarded_mask_adds_one_graph():
    backend = Backend(lambda x, a, b: padded(padded(x, a), b))
    for first, second in [(0, 0), (0, 3), (3, 0), (3, 3)] * 2:
        backend.check(*batch(8, first), batch(8, second)[1])
    assert backend.causal() == [[True, True], [True, False], [False, False]]


@gpu
@pytest.mark.parametrize("warms_up_aside", [True, False])
def test_a_training_step_can_be_captured_in_the_users_own_graph(warms_up_aside):
    x = torch.randn(2, 2, 8, 16, device="cuda", requires_grad=True)
    kept = torch.ones(2, 8, dtype=torch.long, device="cuda")

    def loss(x, kept):
        past = torch.ones(8, 8, dtype=torch.bool, device="cuda").tril()
        return attend(x, past & kept.bool()[:, None, None]).square().sum()

    compiled, aside = torch.compile(loss, mode=MODE), torch.cuda.Stream()
    torch.cuda.synchronize()
    for stream in None, aside if warms_up_aside else None:
        with torch.cuda.stream(stream):
            torch.autograd.grad(compiled(x, kept), x)
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = torch.autograd.grad(compiled(x, kept), x)
    kept[0, 5:] = not warms_up_aside
    graph.replay()
    want = torch.autograd.grad(loss(own := x.detach().requires_grad_(), kept), own)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    assert counters["compile_regions"]["causal_masks"] == 1


def test_a_window_is_causal_while_the_sequence_fits_in_it():
    def fn(x):
        return attend(x, lower(x.shape[-2]) & ~lower(x.shape[-2]).tril(-9))

    backend = Backend(fn, dynamic=True)
    for length in 8, 9, 10, 7:
        backend.check(queries(length))
    assert backend.causal() == [[True], [False]]


def test_a_mask_that_shows_later_positions_gets_no_guard():
    backend = Backend(lambda x, mask: attend(x, mask))
    for mask in ~lower(8).tril(-4), lower(8):
        assert backend.check(queries(), mask) == [[False]]


def test_without_its_guards_a_padded_batch_fails_loudly():
    options = {
        "builtin_candidates": True,
        "guard_filter_fn": lambda guards: [False] * len(guards),
    }
    compiled = torch.compile(padded, options=options, fullgraph=True)
    assert_matches_eager(padded, *batch(8, 0), compiled=compiled)
    with pytest.raises(RuntimeError, match="causal attention mask"):
        compiled(*batch(8, 3))


def test_inference_waits_for_no_guard_and_other_modes_change_nothing():
    assert Backend(padded).check(queries().detach(), batch(8, 0)[1]) == [[False]]
    torch.compile(lambda x: attend(x, lower(8)), backend="aot_eager")(queries())
    assert not counters["compile_regions"]["causal_masks"]


@on_each_device
def test_a_transformers_model_with_plain_padded_and_packed_batches(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        num_hidden_layers=3, vocab_size=64, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    tokens, weights = (
        torch.randint(64, (2, 32), device=device),
        list(model.parameters()),
    )

    def loss(**more):
        return model(tokens, labels=tokens, **more).loss

    compiled, places = (
        torch.compile(loss, mode=MODE, fullgraph=True),
        torch.arange(32).to(device),
    )
    for more, causal in [
        ({}, 3),
        ({"attention_mask": (places >= 0).repeat(2, 1)}, 3),
        ({"attention_mask": (places >= 5).repeat(2, 1)}, 0),
        ({"position_ids": (places % 16).repeat(2, 1)}, 0),
    ]:
        counters.clear()
        got, want = (
            torch.autograd.grad(fn(**more), weights) for fn in (compiled, loss)
        )
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)
        assert counters["compile_regions"]["causal_masks"] == causal


def test_attention_on_mixed_dtypes_under_autocast_writes_to_no_mask():
    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return F.scaled_dot_product_attention(x, x, x.bfloat16(), lower(8)).float()

    backend = Backend(fn)
    assert_matches_eager(fn, queries(), compiled=backend.compiled, tol=2e-2)
    assert backend.causal() == [[True]]


@pytest.mark.parametrize("hidden", [0, 3, 7])
def test_a_fault_in_any_block_of_rows_is_seen(hidden):
    def fn(x, rows):
        mask = (lower(8) & rows[:, None].bool()) | (torch.arange(8) == -1).expand(8, 8)
        return attend(x, mask[None, None].expand(2, -1, 8, 8))

    backend, rows = Backend(fn), torch.ones(8, dtype=torch.int64)
    backend.check(queries(), rows)
    assert backend.check(queries(), rows.index_fill(0, torch.tensor(hidden), 0)) == [
        [True],
        [False],
    ]


def test_the_guard_builds_no_square(monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_ELEMENTS", 2**16)

    @torch.compile(mode=MODE)
    def fn(x, padding):
        mask = lower(2048)[None, None] & padding[:, None, None].bool()
        return F.scaled_dot_product_attention(x, x, x, mask.expand(2, -1, 2048, 2048))

    arguments = queries(2048), torch.ones(2, 2048, dtype=torch.int64)
    fn(*arguments)
    with torch.compiler.set_stance("fail_on_recompile"):
        peak = peak_bytes(lambda: fn(*arguments))
    assert peak < 2048**2 // 2 + peak_bytes(
        lambda: F.scaled_dot_product_attention(*arguments[:1] * 3, is_causal=True)
    )

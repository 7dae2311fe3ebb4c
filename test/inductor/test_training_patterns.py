"""The built-in patterns for training: the chunked loss, and an embedding's gradient."""

import pytest

import torch
import torch.nn.functional as F
from torch._functorch import config as functorch_config
from torch._inductor import decisions
from torch._inductor.op_tuning import contest
from torch._inductor.op_tuning.candidates import THE_OP
from torch.testing._internal.compile_controls import (  # noqa: F401
    assert_matches_eager,
    graph_caches,
    IS_INTERPRETED,
    isolated,
    on_each_device,
    peak_bytes,
    run_under_interpreter,
    wherever_kernels_run,
)


MODE = "regional-autotune-no-cudagraphs"
CLASSES = 203


@pytest.fixture
def records():
    with decisions.collect() as collected:
        yield collected


@pytest.fixture
def limited():
    with functorch_config.patch(memory_limit="8GiB"):
        yield


def winners(records, name="chunked_loss"):
    own = [
        r
        for r in records
        if r["kind"] == "tuning" and r["name"] == f"{name} with backward"
    ]
    return [record["winner"].partition(",")[0] for record in own if record["calls"]]


def batch(device="cpu", length=25, dtype=torch.float32, ignored=-100):
    x = torch.randn(3, length, 16, device=device, dtype=dtype, requires_grad=True)
    weight = (torch.randn(CLASSES, 16, device=device, dtype=dtype) / 4).requires_grad_()
    targets = torch.randint(CLASSES, (3, length), device=device)
    targets[1, 5:] = ignored
    return x, weight, targets


def plain(x, weight, targets, **options):
    logits = F.linear(x, weight).float().view(-1, CLASSES)
    return F.cross_entropy(logits, targets.view(-1), **options)


def shifted(x, weight, targets):
    logits = F.linear(x, weight, weight[:, 0].exp())[..., :-1, :].contiguous()
    return (
        F.cross_entropy(
            logits.flatten(0, 1), targets[:, 1:].reshape(-1), reduction="sum"
        )
        / 50
    )


def capped(x, weight, targets):
    logits = torch.tanh((x @ weight.T) / 2.0) * 3
    return torch.nn.CrossEntropyLoss()(logits.transpose(1, 2), targets)


def tied(x, weight, targets):
    return plain(
        x + F.embedding(targets.abs() % 7, weight, padding_idx=3), weight, targets
    )


@on_each_device
@pytest.mark.parametrize("fn", [plain, shifted, capped, tied])
def test_the_chunked_loss_matches_eager(fn, device, records, limited):
    assert_matches_eager(fn, *batch(device), mode=MODE)
    assert winners(records) == ["chunked_loss"]
    assert winners(records, "embedding") == ["compact_gradient"] * (fn is tied)


@on_each_device
def test_without_a_limit_it_is_checked_and_timed(device, records):
    assert_matches_eager(
        plain, *batch(device, 400, torch.bfloat16), mode=MODE, tol=2e-2
    )
    (record,) = (r for r in records if r.get("name") == "chunked_loss with backward")
    assert [row["verdict"] for row in record["candidates"]] == ["passed"] * 4
    assert any(row["microseconds"] for row in record["candidates"])


@pytest.mark.parametrize(("chunks_take", "is_used"), [(1.05, True), (1.2, False)])
def test_it_wins_a_near_tie(chunks_take, is_used, records, monkeypatch):
    def race(samplers, ranks=None):
        return {name: 1.0 if name == THE_OP else chunks_take for name in samplers}

    monkeypatch.setattr(contest, "race", race)
    assert_matches_eager(plain, *batch(), mode=MODE)
    assert winners(records) == ["chunked_loss" if is_used else THE_OP]


def test_another_ignored_index_a_frozen_head_and_no_target_at_all(records, limited):
    def loss(x, weight, targets):
        return plain(x, weight, targets, ignore_index=7)

    x, weight, targets = batch(ignored=7)
    compiled = torch.compile(loss, mode=MODE)
    assert_matches_eager(
        loss, x, weight.requires_grad_(False), targets, compiled=compiled
    )
    assert winners(records) == ["chunked_loss"]
    nothing = compiled(x, weight, torch.full_like(targets, 7))
    nothing.backward()
    assert nothing.isnan() and not x.grad.any()
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        compiled(x, weight, torch.full_like(targets, CLASSES))


def test_autocast_around_the_projection_alone(records, limited):
    def loss(x, weight, targets):
        with torch.autocast("cpu", torch.bfloat16):
            logits = F.linear(x, weight)
        return F.cross_entropy(logits.float().view(-1, CLASSES), targets.view(-1))

    assert_matches_eager(loss, *batch(), mode=MODE, tol=2e-3)
    assert winners(records) == ["chunked_loss"]


def test_dynamic_sizes_and_a_warm_start(records, limited):
    with graph_caches():
        for _ in range(2):
            torch.compiler.reset()
            compiled = torch.compile(tied, mode=MODE, dynamic=True)
            for length in (25, 9):
                assert_matches_eager(tied, *batch(length=length), compiled=compiled)
    assert winners(records) == ["chunked_loss"] * 2
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1


def logits_are_returned(x, weight, targets):
    logits = F.linear(x, weight)
    return F.cross_entropy(logits.view(-1, CLASSES), targets.view(-1)), logits


def input_is_overwritten(x, weight, targets):
    hidden = x * 2
    logits = F.linear(hidden, weight.detach()).view(-1, CLASSES)
    hidden.add_(1)
    return F.cross_entropy(logits, targets.view(-1)), hidden


def classes_are_shifted(x, weight, targets):
    return F.cross_entropy(
        F.linear(x, weight)[..., 1:].flatten(0, 1), targets.view(-1).clamp(max=9)
    )


def smoothed(x, weight, targets):
    return plain(x, weight, targets, label_smoothing=0.1)


@pytest.mark.parametrize(
    "fn", [logits_are_returned, input_is_overwritten, classes_are_shifted, smoothed]
)
def test_what_only_looks_like_the_loss_stays(fn, records, limited):
    assert_matches_eager(fn, *batch(), mode=MODE)
    assert winners(records) == []


@on_each_device
def test_a_limit_below_the_size_of_the_logits_is_met(device):
    tokens, classes = (8192, 8192) if device == "cuda" else (512, 1024)
    x = torch.randn(tokens, 16, device=device, requires_grad=True)
    weight = torch.randn(classes, 16, device=device, requires_grad=True)
    targets = torch.randint(classes, (tokens,), device=device)
    compiled = torch.compile(
        lambda: F.cross_entropy(F.linear(x, weight), targets), mode=MODE
    )

    def step():
        compiled().backward()
        x.grad = weight.grad = None

    with functorch_config.patch(memory_limit=(limit := tokens * classes * 4 // 2)):
        step()
    assert peak_bytes(step, device) <= limit


@wherever_kernels_run
@pytest.mark.parametrize(("width", "cap"), [(5, None), (8192 + 77, None), (300, 4.0)])
def test_the_kernel_matches_float64(device, dtype, width, cap):
    from torch._inductor.kernel.candidates.loss_kernel import cross_entropy_rows

    logits = (torch.randn(4, width + 3, device=device) * 3).to(dtype)[:, :width]
    logits[3, 1:4] = -torch.inf if cap is None else -100
    targets = torch.tensor([width - 1, -100, 0, 4], device=device)
    exact = logits.double().requires_grad_()
    seen = exact * 0.5 if cap is None else (exact * 0.5).tanh() * cap
    want = F.cross_entropy(seen, targets, reduction="none")
    want.sum().backward()
    losses = torch.full([4], torch.nan, device=device)
    cross_entropy_rows(logits, targets, losses, -100, 0.5, cap)
    torch.testing.assert_close(losses, want.float())
    torch.testing.assert_close(logits.double(), exact.grad, rtol=1e-2, atol=1e-6)


@pytest.mark.skipif(IS_INTERPRETED, reason="this is the interpreter")
def test_the_kernel_under_the_interpreter():
    run_under_interpreter(__file__)


@on_each_device
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_an_unmodified_model(family, device, records, limited):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "head_dim": 16,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=CLASSES, tie_word_embeddings=True, **sizes, **heads
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    tokens = torch.randint(CLASSES, (2, 20), device=device)

    def loss():
        return model(tokens, labels=tokens, use_cache=False).loss

    results = [
        (value := run(), torch.autograd.grad(value, list(model.parameters())))
        for run in (torch.compile(loss, mode=MODE, fullgraph=True), loss)
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert winners(records) + winners(records, "embedding") == [
        "chunked_loss",
        "compact_gradient",
    ]


def test_under_a_budget_of_the_whole_graph(records, limited):
    with functorch_config.patch(activation_memory_budget=0.5):
        assert_matches_eager(tied, *batch(), mode=MODE)
    assert winners(records) == ["chunked_loss"]

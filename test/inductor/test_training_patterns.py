"""The built-in patterns for training: the chunked loss, and an embedding's gradient."""

import pytest

import torch
import torch.nn.functional as F
from torch._functorch import config as functorch_config
from torch._inductor import decisions
from torch._inductor.kernel.fused import chunked_loss as chunks
from torch._inductor.op_tuning import benchmark
from torch._inductor.op_tuning.candidates import THE_OP
from torch.testing._internal.compile_controls import (  # noqa: F401
    assert_matches_eager,
    gpu,
    graph_caches,
    IS_INTERPRETED,
    isolated,
    on_each_device,
    peak_bytes,
    run_script,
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


def padded_vocabulary(x, weight, targets):
    logits = F.linear(x, weight, weight[:, 1])[:, 1:, :-3]
    return F.cross_entropy(
        logits.flatten(0, 1), targets[:, 1:].flatten().clamp(max=199)
    )


def summed_by_hand(x, weight, targets):
    return plain(x, weight, targets, reduction="none").sum() / (targets >= 0).sum()


def per_token(x, weight, targets):
    logits = F.linear(x, weight, weight[:, 1]) / 2
    return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none").square()


def per_token_with_a_frozen_head(x, weight, targets):
    return plain(x, weight.detach(), targets, reduction="none").square()


def log_probabilities(x, weight, targets):
    logits = F.linear(x, weight)[:, :-1].float()
    chosen = logits.log_softmax(-1).gather(-1, targets[:, 1:, None].abs())
    return F.logsigmoid(chosen.squeeze(-1).mean(1))


def likelihood(x, weight, targets):
    return F.nll_loss(
        F.log_softmax(F.linear(x, weight).flatten(0, 1), dim=1), targets.flatten()
    )


def evaluated(x, weight, targets):
    with torch.no_grad():
        value = plain(x, weight, targets)
    return value, x * 2


LOSSES = [
    plain, shifted, capped, tied, padded_vocabulary, summed_by_hand, per_token,
    per_token_with_a_frozen_head, log_probabilities, likelihood, evaluated,
]  # fmt: skip


@on_each_device
@pytest.mark.parametrize("fn", LOSSES)
def test_the_chunked_loss_matches_eager(fn, device, records, limited):
    assert_matches_eager(fn, *batch(device), mode=MODE)
    assert winners(records) == ["chunked_loss"]
    assert winners(records, "embedding") == ["embedding"] * (fn is tied)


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

    monkeypatch.setattr(benchmark, "race", race)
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


def in_float32(x, weight, targets):
    """As a Trainer's model gives them."""
    with torch.autocast(x.device.type, torch.bfloat16):
        logits = F.linear(x + F.embedding(targets.abs() % 7, weight), weight)
        total = F.cross_entropy(
            logits.float().flatten(0, 1), targets.flatten(), reduction="sum"
        )
    return total / 50, logits.float()


def with_a_cap(x, weight, targets):
    logits = torch.tanh(F.linear(x, weight, weight[:, 0]) / 2) * 3
    return F.cross_entropy(
        logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten()
    ) / 2, logits


def for_accuracy(x, weight, targets):
    logits = F.linear(x, weight)
    each = F.cross_entropy(
        logits[:, 1:].flatten(0, 1), targets[:, 1:].flatten(), reduction="none"
    )
    return each.square().mean(), logits.detach()


@on_each_device
@pytest.mark.parametrize("fn", [in_float32, with_a_cap, for_accuracy])
def test_returned_logits_can_be_read_and_differentiated(fn, device, records, limited):
    x, weight, targets = batch(device)
    compiled = torch.compile(fn, mode=MODE, fullgraph=True)

    def results(fn, objective):
        loss, logits = fn(x, weight, targets)
        return loss, logits, torch.autograd.grad(objective(loss, logits), [x, weight])

    for objective in (
        lambda loss, logits: loss,
        lambda loss, logits: loss + logits.mul_(2).square().mean(),
        lambda loss, logits: logits[0].sum() if logits.requires_grad else loss,
    ):
        tolerance = 5e-2 if fn is in_float32 else 1e-4
        got, want = results(compiled, objective), results(fn, objective)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
        assert got[1].requires_grad == want[1].requires_grad
    with torch.no_grad():
        torch.testing.assert_close(
            compiled(x, weight, targets),
            want[:1] + fn(x, weight, targets)[1:],
            rtol=tolerance,
            atol=tolerance,
        )
    assert winners(records) == ["chunked_loss"] * 2


def test_a_saved_function_keeps_its_logits_gradient(limited):
    x, *_ = arguments = batch()
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(with_a_cap, mode=MODE, fullgraph=True)
        compiled = compiled.aot_compile((arguments, {}))
    got, want = (
        torch.autograd.grad(fn(*arguments)[1].sum(), x) for fn in (compiled, with_a_cap)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def logits_are_changed(x, weight, targets):
    logits = F.linear(x, weight)
    loss = F.cross_entropy((logits * 2).view(-1, CLASSES), targets.view(-1))
    logits[..., 0] = 0
    return loss, logits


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


def weighted(x, weight, targets):
    logits = F.linear(x, weight).flatten(0, 1)
    return F.cross_entropy(logits, targets.view(-1), torch.ones(CLASSES))


def squared(x, weight, targets):
    return F.cross_entropy(F.linear(x, weight).square().flatten(0, 1), targets.view(-1))


def regrouped(x, weight, targets):
    return F.cross_entropy(
        F.linear(x, weight).view(-1, 29), targets.view(-1).repeat(7) % 29
    )


def softmax_over_tokens(x, weight, targets):
    return F.nll_loss(
        F.linear(x, weight).flatten(0, 1).log_softmax(0), targets.flatten()
    )


def few_tokens(x, weight, targets):
    return plain(x[0, :8], weight, targets[0, :8])


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (logits_are_changed, "is also used outside it, or returned"),
        (input_is_overwritten, "is written to in the middle"),
        (classes_are_shifted, "classes are not the matmul's columns"),
        (regrouped, "classes are not the matmul's columns"),
        (smoothed, "label smoothing"),
        (weighted, "class weights"),
        (squared, "does not take square"),
        (softmax_over_tokens, "log_softmax"),
        (few_tokens, "smaller than the weight's gradient"),
    ],
)
def test_what_only_looks_like_the_loss_stays_and_says_why(fn, cause, records, limited):
    assert_matches_eager(fn, *batch(), mode=MODE)
    assert winners(records) == []
    (record,) = (r for r in records if r.get("name") == "chunked_loss")
    assert cause in decisions.describe(record) and __file__ in record["source"]


@on_each_device
@pytest.mark.parametrize("kind", ["loss", "logits too", "each token"])
def test_a_limit_of_half_the_logits_is_met_beside_those_returned(device, kind):
    tokens, classes = (8192, 8192) if device == "cuda" else (512, 1024)
    x = torch.randn(tokens, 16, device=device, requires_grad=True)
    weight = torch.randn(classes, 16, device=device, requires_grad=True)
    targets = torch.randint(classes, (tokens,), device=device)

    @torch.compile(mode=MODE)
    def compiled():
        logits = F.linear(x, weight)
        loss = F.cross_entropy(
            logits, targets, reduction="none" if kind == "each token" else "mean"
        )
        return loss, logits if kind == "logits too" else None

    def step():
        loss, _ = compiled()
        loss.sum().backward()
        x.grad = weight.grad = None

    limit = tokens * classes * (6 if kind == "logits too" else 2)
    with functorch_config.patch(memory_limit=limit):
        step()
    assert peak_bytes(step, device) <= limit


def test_large_logits_are_not_made_for_a_contest(records, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_TIMED_LOGITS", 75 * CLASSES)
    monkeypatch.setattr(benchmark, "race", None)
    assert_matches_eager(plain, *batch(), mode=MODE)
    assert winners(records) == ["chunked_loss"]


@wherever_kernels_run
@pytest.mark.parametrize(("width", "cap"), [(5, None), (8192 + 77, None), (300, 4.0)])
def test_the_kernel_matches_float64(device, dtype, width, cap):
    logits = (torch.randn(4, width + 3, device=device) * 3).to(dtype)[:, :width]
    logits[3, 1:4] = -torch.inf if cap is None else -100
    targets = torch.tensor([width - 1, -100, 0, 4], device=device)
    exact = logits.double().requires_grad_()
    seen = exact * 0.5 if cap is None else (exact * 0.5).tanh() * cap
    want = F.cross_entropy(seen, targets, reduction="none")
    want.sum().backward()
    losses = torch.full([4], torch.nan, device=device)
    kept = torch.full(logits.shape, torch.nan, device=device)
    chunks.cross_entropy_rows(logits, targets, losses, -100, 0.5, cap, kept=kept)
    assert torch.equal(kept.double(), exact)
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
        "embedding",
    ]


def test_under_a_budget_of_the_whole_graph(records, limited):
    with functorch_config.patch(activation_memory_budget=0.5):
        assert_matches_eager(tied, *batch(), mode=MODE)
    assert winners(records) == ["chunked_loss"]


@on_each_device
@pytest.mark.parametrize("classes", [50, 1001])
def test_bfloat16_gradients_are_as_exact_as_eagers(device, classes):
    tokens = 8000 if device == "cuda" else 250
    x = torch.randn(tokens, 32, device=device).bfloat16().requires_grad_()
    weight = (torch.randn(classes, 32, device=device) / 6).bfloat16().requires_grad_()
    targets = (torch.rand(tokens, device=device) ** 4 * classes).long()

    def gradients(x, weight):
        value = F.cross_entropy(F.linear(x, weight).float(), targets)
        return torch.autograd.grad(value, [x, weight])

    value = chunks.ChunkedLoss(
        x, weight, None, targets, rows=(), transposed=False, ignore_index=-100, is_mean=True,
        scale=1.0, cap=None, matmul_dtype=x.dtype, dtype=torch.float32,
    ).run(chunks=8)  # fmt: skip
    got, eager = torch.autograd.grad(value, [x, weight]), gradients(x, weight)
    for own, usual, exact in zip(
        got, eager, gradients(x.float(), weight.float()), strict=True
    ):
        assert (own - exact).norm() <= 1.4 * (usual - exact).norm()


def slope_of(value, x):
    return torch.autograd.grad(value, x, create_graph=True)[0]


@torch.compiler.allow_in_graph
def unseen_slope_of(value, x):
    return slope_of(value, x)


@pytest.mark.parametrize("slope", [slope_of, unseen_slope_of])
def test_second_derivatives_are_eagers(slope, records, limited):
    def penalized(x, weight, targets):
        value = tied(x, weight, targets)
        return value + 100 * slope(value, weight).square().sum()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_matches_eager(penalized, *batch(), mode=MODE)
    assert winners(records) == []


def test_a_second_derivative_from_outside_is_refused_as_in_stock(records, limited):
    x, weight, targets = batch()
    with functorch_config.patch(donated_buffer=False):
        value = torch.compile(plain, mode=MODE)(x, weight, targets)
        penalized = value + slope_of(value, x).square().sum()
    with pytest.raises(RuntimeError, match="double backward"):
        penalized.backward()
    assert winners(records) == ["chunked_loss"]


@gpu
def test_a_loss_kernel_that_does_not_build_is_dropped(records, limited, monkeypatch):
    monkeypatch.setattr(chunks, "_without_kernel", set())
    monkeypatch.setattr(chunks, "_cross_entropy_rows", None)
    assert_matches_eager(plain, *batch("cuda"), mode=MODE)
    assert winners(records) == ["chunked_loss"] and chunks._without_kernel


BAD_TARGET = """
import torch
from torch._inductor.kernel.fused.chunked_loss import cross_entropy_rows

logits = torch.zeros(2, 8, device="cuda")
cross_entropy_rows(logits, torch.tensor([-100, 8]).cuda(), logits.sum(1), -100, 1.0, None)
try:
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error)
"""


@gpu
def test_the_kernel_refuses_a_target_that_is_no_class(tmp_path):
    assert "device-side assert" in run_script(tmp_path, BAD_TARGET)


@gpu
def test_a_contrastive_loss_at_changing_batches(records):
    def contrastive(queries, documents):
        labels = torch.arange(len(queries), device="cuda")
        return F.cross_entropy((queries @ documents.T).float() / 0.05, labels)

    compiled = torch.compile(contrastive, mode=MODE)
    for size in 8192, 8208:
        pair = F.normalize(torch.randn(2, size, 256, device="cuda"), dim=2).bfloat16()
        pair = [x.clone().requires_grad_() for x in pair]
        for x in pair:
            torch._dynamo.mark_dynamic(x, 0)
        assert_matches_eager(contrastive, *pair, compiled=compiled, tol=2e-2)
    assert len(winners(records)) == 1

"""One answer to what a node writes and draws, for Dynamo's graphs and for ATen graphs."""

import pytest

import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims
from torch.fx._analysis import effects, errors
from torch.fx._analysis.values import inputs_of, storages, value_of
from torch.fx.experimental.proxy_tensor import make_fx


@torch.library.custom_op("test_effects::triton_rand_seed_", mutates_args=())
def misnamed(x: torch.Tensor) -> torch.Tensor:
    return x + 1


misnamed.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def unseen(x):
    return x + 1


def first_input_is_written(fn, **options):
    answers = []

    def backend(gm, _):
        memory = storages(value_of(inputs_of(gm)[0]))
        answers.append(bool(effects.graph_writes(gm, **options) & memory))
        return gm

    torch.compiler.reset()
    torch.compile(lambda x, y: fn(x, y), backend=backend, fullgraph=True)(
        torch.ones(2, 3), torch.ones(3)
    )
    return answers[0]


@pytest.mark.parametrize(
    ("fn", "writes"),
    [
        (lambda x, y: x[1].add_(y), True),
        (lambda x, y: x.__setitem__(0, y), True),
        (lambda x, y: torch._foreach_mul_([x.t()], 2), True),
        (lambda x, y: F.relu(x, inplace=True), True),
        (lambda x, y: unseen(x), True),
        (lambda x, y: F.relu(x).add_(y), False),
        (lambda x, y: y.copy_(x[0]), False),
        (lambda x, y: misnamed(x), False),
    ],
)
def test_a_write_is_seen_through_any_alias_and_spelling(fn, writes):
    assert first_input_is_written(lambda x, y: (x + 0, fn(x, y))) == writes


def test_a_schema_can_be_distrusted():
    assert first_input_is_written(lambda x, y: misnamed(x), trusts_schemas=False)
    assert not first_input_is_written(lambda x, y: x + y, trusts_schemas=False)


@pytest.mark.parametrize(
    ("fn", "draws"),
    [
        (torch.rand_like, True),
        (lambda x: inductor_prims.seeds(2, x.device), True),
        (lambda x: torch.cond(x.sum() > 0, torch.rand_like, torch.sin, [x]), True),
        (lambda x: F.scaled_dot_product_attention(x, x, x), False),
        (misnamed, False),
    ],
)
def test_a_draw_is_known_by_its_tag_and_arguments(fn, draws):
    gm = make_fx(lambda x: fn(x), tracing_mode="fake")(torch.ones(1, 1, 2, 8))
    assert any(map(effects.draws, gm.graph.nodes)) == draws


def test_a_slip_of_ours_is_not_taken_for_a_failure_of_other_code(monkeypatch):
    def caught(fn):
        with errors.ignoring_foreign_errors():
            fn(None)

    logged = []
    monkeypatch.setattr(
        errors.log, "warning", lambda *_, exc_info: logged.append(exc_info)
    )
    monkeypatch.setattr(
        torch._dynamo, "config", type("config", (), {"verify_compile_regions": False})
    )
    caught(lambda x: x.missing)
    assert not logged
    caught(effects.reads)
    assert [type(error) for error in logged] == [AttributeError]
    torch._dynamo.config.verify_compile_regions = True
    with pytest.raises(AttributeError):
        caught(effects.reads)

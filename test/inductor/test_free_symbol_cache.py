import copy
import inspect
from unittest import mock

import pytest
import sympy

import torch
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import get_layout_symints
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.symbol import make_symbol, SymT


s0, s1 = (make_symbol(SymT.SIZE, i, integer=True, positive=True) for i in range(2))
u0 = make_symbol(SymT.UNBACKED_INT, 0, integer=True)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def graph():
    with V.set_graph_handler(GraphLowering(torch.fx.symbolic_trace(lambda: None))):
        yield


def kernel(*inputs, constants=()):
    layout = ir.FixedLayout(CPU, torch.float32, [4])
    return ir.ExternKernel("kernel", layout, list(inputs), constants)


def size(expr):
    return ir.ShapeAsConstantBuffer(expr=expr)


def symbols(node, **options):
    return set(node.get_free_symbol_uses(**options))


def test_every_class_that_computes_an_answer_caches_it():
    classes = [
        cls
        for cls in vars(ir).values()
        if inspect.isclass(cls) and cls.__module__ == ir.__name__
    ]
    defining = [cls for cls in classes if "get_free_symbol_uses" in vars(cls)]
    uncached = {
        cls for cls in defining if not hasattr(cls.get_free_symbol_uses, "through")
    }
    # Interfaces: they raise, or return a new empty set.
    assert uncached == {ir.IRNode, ir.Operation, ir.OutputSpec}
    assert len(defining) > 20


def test_a_ladder_of_diamonds_is_computed_once_for_each_flag():
    a = b = kernel(size(s0 + u0), constants=(1,))
    for _ in range(39):
        a, b = kernel(a, b, constants=(1,)), a
    with (
        mock.patch.object(
            ir, "maybe_free_symbols", wraps=ir.maybe_free_symbols
        ) as every,
        mock.patch.object(
            ir, "maybe_free_unbacked_symbols", wraps=ir.maybe_free_unbacked_symbols
        ) as unbacked,
    ):
        assert symbols(a) == symbols(a, unbacked_only=False) == {s0, u0}
        assert (
            symbols(a, unbacked_only=True) == set(a.get_free_symbol_uses(True)) == {u0}
        )
    assert every.call_count == unbacked.call_count == 40


def test_editing_an_answer_does_not_change_the_next():
    source = kernel(size(s0))
    reader = kernel(source)
    source.get_free_symbol_uses().add(s1)
    reader.get_free_symbol_uses().clear()
    assert symbols(source) == symbols(reader) == {s0}


def test_assigning_inputs_reaches_every_reader():
    source = kernel(size(s0))
    box = ir.TensorBox.create(kernel(source))
    reader = kernel(kernel(box))
    assert symbols(reader) == {s0}
    source.inputs = [size(s1)]
    assert symbols(reader) == {s1}
    box.data.data = kernel(size(u0))
    assert symbols(reader) == {u0}


def test_editing_inputs_or_keywords_in_place_is_seen():
    node = kernel(size(s0))
    assert symbols(node) == {s0}
    node.inputs[0] = size(s1)
    assert symbols(node) == {s1}
    node.kwargs["n"] = u0
    assert symbols(node) == {s1, u0}


@pytest.mark.parametrize(
    ("field", "value"), [("size", [s1]), ("stride", [s1]), ("offset", s1)]
)
def test_a_changed_layout_keeps_its_symbols_or_drops_the_answer(field, value):
    fixed = ir.FixedLayout(CPU, torch.float32, [s0])
    assert symbols(fixed) == {s0}
    setattr(fixed, field, value)
    assert s1 in symbols(fixed)

    flexible = ir.FlexibleLayout(CPU, torch.float32, [s0])
    assert symbols(flexible) == {s0}
    with pytest.raises(AssertionError, match="free symbols"):
        setattr(flexible, field, value)
    flexible.size = [2 * s0]
    assert symbols(flexible) == {s0}


@pytest.mark.parametrize("is_symint", [False, True])
def test_a_layouts_stride_may_be_a_symint(is_symint):
    stride = ShapeEnv().create_unbacked_symint()
    symbol = stride.node.expr
    strides = [stride if is_symint else symbol, 1]
    layout = ir.FixedLayout(CPU, torch.float32, [s1, 4], strides, s0)
    for _ in range(2):
        found = get_layout_symints(ir.Buffer(name="x", layout=layout))
        assert set(found) == {s1, symbol, s0}


def test_a_copy_has_its_own_answers():
    layout = ir.FixedLayout(CPU, torch.float32, [s0])
    assert symbols(layout) == {s0}
    for other in (copy.copy(layout), copy.deepcopy(layout)):
        other.size = [s1]
        assert (symbols(other), symbols(layout)) == ({s1}, {s0})


@pytest.mark.parametrize("link", ["kernel", "box", "view"])
def test_a_chain_of_ten_thousand_nodes_does_not_overflow(link):
    first = node = kernel(size(s0))
    extend = {
        "kernel": kernel,
        "box": lambda x: kernel(ir.TensorBox.create(x)),
        "view": lambda x: ir.ExpandView(data=x, size=[sympy.Integer(4)]),
    }[link]
    for _ in range(10_000):
        node = extend(node)
    assert symbols(node) == {s0}
    first.inputs = [size(s1)]
    assert symbols(node) == {s1}

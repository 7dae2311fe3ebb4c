"""What trace reuse takes to be equal, without a compile."""

import math

import pytest

import torch
from torch._dynamo.bytecode_transformation import cleaned_instructions
from torch._dynamo.regions.reuse import heap, operations


@pytest.mark.parametrize(
    ("a", "b"),
    [(1, True), (1, 1.0), (0.0, -0.0), (math.nan, -math.nan), ((1, 2), (1, 2.0))],
)
def test_constants_that_a_program_can_tell_apart_differ(a, b):
    assert heap.same_constant(a, a) and not heap.same_constant(a, b)


def test_tensors_trace_alike_only_with_one_layout_and_need_for_gradients():
    with torch._subclasses.FakeTensorMode():
        x, same, larger = torch.empty(4, 4), torch.empty(4, 4), torch.empty(5, 4)
        others = x.t(), larger[1:], x.half(), torch.empty(4, 4, requires_grad=True)
    assert heap.tensor_metadata(x) == heap.tensor_metadata(same)
    assert heap.tensor_metadata(x) not in map(heap.tensor_metadata, others)


def test_the_instructions_of_a_usual_layer_are_known_and_a_global_write_is_not():
    def usual(self, x):
        for layer in self.layers[1:]:
            x = x + layer(x, scale=2) if self.training else x
        return x

    def writes(x):
        global last
        last = x

    def unknown(fn):
        looking = (
            x
            for x in cleaned_instructions(fn.__code__)
            if x.opname not in operations.MOVES
        )
        return [inst.opname for inst in looking if operations.kind_of(inst) is None]

    assert unknown(usual) == [] and unknown(writes) == ["STORE_GLOBAL"]

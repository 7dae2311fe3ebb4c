"""The bytes that an allocation and a library's op take."""

from unittest import mock

import pytest

import torch
from torch._inductor.memory_trace import working_memory
from torch._inductor.memory_trace.allocator import Allocator
from torch._subclasses import FakeTensorMode
from torch.testing._internal.compile_controls import on_each_device


MIB = 2**20


@pytest.mark.parametrize(
    ("allocator", "size", "least", "most"),
    [
        (Allocator(), 1, 512, 512),
        (Allocator(), 65 * MIB, 66 * MIB, 66 * MIB),
        (Allocator((4,) * 16), 65 * MIB, 80 * MIB, 81 * MIB),
        (Allocator((4, 0)), 65 * MIB, 66 * MIB, 66 * MIB),
        (Allocator((2, 0)), 5000, 6144, 6144),
        (Allocator(max_split_size=32 * MIB), 65 * MIB, 85 * MIB, 85 * MIB),
    ],
)
def test_the_allocators_rounding(allocator, size, least, most):
    assert least <= allocator.block(size) <= most


@on_each_device
def test_a_workspace_that_is_freed_counts_once(device):
    def run():
        for _ in range(5):
            torch.empty(MIB, dtype=torch.uint8, device=device)

    assert working_memory._peak_during(run, torch.device(device)) == MIB


def test_no_op_is_run_on_a_made_up_index():
    aten = torch.ops.aten
    with FakeTensorMode():
        x, index = torch.empty(8, 8), torch.empty(8, dtype=torch.int64)
    with mock.patch.object(working_memory, "_peak_of", side_effect=SystemExit):
        for op, *args in (
            (aten.index_put_.default, x, [index], x, True),
            (aten.embedding_dense_backward.default, x, index, 8, -1, False),
            (aten.index_select.default, x, 0, index),
        ):
            assert working_memory.working_bytes(op, args, {}, x.device, 256) >= 256

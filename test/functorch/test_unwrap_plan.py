from unittest import mock

import torch
from torch.testing._internal.two_tensor import TwoTensor


def test_inputs_are_unwrapped_in_order_without_being_asked_for_their_parts():
    def fn(a, plain, b):
        return (a * plain - b).a, (a / b).b

    a, b = (TwoTensor(torch.rand(4), torch.rand(4)) for _ in range(2))
    inputs = a, torch.rand(4), b
    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
    compiled(*inputs)
    with mock.patch(
        "torch._functorch._aot_autograd.subclass_utils.compute_symint_placeholders"
    ) as slow:
        torch.testing.assert_close(compiled(*inputs), fn(*inputs))
    assert not slow.called

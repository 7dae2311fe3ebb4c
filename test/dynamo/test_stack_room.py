"""A compile does not map and unmap Python's stack as it loops."""

import resource

import torch
from torch._inductor import config


def faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def most_faults_of_a_loop(depth=300):
    """At the end of a chunk, each of the thousand calls would have one."""
    before = faults()
    for _ in range(1000):
        faults()
    own = faults() - before
    return max(own, most_faults_of_a_loop(depth - 1)) if depth else own


def test_in_dynamo():
    seen = []

    def backend(gm, inputs):
        seen.append(most_faults_of_a_loop())
        return gm

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert len(seen) == 1 and seen[0] < 100


def test_in_a_backward_that_is_compiled_later():
    seen, x = [], torch.ones(2, 2, requires_grad=True)
    with config.patch(
        post_grad_custom_post_pass=lambda _: seen.append(most_faults_of_a_loop())
    ):
        result = torch.compile(lambda a, b: a @ b)(x, torch.ones(2, 2))
        assert len(seen) == 1
        result.backward(torch.ones(2, 2))
    assert len(seen) == 2 and max(seen) < 100

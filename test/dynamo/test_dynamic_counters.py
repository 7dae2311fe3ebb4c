"""A counter becomes a symbol only where that is safe and gains. Results are eager's either way."""

import copy

import pytest

import torch
from torch import nn
from torch._inductor import decisions
from torch.testing._internal.compile_controls import isolated  # noqa: F401


class Counting(nn.Module):
    def __init__(self, use, start=0):
        super().__init__()
        self.steps, self.use = start, use

    def forward(self, x):
        self.steps += 1
        return self.use(x, self.steps)


class Backend:
    """Has the mode's settings, and runs the graph without Inductor."""

    def __init__(self, cudagraphs=False):
        self.graphs, self.cudagraphs = 0, cudagraphs

    def get_compiler_config(self):
        return {"dynamic_counters": True, "triton.cudagraphs": self.cudagraphs}

    def __call__(self, gm, inputs):
        self.graphs += 1
        return gm.forward

    def run(self, model, steps=4, fullgraph=True):
        """Compare each step with eager, and return the causes on record."""
        twin, x = copy.deepcopy(model), torch.arange(8.0)
        compiled = torch._dynamo.optimize(self, nopython=fullgraph)(model)
        with decisions.collect() as records:
            for _ in range(steps):
                torch.testing.assert_close(compiled(x), twin(x))
        return {decisions.describe(record) for record in records}


def asserting(x, n):
    assert n < 100
    return x + n


SAFE = {
    "a factor": lambda x, n: x * n,
    "a mean": lambda x, n: x / n,
    "a distance": lambda x, n: n - x,
    "a mask": lambda x, n: x * (torch.arange(8) < max(n - 2, 0)),
    "positions": lambda x, n: x + torch.arange(n, n + 8),
    "a ring": lambda x, n: x + torch.full((8,), n % 3),
    "a warm-up": lambda x, n: x * min(1.0, n / 100),
    "an assertion": asserting,
}
REFUSED = {
    "a range": lambda x, n: x * (2.0 if n in range(1, 3) else 1.0),
    "a loop": lambda x, n: sum(x * i for i in range(n)) + x,
    "a key": lambda x, n: x * {1: 5}.get(n, 2),
    "a string": lambda x, n: x * len(str(n * 4)),
    "its bits": lambda x, n: x * n.bit_length(),
    "a power": lambda x, n: x * 0.9**n,
    "a rounded fraction": lambda x, n: x * round(n / 2),
    "a negative quotient": lambda x, n: x * ((n - 9) // 2),
    "a wide product": lambda x, n: x + n * 6364136223846793005 % 7,
    "a narrow tensor": lambda x, n: x.to(torch.int8) + n,
    "a flag": lambda x, n: x * (n > 2),
    "a shift": lambda x, n: x.roll(n),
}


@pytest.mark.parametrize("cudagraphs", [False, True])
@pytest.mark.parametrize("name", SAFE)
def test_a_safe_use_compiles_once(name, cudagraphs):
    backend = Backend(cudagraphs)
    assert not backend.run(Counting(SAFE[name])) and backend.graphs == 1


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_any_other_use_is_compiled_as_on_stock_torch(name, fullgraph):
    backend = Backend()
    causes = backend.run(Counting(REFUSED[name]), 3, fullgraph)
    assert backend.graphs == 3
    assert causes and all(x.startswith("the counter steps is left") for x in causes)


@pytest.mark.parametrize("use", [lambda x, n: x[n] + x, lambda x, n: x[:n].sum()])
@pytest.mark.parametrize("cudagraphs", [False, True])
def test_an_index_is_a_symbol_only_without_cuda_graphs(use, cudagraphs):
    backend = Backend(cudagraphs)
    causes = backend.run(Counting(use, start=2))
    assert backend.graphs == (4 if cudagraphs else 1)
    assert any("a CUDA graph for each value" in x for x in causes) == cudagraphs


def test_a_counter_that_leaves_its_range_is_a_constant_again():
    backend = Backend()
    assert backend.run(Counting(SAFE["a factor"], start=2**31 - 3))
    assert backend.graphs == 3


def test_a_graph_break_that_is_not_the_counters_keeps_the_symbol():
    class Breaking(Counting):
        def forward(self, x):
            self.steps += 1
            x = x * self.steps
            torch._dynamo.graph_break()
            return x.sin()

    backend = Backend()
    assert not backend.run(Breaking(None), fullgraph=False) and backend.graphs == 2


def test_counters_that_coincide_in_many_ways_compile_twice():
    class Own(nn.Module):
        def __init__(self, start, stride):
            super().__init__()
            self.steps, self.stride = start, stride

        def forward(self, x):
            self.steps += self.stride
            return x + self.steps

    backend = Backend()
    backend.run(nn.Sequential(*(Own(2, stride) for stride in (1, 1, 2, 3))), steps=6)
    assert backend.graphs == 2

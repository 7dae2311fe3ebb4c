import torch
from torch.compiler import nested_compile_region as region


def test_unused_results_of_an_inner_region_whose_caller_is_called_twice():
    inner = region(lambda x: (x.sin(), x.cos(), x.tanh()))
    outer = region(lambda x: torch.sub(*inner(x)[1:]))

    def fn(x):
        return outer(outer(x))

    x = torch.randn(8)
    torch.testing.assert_close(
        torch.compile(fn, backend="aot_eager", fullgraph=True)(x), fn(x)
    )


def test_a_region_called_from_another_region_and_then_directly():
    inner = region(lambda x: x.tanh())
    outer = region(lambda x: inner(inner(x)) * 2)

    def fn(x):
        return inner(outer(inner(outer(x))))

    x = torch.randn(8)
    torch.testing.assert_close(
        torch.compile(fn, backend="aot_eager", fullgraph=True)(x), fn(x)
    )

import torch


@torch.library.custom_op(
    "test::noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


def test_equal_calls_of_a_random_op_each_draw():
    def fn(x):
        return x * (noise(x.detach()) - noise(x.detach()))

    def results(run):
        torch.manual_seed(0)
        (y := run(x := torch.ones(8, requires_grad=True))).sum().backward()
        return y, x.grad

    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled), results(fn))

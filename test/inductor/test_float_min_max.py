import torch


def test_the_min_and_max_of_a_dynamic_fraction_are_not_truncated():
    def fn(x, step):
        rising, falling = step / 100, 1 - step / 7
        return (
            x * min(1.0, rising),
            x * max(0.1, falling),
            x * max(0.1, rising, falling),
        )

    compiled, x = torch.compile(fn, dynamic=True, fullgraph=True), torch.ones(2)
    for step in 2, 30, 200:
        torch.testing.assert_close(compiled(x, step), fn(x, step))

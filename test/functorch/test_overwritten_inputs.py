import pytest

import torch


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "part", [lambda c: c, lambda c: c[::2][0]], ids=["whole", "view"]
)
def test_backward_reads_what_an_input_held_before_forward_updated_it(backend, part):
    def fn(x, counts):
        for count in map(part, counts):
            before = count.clone()
            x = ((x * 2).sin() + count.add_(1)) * (count - before)
        return x

    def results(run):
        x, counts = (
            torch.ones(4, 64, requires_grad=True),
            [torch.zeros(4, 1), torch.zeros(4, 1)],
        )
        (y := run(x, counts)).sin().sum().backward()
        return y, x.grad, counts

    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    torch.testing.assert_close(results(compiled), results(fn))

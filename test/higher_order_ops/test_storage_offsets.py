import pytest

import torch


@torch.library.custom_op("test::halve_in_place", mutates_args=["x"])
def halve_(x: torch.Tensor) -> None:
    x.mul_(0.5)


@pytest.mark.parametrize(
    "part", [lambda x: x[1:], lambda x: x[1:3, 2:]], ids=["rows", "a corner"]
)
@pytest.mark.parametrize("writes_first", [False, True])
def test_an_op_writes_to_its_own_part_of_any_slot(part, writes_first):
    def fn(slot):
        if writes_first:
            slot[2].add_(1)
        before = slot.clone()
        halve_(part(slot))
        return before - slot

    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
    pools = [torch.arange(64.0).view(4, 4, 4) for _ in range(2)]
    for index in 2, 0, 3:
        torch.testing.assert_close(compiled(pools[0][index]), fn(pools[1][index]))
        torch.testing.assert_close(*pools)

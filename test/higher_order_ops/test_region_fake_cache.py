import copy
from types import SimpleNamespace

import torch
from torch.compiler import nested_compile_region
from torch.testing._internal.compile_controls import (
    define_op,
    isolated,  # noqa: F401
    strict_regions,  # noqa: F401
)


def fake_runs(depth):
    """Counts how often a compile runs the body, for layers whose caches have a symbol each."""

    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    runs = []
    op = define_op(halve, fake=lambda x: runs.append(1) or torch.empty_like(x))

    @nested_compile_region
    def layer(x, cache):
        cache.keys.add_(op(x))
        return x + cache.keys.cumsum(0), cache.keys.repeat(2)

    def run(x, caches):
        for cache in caches:
            x, twice = layer(x, cache)
            x = x + twice[1::2]
        return x

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for length in 3, 5, 8:
        caches = [SimpleNamespace(keys=torch.rand(length)) for _ in range(depth)]
        x, own = torch.rand(length), copy.deepcopy(caches)
        torch.testing.assert_close(compiled(x, own), run(x, caches))
        torch.testing.assert_close([*map(vars, own)], [*map(vars, caches)])
    return len(runs)


@torch.no_grad()
def test_the_runs_on_fake_tensors_do_not_grow_with_depth():
    assert 0 < fake_runs(3) == fake_runs(7)

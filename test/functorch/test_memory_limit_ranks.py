"""memory_limit under DDP and FSDP2, on two CPU ranks."""

import pytest

from torch.testing._internal.compile_controls import run_script


SCRIPT = """
import copy, pathlib, sys
import torch, torch.distributed as dist
from torch import nn
from torch._functorch._aot_autograd.memory_limit.steps import Step
from torch._inductor import decisions
from torch.testing._internal.compile_controls import peak_bytes
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LIMIT = 5 << 20

class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, x):
        return x + super().forward(x)

class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

def main(rank, way):
    store = pathlib.Path(__file__).with_name("store")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, batches = nn.Sequential(Stage(), Stage()), torch.randn(2, 1024, 32)
    control = copy.deepcopy(model)
    control(batches).square().mean().backward()
    if way == "fsdp":
        for stage in model:
            fully_shard(stage, mesh=init_device_mesh("cpu", (2,)))
        wrapped = fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    else:
        dist._DEFAULT_FIRST_BUCKET_BYTES = 130_000
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.13)
    compiled = torch.compile(wrapped, mode="regional")

    def step():
        model.zero_grad()
        compiled(batches[rank]).square().mean().backward()

    with decisions.collect() as records, torch._functorch.config.patch(memory_limit=LIMIT):
        asks, make_room = [], Step.make_room
        Step.make_room = lambda *args: (asks.append(1), make_room(*args))
        step()
        first = len(asks)
        step()
        assert 0 < first == len(asks) - first, "a run on fake tensors has asked for room"
        peak = peak_bytes(step)
    for got, want in zip(model.parameters(), control.parameters()):
        gradient = got.grad.full_tensor() if way == "fsdp" else got.grad
        torch.testing.assert_close(gradient, want.grad, rtol=1e-4, atol=1e-5)
    plans = [record for record in records if record["kind"] == "memory"]
    assert len(plans) > 1 and all(plan["peak"] <= LIMIT for plan in plans), plans
    assert any(call["budget"] is not None for plan in plans for call in plan["calls"]), plans
    # The loss and the collectives run in eager.
    assert peak <= LIMIT + 4 * batches[0].nbytes < peak_bytes(lambda: control(batches[0]).sum().backward())
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, sys.argv[1:], nprocs=2)
    print("done")
"""


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_the_limit_holds_for_the_step(way, tmp_path):
    assert run_script(tmp_path, SCRIPT, way).endswith("done")

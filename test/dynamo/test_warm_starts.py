"""PyTorch's ways of keeping a compile for another process, with regions, a rule and a tuned op."""

import pytest

from torch.testing._internal.compile_controls import run_script


SCRIPT = """
import pathlib, sys, torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning
from torch._inductor.scheduler import register_should_partition_rule

way, file = sys.argv[1], pathlib.Path(__file__).with_name("saved")
torch._dynamo.config.enable_aot_compile = way == "aot_compile"
torch._dynamo.config.caching_precompile = way == "caching_precompile"

def swish(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()

op = torch.library.custom_op("warm::swish", swish, mutates_args=())
op.register_fake(torch.empty_like)
register_custom_op_autotuning(op, [CustomOpConfig(nn.functional.silu)], include_fallback=False)
register_should_partition_rule(op, lambda x: False)

class Layer(nn.Linear):
    def forward(self, x):
        return x + torch.ops.warm.swish(x @ self.weight) * self.rate

def run(layers, x):
    for layer in layers:
        x = layer(x)
    return x

torch.set_grad_enabled(False)
layers, x = nn.ModuleList(Layer(8, 8) for _ in range(4)), torch.randn(3, 8)
for index, layer in enumerate(layers):
    layer.rate = 1 / (index + 2)
is_warm = file.exists()
if is_warm and way != "aot_compile":
    torch.compiler.load_cache_artifacts(file.read_bytes())
compiled = torch.compile(run, mode="regional", fullgraph=True)
if way == "aot_compile" and is_warm:
    compiled = torch.compiler.load_compiled_function(file.open("rb"))
elif way == "aot_compile":
    compiled = compiled.aot_compile(((layers, x), {}))
    compiled.save_compiled_function(str(file))
torch.testing.assert_close(compiled(layers, x), run(layers, x))
if way != "aot_compile" and not is_warm:
    file.write_bytes(torch.compiler.save_cache_artifacts()[0])
print(counters["compile_regions"]["reused_traces"], counters["aot_autograd"]["autograd_cache_miss"])

layers[3].rate = 2.0
try:
    torch.testing.assert_close(compiled(layers, x), run(layers, x)) if is_warm else None
except RuntimeError as error:
    assert way == "aot_compile" and "rate" in str(error)
"""


@pytest.mark.parametrize(
    "way", ["aot_compile", "caching_precompile", "save_cache_artifacts"]
)
def test_another_machine_compiles_nothing_and_notices_a_changed_layer(way, tmp_path):
    cold, warm = (
        run_script(
            tmp_path, SCRIPT, way, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / machine)
        )
        for machine in ("build", "server")
    )
    assert cold == "3 1"
    assert warm == ("3 0" if way == "save_cache_artifacts" else "0 0")

"""The manual's lines for vLLM, on vLLM's own compile stack."""

import importlib.util
import re

import pytest

from torch.testing._internal.compile_controls import run_script
from torch_tiller.series import SOURCE


MODEL = """
import pickle, sys, time
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.utils import torch_utils as names
from torch._inductor import decisions
from torch._inductor.kernel.custom_op import CustomOpConfig, register_custom_op_autotuning
from torch.testing._internal.compile_controls import define_op, partitioned_on_cpu

# This pass looks up native kernels of vLLM, which a CPU machine may not have.
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
FixFunctionalizationPass.__call__ = lambda self, graph: None

def attend(x: torch.Tensor, layer: names.LayerNameType) -> torch.Tensor:
    was_captured.append(partitions.running)
    return x.softmax(-1) * len(names._resolve_layer_name(layer))

def gate(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return x * x.sigmoid()

attention = define_op(attend, fake=lambda x, layer: torch.empty_like(x))
activation, was_captured = define_op(gate, fake=torch.empty_like), []
register_custom_op_autotuning(activation, [CustomOpConfig(lambda x: x / (1 + (-x).exp()))])

@torch.compiler.nested_compile_region
def block(x, weight, name):
    return x + activation(attention(x @ weight, names._encode_layer_name(name)))

@support_torch_compile(dynamic_arg_dims={"x": 0})
class Blocks(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(16, 16) / 4 for _ in range(3))

    def forward(self, x):
        x = x.cos()
        for depth, weight in enumerate(self.weights, 1):
            x = block(x, weight, "n" * depth)
        return x

by_inductor, settings = sys.argv[1] == "inductor", VllmConfig()
vars(settings.compilation_config).update(
    mode=CompilationMode.VLLM_COMPILE,
    backend="inductor",
    cudagraph_mode=CUDAGraphMode.NONE,
    splitting_ops=[attention._qualname],
    use_inductor_graph_partition=by_inductor,
    compile_sizes=[2],
    compile_ranges_endpoints=[64],
)
use_compile_controls(settings)
# As a spawned worker gets it.
sent, torch._dynamo.config.ops_outside_regions = pickle.dumps(settings), []
settings = pickle.loads(sent)
with (
    partitioned_on_cpu() as partitions,
    decisions.collect() as records,
    set_current_vllm_config(settings),
    set_forward_context(None, settings),
    torch.inference_mode(),
):
    model = Blocks(vllm_config=settings)
    for rows in (40, 2, 7):
        x = torch.randn(rows, 16)
        torch.testing.assert_close(model(x), model.forward(x))
assert partitions.runs and was_captured and not any(was_captured)
assert compilation_counter.num_piecewise_graphs_seen == (1 if by_inductor else 7)
assert any(record["kind"] == "region" for record in records)
print({record["winner"] for record in records if record["kind"] == "tuning"})
"""


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
@pytest.mark.parametrize("splitter", ["fx", "inductor"])
def test_attention_is_split_out_of_regions_and_ops_are_tuned(splitter, tmp_path):
    lines = re.search(
        r"(?s)```python\n(.*?)```", (SOURCE / "docs/serving.md").read_text()
    )[1]
    offline = {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_PLUGINS": "",
    }
    places = {
        "VLLM_CACHE_ROOT": str(tmp_path),
        "TORCHINDUCTOR_CUSTOM_OP_TUNING_DIR": str(tmp_path),
    }
    output = run_script(
        tmp_path, lines + MODEL, splitter, VLLM_TARGET_DEVICE="cpu", **offline, **places
    )
    assert output.endswith("{'<lambda>'}")

import subprocess
import sys

import pytest

import torch
from torch_tiller.series import SOURCE


def output_of(*args):
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_the_demo_matches_eager_and_reports_its_decisions():
    output = output_of("-m", "torch_tiller", "demo", "--layers", 2, "--tokens", 6)
    assert (
        "region LlamaDecoderLayer.forward (inference): calls 2, bodies compiled 1"
        in output
    )
    assert "stock's best" in output and "The logits match eager" in output
    if torch.cuda.is_available():
        assert (
            "us with skinny_linear" in output and "us with decode_attention" in output
        )
    else:
        assert "CUDA graphs are off" in output and "runs on NVIDIA GPUs" in output


def test_the_three_controls_match_eager_and_report_their_decisions():
    output = output_of(SOURCE / "examples/llama/demo.py", "--layers", 2, "--tokens", 6)
    assert (
        "region LlamaDecoderLayer.forward (inference): calls 2, bodies compiled 1"
        in output
    )
    assert output.count(" winner") == 2 and "The logits match eager" in output
    if torch.cuda.is_available():
        assert "3 captured, 2 outside" in output
    else:
        assert "CUDA graphs are off" in output


@pytest.mark.parametrize(
    ("example", "expected"),
    [("regions.py", "calls 4, bodies compiled 1"), ("autotuning.py", "forgets_weight")],
)
def test_the_manuals_examples_run(example, expected):
    assert expected in output_of(SOURCE / "examples" / example)


def test_the_serving_example_captures_one_graph_for_each_partition_and_batch_size():
    output = output_of(SOURCE / "examples/serving.py")
    assert ("captured 12 graphs" if torch.cuda.is_available() else "no GPU") in output

"""Puts the three controls on a transformers Llama."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from transformers import AttentionInterface
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch.compiler import (
    CustomOpConfig,
    NestedCompileBackend,
    NestedCompileRegionOptions,
    register_custom_op_autotuning,
    register_should_partition_rule,
)


@dataclass
class Step:
    """Host state that a serving engine sets before each step. A CUDA graph would freeze it."""

    position: int = 0


step = Step()


@torch.library.custom_op("demo::attention", mutates_args=("keys", "values", "out"))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    scale: float,
) -> None:
    start, end = step.position, step.position + q.shape[2]
    keys[:, :, start:end], values[:, :, start:end] = k, v
    attended = F.scaled_dot_product_attention(
        q,
        keys[:, :, :end],
        values[:, :, :end],
        is_causal=start == 0,
        scale=scale,
        enable_gqa=True,
    )
    out.copy_(attended.transpose(1, 2))


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **kwargs: Any
) -> Any:
    out = q.new_empty(q.transpose(1, 2).shape)
    attention(q, k, v, module.keys, module.values, out, kwargs["scaling"])
    return out, None


def use_attention_op(model: Any, max_tokens: int) -> None:
    AttentionInterface.register("demo", attend)
    model.config._attn_implementation = "demo"
    for layer in model.model.layers:
        module = layer.self_attn
        shape = (1, model.config.num_key_value_heads, max_tokens, module.head_dim)
        for name in ("keys", "values"):
            module.register_buffer(name, module.q_proj.weight.new_zeros(shape))


def norm_by_mean(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(
        x.dtype
    )


def norm_by_length(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True)
    return (x * torch.rsqrt(length.square() / x.shape[-1] + eps) * weight).to(x.dtype)


@torch.library.custom_op("demo::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def matmul_as_reduction(x: Tensor, weight: Tensor) -> Tensor:
    return (x.float().unsqueeze(-2) * weight.float()).sum(-1).to(x.dtype)


def matmul_split_k(x: Tensor, weight: Tensor, splits: int) -> Tensor:
    rows = x.flatten(0, -2).unflatten(1, (splits, -1)).transpose(0, 1)
    parts = torch.bmm(rows, weight.unflatten(1, (splits, -1)).permute(1, 2, 0))
    return parts.sum(0).unflatten(0, x.shape[:-1])


@torch.library.custom_op("demo::skinny_matmul", mutates_args=())
def skinny_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


rms_norm.register_fake(lambda x, weight, eps: torch.empty_like(x))
skinny_matmul.register_fake(F.linear)


class TunedNorm(LlamaRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)


class TunedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        out = skinny_matmul(input, self.weight)
        return out if self.bias is None else out + self.bias


class RegionLayer(LlamaDecoderLayer):
    forward = torch.compiler.nested_compile_region(
        LlamaDecoderLayer.forward,
        backend_options=NestedCompileRegionOptions(
            # Worth its compile time here, because one body serves every layer.
            NestedCompileBackend.INDUCTOR,
            {"coordinate_descent_tuning": True},
        ),
    )


def use_controls(model: Any) -> None:
    register_should_partition_rule(attention, reads_host_state)
    register_custom_op_autotuning(
        rms_norm, [CustomOpConfig(norm_by_mean), CustomOpConfig(norm_by_length)]
    )
    register_custom_op_autotuning(
        skinny_matmul,
        [CustomOpConfig(matmul_as_reduction), CustomOpConfig(matmul_split_k, splits=8)],
    )
    for layer in model.model.layers:
        layer.__class__ = RegionLayer
        layer.input_layernorm.__class__ = layer.post_attention_layernorm.__class__ = (
            TunedNorm
        )
        layer.mlp.down_proj.__class__ = TunedLinear


def reads_host_state(*arguments: object) -> bool:
    return True

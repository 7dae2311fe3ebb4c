"""Which requests the loop takes. It works from a list of what it understands."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from transformers import GenerationConfig, GenerationMixin
from transformers.generation.configuration_utils import GenerationMode

import torch
import torch.distributed
from torch.nn.modules import module as nn_module


CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_INPUTS = (
    "attention_mask",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    *CACHE_NAMES,
)
_FOR_OTHER_LOOPS = (
    *("assistant_model", "custom_generate", "synced_gpus", "token_healing"),
    *("disable_compile", *CACHE_NAMES),
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class NotCovered(Exception):
    """The message says why, after "because"."""


def check_arguments(model: Any, setting: Callable[[str], Any]) -> None:
    """Refuse what transformers must see before it prepares a request for a loop."""
    for name in _FOR_OTHER_LOOPS:
        if setting(name) is not None and setting(name) is not False:
            raise NotCovered(f"{name} is given")
    if (kind := setting("cache_implementation")) not in (None, "static", "hybrid"):
        raise NotCovered(f"cache_implementation is {kind!r}")
    if (setting("num_beams") or 1) > 1:
        raise NotCovered("it does not cover beam search")
    if model.config.is_encoder_decoder:
        raise NotCovered("the model has an encoder")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        if torch.distributed.get_world_size() > 1 and setting("synced_gpus") is None:
            raise NotCovered(
                "other ranks may take part. If not, pass synced_gpus=False"
            )


def check_request(
    model: Any,
    input_ids: torch.Tensor,
    config: GenerationConfig,
    inputs: Mapping[str, Any],
) -> None:
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        raise NotCovered(f"it does not cover {mode.value.replace('_', ' ')}")
    if others := [
        name for name in inputs if name not in _INPUTS and inputs[name] is not None
    ]:
        raise NotCovered(f"the model is given {', '.join(others)}")
    if not inputs.get("use_cache") or not any(name in inputs for name in CACHE_NAMES):
        raise NotCovered("the model runs without one of transformers' caches")
    for name in "attention_mask", "position_ids":
        shape = input_ids.shape if inputs.get(name) is None else inputs[name].shape
        if shape not in (input_ids.shape, (1, input_ids.shape[1])):
            raise NotCovered(f"{name} has another shape than the prompt")
    if inputs.get("position_ids") is None:
        raise NotCovered("the model takes no position_ids")
    if not input_ids.numel() or config.max_length <= input_ids.shape[1]:
        raise NotCovered("the prompt is empty, or leaves no room for a token")
    _check_model(model)
    _check_inputs_of_a_step(model, input_ids, config.max_length, inputs)


def _check_model(model: Any) -> None:
    for name in "_sample", "_prefill", "_update_model_kwargs_for_generation":
        if getattr(type(model), name) is not getattr(GenerationMixin, name):
            raise NotCovered(f"the model has its own {name}")
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("sdpa", "eager"):
        raise NotCovered(f"attention is {attention!r}, not 'sdpa' or 'eager'")
    if model.device.type not in ("cpu", "cuda") or model.training:
        raise NotCovered(
            "the model is in training, or on neither a CPU nor a CUDA device"
        )
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not quantizer.is_compileable:
        raise NotCovered("the model's quantized layers cannot be compiled")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise NotCovered("the model is spread over several devices")
    # A hook would see the padding of rows and prompts.
    hooks = [vars(nn_module)[f"_global{name}"] for name in _HOOKS]
    for module in (modules := [model]):
        state = vars(module)
        modules += (x for x in state["_modules"].values() if x is not None)
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            hooks += map(state.get, _HOOKS)
    for hook in (hook for table in hooks for hook in table.values()):
        if not getattr(hook, "__module__", "").startswith("transformers."):
            raise NotCovered("the model has forward hooks")


def _check_inputs_of_a_step(
    model: Any, input_ids: torch.Tensor, max_length: int, inputs: Mapping[str, Any]
) -> None:
    """A model may prepare its inputs itself, if it comes to the usual ones at both ends."""
    own, usual = (
        model.prepare_inputs_for_generation,
        GenerationMixin.prepare_inputs_for_generation,
    )
    if getattr(own, "__func__", None) is usual:
        return
    rows = len(input_ids)
    for length, is_first in (input_ids.shape[1], True), (max_length - 1, False):
        probe = {**inputs, "position_ids": inputs["position_ids"][:, :1]}
        probe |= {
            "attention_mask": input_ids.new_ones(rows, 1, 1, 1),
            "next_sequence_length": 1,
        }
        ids = input_ids.new_zeros(rows, length)
        got, want = (
            prepare(ids, **probe, is_first_iteration=is_first)
            for prepare in (own, usual.__get__(model))
        )
        for name in sorted({*got, *want} - {"input_ids"}):
            if got.get(name) is not want.get(name):
                raise NotCovered(f"the model prepares {name} in its own way")

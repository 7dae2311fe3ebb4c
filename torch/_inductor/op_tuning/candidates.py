"""From a registration's configs to the implementations that compete for one call."""

from __future__ import annotations

import functools
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TYPE_CHECKING

import torch
from torch._library.triton import triton_ops_to_kernels
from torch.fx._analysis.errors import report_if_internal

from .. import compat
from ..virtualized import V
from .errors import Rejected, warn
from .options import (
    checked_candidates,
    CustomOpConfig,
    label,
    Registration,
    Unsupported,
)
from .tracing import Implementation, op_body, trace
from .triton_launches import with_traceable_launches


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from .call import Call


THE_OP = "the op itself"
LEFT_OUT = "left out"


@dataclass(frozen=True)
class Candidate:
    name: str
    run: Callable[[Sequence[Any]], Any] | None  # of the call's inputs
    config_patches: Mapping[str, Any] = field(default_factory=dict)
    # If set, the op itself stands in, with these arguments, when ``run`` cannot be traced.
    op_arguments: Mapping[str, Any] | None = None
    unsupported: str | None = None  # why it does not take this call
    function: Callable[..., Any] | None = None  # as the user gave it

    def implement(self, call: Call) -> Implementation | Rejected:
        if self.unsupported:
            return Rejected(LEFT_OUT, self.unsupported)
        if self.run is not None:
            try:
                return Implementation(
                    self.name, call, trace(call, self.run), self.config_patches
                )
            except Exception as error:
                report_if_internal(error)
                if self.op_arguments is None:
                    return Rejected.because("cannot be traced", error)
        gm = call.as_graph(self.op_arguments)
        return Implementation(self.name, call, gm, self.config_patches, is_opaque=True)


def _configs_for(registration: Registration, call: Call) -> tuple[CustomOpConfig, ...]:
    configs = _given_configs(registration, call)
    # Untuned, a Triton op is inlined. That is the version to beat.
    if registration.include_fallback and call.op.name() in triton_ops_to_kernels:
        if not any(
            config.decomposition is None and not config.params for config in configs
        ):
            return *configs, CustomOpConfig()
    return configs


def _given_configs(
    registration: Registration, call: Call
) -> tuple[CustomOpConfig, ...]:
    if registration.builtin:
        with V.fake_mode:
            return tuple(registration.builtin.configs(call.arguments))
    if registration.config_generator is None:
        return registration.configs
    tensors = {
        name: value
        for name, value in call.arguments.items()
        if name in call.input_names and not isinstance(value, torch.SymInt)
    }
    with V.fake_mode:
        generated = registration.config_generator(tensors)
    configs = checked_candidates(
        generated, f"The result of {registration.name}'s config_generator"
    )
    if not configs and not compat.ALLOWS_NO_CONFIGS:
        raise ValueError(
            f"config_generator returned empty list for {registration.name} ({call.op}). "
            "Return at least one config; CustomOpConfig() stands for the op's own body."
        )
    return configs


def offered(
    registration: Registration,
    call: Call,
    stored_name: str | None = None,
    trace_body: bool = True,
) -> list[Candidate]:
    """Return the candidates for a call, or else a built-in's with the parameters in a stored name."""
    name = registration.name
    if stored_name is None:
        configs = _configs_for(registration, call)
    elif registration.builtin:
        pairs = re.findall(r"(\w+)=(True|False|\d{1,9}\b)", stored_name)
        params = {key: x == "True" if x.isalpha() else int(x) for key, x in pairs}
        configs = (registration.builtin.config(**params),)
    else:
        return []
    for argument in dict.fromkeys(key for config in configs for key in config.params):
        if call.was_passed(argument):
            warn(
                f"{name}: the caller passed {argument}, so the configs' values for it are ignored. "
                "Leave it out of the call to have it tuned."
            )
    names = unique_names(
        [label(config.decomposition, config.params) for config in configs]
    )
    candidates = []
    for candidate_name, config in zip(names, configs, strict=True):
        fn, op_arguments = config.decomposition, None
        if fn is None:
            fn = op_body(call.op, call.device) if trace_body else None
            if fn is None or config.params.keys() <= call.arguments.keys():
                op_arguments = {
                    k: v for k, v in config.params.items() if not call.was_passed(k)
                }
        run = fn and functools.partial(
            call.invoke, with_traceable_launches(fn), config.params
        )
        patches, unsupported = config.config_patches, _unsupported(config, call)
        candidates.append(
            Candidate(
                candidate_name,
                run,
                patches,
                op_arguments,
                unsupported,
                config.decomposition,
            )
        )
    return candidates


def _unsupported(config: CustomOpConfig, call: Call) -> str | None:
    if config.supports is None:
        return None
    with V.fake_mode:
        answer = call.invoke(config.supports, {}, call.inputs)
    if isinstance(answer, Unsupported):
        return answer.reason
    return None if answer else "it does not support these arguments"


def unique_names(names: Sequence[str]) -> list[str]:
    seen = Counter([THE_OP])
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return unique

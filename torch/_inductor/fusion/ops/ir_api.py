"""Tuning for authors of lowerings, who hold IR nodes rather than a registration."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, cast, TYPE_CHECKING

import torch
from torch.fx._analysis.arguments import bind

from ...cudagraph_partition import splits
from ...op_tuning.call import Call
from ...op_tuning.candidates import Candidate, THE_OP, unique_names
from ...op_tuning.options import label, Registration
from ...op_tuning.problem import Problem
from ...op_tuning.timing import launch_configs
from ...op_tuning.triton_launches import with_traceable_launches
from ...op_tuning.tuner import Decision, tune
from ...virtualized import V
from .inlining import inline


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from torch._ops import OpOverload
    from torch.fx import GraphModule


@dataclass(frozen=True)
class WinningChoice:
    """``gm`` and ``decomposition`` are None when the op itself won."""

    name: str
    gm: GraphModule | None
    decomposition: Callable[..., Any] | None
    decomposition_kwargs: Mapping[str, Any]
    config_patches: Mapping[str, Any]
    result: Any

    @property
    def layout(self) -> Any:
        return self.result.get_layout()

    def output_node(self) -> Any:
        return self.result


def tune_ir_call(
    registration: Registration,
    decompositions: Sequence[Callable[..., Any]],
    inputs: Sequence[Any],
    keywords: Sequence[Mapping[str, Any]],
    patches: Sequence[Mapping[str, Any]],
) -> WinningChoice:
    op = cast("OpOverload", registration.op)
    names = unique_names(list(map(label, decompositions, keywords)))
    arguments = _bind_to_op(op, inputs, keywords[0] if keywords else {})
    with V.fake_mode:
        call = Call(op, torch.utils._pytree.tree_map(splits.as_fake, arguments), None)
        args, kwargs = call.spread(call.arguments)
        call = Call(op, call.arguments, op(*args, **kwargs), is_from_its_lowering=True)

    def run(
        fn: Callable[..., Any], named: Mapping[str, Any], traced: Sequence[Any]
    ) -> Any:
        values = call.with_inputs(traced)
        # A symbolic keyword is an input of the trace, under the op's name for it.
        symbolic = {name: values[name] for name in named if name in call.input_names}
        tensors = [x for x in traced if isinstance(x, torch.Tensor)]
        return with_traceable_launches(fn)(*tensors, **{**named, **symbolic})

    candidates = [
        Candidate(name, functools.partial(run, fn, named), settings, function=fn)
        for name, fn, named, settings in zip(
            names, decompositions, keywords, patches, strict=True
        )
    ]
    kept_out = (
        splits.reason_for_call(op, args, kwargs) if splits.captures_graphs() else None
    )
    problem = Problem(
        registration,
        call,
        lambda _: candidates,
        in_cuda_graph=splits.is_captured(V.graph.current_node) and not kept_out,
        reads_state=splits.may_split(op),
    )
    decision = cast("Decision", tune(problem))
    decision.count_call()
    launch_configs.mark([V.graph.current_node])
    winner, start = decision.choice.implementation, len(V.graph.operations)
    result = call.with_outputs(inline(winner, call.select_inputs(arguments)))
    if kept_out:
        splits.keep_out(V.graph.operations[start:], kept_out)
    if winner.name == THE_OP:
        return WinningChoice(THE_OP, None, None, {}, {}, result)
    index = names.index(winner.name)
    return WinningChoice(
        winner.name,
        winner.gm,
        decompositions[index],
        keywords[index],
        patches[index],
        result,
    )


def _bind_to_op(
    op: OpOverload, inputs: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    """Bind the tensors in order, and those keywords that the op's schema has."""
    schema = op._schema.arguments
    given = {
        argument.name: named[argument.name]
        for argument in schema
        if argument.name in named
    }
    free = [a.name for a in schema if "Tensor" in str(a.type) and a.name not in given]
    if len(inputs) > len(free):
        raise ValueError(f"{op._schema} cannot take {len(inputs)} tensor inputs")
    return bind(op, (), given | dict(zip(free, inputs, strict=False)))

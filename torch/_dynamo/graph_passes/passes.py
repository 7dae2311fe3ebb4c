"""Our passes over Dynamo's finished graph, in their order."""

from __future__ import annotations

from functools import partial, reduce, wraps
from typing import Any, TYPE_CHECKING

from torch.fx._analysis.passes import run_passes

from .. import config
from ..regions.backend_settings import (
    backend_setting,
    backend_settings_in_force,
    is_compiled_later,
)
from ..regions.boundary import normalize_region_boundaries
from ..regions.frame import state_of
from ..regions.lifting_ops import lift_ops_out_of_regions
from .causal_masks.rewrite import use_causal_attention
from .new_leaves import restart_if_a_leaf_escapes


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.fx import GraphModule

    from ..output_graph import OutputGraph
    from ..symbolic_convert import InstructionTranslatorBase


def run_graph_passes(gm: GraphModule, tx: InstructionTranslatorBase) -> None:
    output, ops = tx.output, config.ops_outside_regions
    has_builtins = not output.export and backend_setting(output, "builtin_candidates")
    tunes = not output.export and backend_setting(output, "tune_with_gradients")
    passes = [
        (
            partial(restart_if_a_leaf_escapes, tx=tx),
            backend_setting(output, "auto_compile_regions"),
        ),
        (partial(normalize_region_boundaries, tx=tx), True),
        (partial(use_causal_attention, output=output), has_builtins),
        (partial(tune_for_training, output=output), has_builtins or tunes),
        (partial(lift_ops_out_of_regions, ops=ops), ops),
    ]
    run_passes(gm, passes)


def tune_for_training(gm: GraphModule, output: OutputGraph) -> None:
    from torch._inductor import controls
    from torch._inductor.virtualized import V

    with output.restore_global_state(), backend_settings_in_force(output):
        with V.set_fake_mode(output.fake_mode):
            # A function that is saved holds the backend's result, and nothing around it.
            may_finish = output.package is None and not is_compiled_later()
            state_of(output, _Finishes).extend(controls.before_autograd(gm, may_finish))


class _Finishes(list[Any]):
    """What a graph's results must go through, the last first. See Note [Returned logits]."""


def finishing_results(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the method by which Dynamo hands a graph to the backend."""

    @wraps(compile_graph)
    def call(output: OutputGraph, *args: Any, **kwargs: Any) -> Any:
        compiled = compile_graph(output, *args, **kwargs)
        finishes = state_of(output, _Finishes)[::-1]

        def run(*inputs: Any) -> Any:
            return reduce(
                lambda results, finish: finish(results), finishes, compiled(*inputs)
            )

        return run if finishes else compiled

    return call

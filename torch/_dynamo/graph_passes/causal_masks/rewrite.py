"""Finds attention whose mask is causal, at any depth, and changes it. See Note [Causal masks]."""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.surgery import copy_body, retarget
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule, Node
from torch.fx._analysis.effects import subgraph_inputs
from torch.fx._analysis.splicing import adopt, drop_if_unused
from torch.fx._analysis.values import attribute_of, source_line, value_of
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...source import GlobalStateSource
from ...utils import counters
from .recipes import Evaluator, Recipes, Scope, Unknown


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch._guards import Guard, Source

    from ...guards import GuardBuilder
    from ...output_graph import OutputGraph

_ARGUMENTS = (
    "query",
    "key",
    "value",
    "attn_mask",
    "dropout_p",
    "is_causal",
    "scale",
    "enable_gqa",
)


def use_causal_attention(gm: GraphModule, output: OutputGraph) -> None:
    rewriter = _Rewriter(gm, output)
    rewriter.apply(gm, *rewriter.changes(gm, {}))
    rewriter.finish()
    gm.recompile()


def _arguments(attention: Node) -> dict[str, Any]:
    return dict(zip(_ARGUMENTS, attention.args, strict=False)) | dict(attention.kwargs)


def _is_on_side_stream(device: torch.device) -> bool:
    """A CUDA graph is captured on such a stream, and PyTorch's recipe warms up on one."""
    cuda = torch.cuda
    return device.type == "cuda" and (
        cuda.current_stream(device) != cuda.default_stream(device)
    )


def _guard(
    evaluate: Evaluator, expected: list[bool], device: torch.device
) -> Callable[[dict[str, Any]], bool]:
    """Return a test of whether a frame's masks are causal where they were."""
    for_sizes = functools.lru_cache(4096)(evaluate)

    def holds(frame_locals: dict[str, Any]) -> bool:
        inputs = evaluate.inputs(frame_locals)
        if not evaluate.tensors:
            return for_sizes(*inputs) == expected
        if _is_on_side_stream(device):
            # A capture cannot compile, so it takes the graph of the latest call.
            return not any(expected) or torch.cuda.is_current_stream_capturing()
        return evaluate(*inputs) == expected

    return holds


class _Rewriter:
    def __init__(self, gm: GraphModule, output: OutputGraph) -> None:
        self.output, self.recipes = output, Recipes(gm)
        self.verdicts: dict[Node, bool] = {}
        self.guarded: dict[Node, set[Source]] = {}  # with the tensors that each reads
        self.causes: dict[tuple[str, str], None] = {}
        self.variants: dict[object, tuple[GraphModule, int]] = {}

    def changes(
        self, gm: GraphModule, scope: Scope
    ) -> tuple[list[str], dict[str, Any]]:
        """Return, by name, the attention that is causal, and the calls that get another body."""
        causal, calls = [], {}
        for node in list(gm.graph.nodes):
            if node.target is torch.nn.functional.scaled_dot_product_attention:
                causal += [node.name] * self._is_causal(node, scope)
            elif (operands := subgraph_inputs(node)) is not None:
                body = attribute_of(node.all_input_nodes[0])
                inner = {x: (y, scope) for x, y in operands.items()}
                if any(changes := self.changes(body, inner)):
                    calls[node.name] = self._variant(body, *changes)
        return causal, calls

    def apply(self, gm: GraphModule, causal: list[str], calls: dict[str, Any]) -> None:
        for node in list(gm.graph.nodes):
            if node.name in causal:
                arguments = _arguments(node) | {"attn_mask": None, "is_causal": True}
                node.args, node.kwargs = (
                    tuple(map(arguments.pop, _ARGUMENTS[:3])),
                    arguments,
                )
            elif node.name in calls:
                body, number = calls[node.name]
                if node.target is not tag_activation_checkpoint:
                    retarget(node, body, f"causal_subgraph_{number}")
                    continue
                old = node.all_input_nodes[0]
                with gm.graph.inserting_before(node):
                    node.update_arg(
                        0, gm.graph.get_attr(adopt(gm, f"causal_body_{number}", body))
                    )
                drop_if_unused(old)

    def finish(self) -> None:
        from torch._inductor import decisions

        for name, cause in self.causes:
            decisions.publish_unchanged(name, cause)
        # Tests of sizes alone have a guard of their own, which remembers its answers.
        for reads_tensors in False, True:
            if tests := [
                x for x, y in self.guarded.items() if bool(y) == reads_tensors
            ]:
                self._install_guard(tests)
        for test in filter(self.verdicts.get, self.guarded):
            self.recipes.require(test)
        self.recipes.remove_unused()

    def _install_guard(self, tests: list[Node]) -> None:
        holds: Any = _guard(
            Evaluator(tests, self.output.root_tx.f_globals),
            [self.verdicts[test] for test in tests],
            value_of(tests[0]).device,
        )

        def CAUSAL_MASKS(builder: GuardBuilder, guard: Guard) -> None:
            reason = "an attention mask is causal and was not, or the reverse"
            builder.guard_manager.root.add_epilogue_lambda_guard(holds, [reason], None)

        self.output.guards.add(GlobalStateSource().make_guard(CAUSAL_MASKS))

    def _variant(
        self, body: GraphModule, causal: list[str], calls: dict[str, Any]
    ) -> Any:
        """Calls that shared a body still share one, unless only some of their masks are causal."""
        if (key := (body, *causal, *calls.items())) not in self.variants:
            self.apply(variant := copy_body(body), causal, calls)
            variant.recompile()
            self.variants[key] = variant, len(self.variants)
        return self.variants[key]

    def _is_causal(self, attention: Node, scope: Scope) -> bool:
        arguments = _arguments(attention)
        if not isinstance(mask := arguments.get("attn_mask"), Node) or arguments.get(
            "is_causal"
        ):
            return False
        tensors = [value_of(arguments[name]) for name in _ARGUMENTS[:4]]
        query, key, _, example = tensors
        lengths = key.shape[-2], *example.shape[-2:]
        if statically_known_true(query.shape[-2] == 1):
            return False  # one token has no future to hide
        try:
            if not statically_known_true(sym_eq(lengths, (query.shape[-2],) * 3)):
                raise Unknown("it is not square, with a row for each query")
            test, hides_future = self.recipes.tests_of(mask, scope)
            if test not in self.verdicts:
                self._judge(test, hides_future, any(x.requires_grad for x in tensors))
            if not self.verdicts[test]:
                raise Unknown("it is not causal")
        except Unknown as cause:
            name = f"the mask of attention at {source_line(attention) or attention}"
            self.causes[name, str(cause)] = None
            return False
        counters["compile_regions"]["causal_masks"] += 1
        return True

    def _judge(self, test: Node, hides_future: Node, trains: bool) -> None:
        frame = self.output.root_tx
        evaluate = Evaluator([test, hides_future], frame.f_globals)
        if evaluate.sources and not trains:
            raise Unknown("only a training step can afford a guard on its values")
        if evaluate.sources and self.output.package is not None:
            raise Unknown("its guard cannot be saved with a precompiled function")
        # Each mask then adds one graph, and not one for each state of the others.
        for other, tensors in self.guarded.items():
            if tensors and tensors != evaluate.tensors and not self.verdicts[other]:
                raise Unknown("an earlier mask, from other inputs, is not causal")
        if evaluate.tensors and _is_on_side_stream(value_of(test).device):
            self.verdicts[test], self.guarded[test] = False, evaluate.tensors
            raise Unknown(
                "a side stream may be captured, and replayed with other masks"
            )
        self.verdicts[test], is_close = evaluate.at_compile_time(frame.f_locals)
        # An encoder's mask is not worth a guard, and a masked graph is right for any mask.
        if is_close and evaluate.sources:
            self.guarded[test] = evaluate.tensors

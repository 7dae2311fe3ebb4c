"""Finds attention whose mask is causal, at any depth, and changes it. See Note [Causal masks]."""

from __future__ import annotations

import contextlib
from typing import Any, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.graphs import attribute_of, inputs_of, value_of
from torch._higher_order_ops.regions.surgery import (
    adopt,
    copy_body,
    drop_if_unused,
    retarget,
)
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..backend_settings import backend_setting
from ..source import GlobalStateSource
from ..utils import counters
from .recipes import Evaluator, Recipes, Scope, Unknown


if TYPE_CHECKING:
    from torch._guards import Guard

    from ..guards import GuardBuilder
    from ..output_graph import OutputGraph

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
    if backend_setting(output, "builtin_candidates") and not output.export:
        rewriter = _Rewriter(gm, output)
        rewriter.apply(gm, *rewriter.changes(gm, {}))
        rewriter.finish()
        gm.recompile()


def _arguments(attention: Node) -> dict[str, Any]:
    return dict(zip(_ARGUMENTS, attention.args, strict=False)) | dict(attention.kwargs)


def _operands(call: Node) -> tuple[Any, ...] | None:
    """Return the operands of a call whose subgraph gets them as they are."""
    if call.target is torch.ops.higher_order.invoke_subgraph:
        return call.args[2:]
    return call.args[1:] if call.target is tag_activation_checkpoint else None


class _Rewriter:
    def __init__(self, gm: GraphModule, output: OutputGraph) -> None:
        self.output, self.recipes = output, Recipes(gm)
        self.verdicts: dict[Node, bool] = {}
        self.guarded: list[Node] = []
        self.variants: dict[object, tuple[GraphModule, int]] = {}

    def changes(
        self, gm: GraphModule, scope: Scope
    ) -> tuple[list[str], dict[str, Any]]:
        """Return, by name, the attention that is causal, and the calls that get another body."""
        causal, calls = [], {}
        for node in list(gm.graph.nodes):
            if node.target is torch.nn.functional.scaled_dot_product_attention:
                causal += [node.name] * self._is_causal(_arguments(node), scope)
            elif (operands := _operands(node)) is not None:
                body = attribute_of(node.all_input_nodes[0])
                inner = {
                    x: (y, scope)
                    for x, y in zip(inputs_of(body), operands, strict=True)
                }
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
        if self.guarded:
            evaluate = Evaluator(self.guarded, self.output.root_tx.f_globals)
            expected = [self.verdicts[test] for test in self.guarded]

            def CAUSAL_MASKS(builder: GuardBuilder, guard: Guard) -> None:
                reason = "an attention mask is causal and was not, or the reverse"

                def holds(frame_locals: dict[str, Any]) -> bool:
                    return evaluate(frame_locals) == expected

                builder.guard_manager.root.add_epilogue_lambda_guard(
                    holds,  # type: ignore[arg-type]
                    [reason],
                    None,
                )

            self.output.guards.add(GlobalStateSource().make_guard(CAUSAL_MASKS))
        for test in filter(self.verdicts.get, self.guarded):
            self.recipes.require(test)
        self.recipes.remove_unused()

    def _variant(
        self, body: GraphModule, causal: list[str], calls: dict[str, Any]
    ) -> Any:
        """Calls that shared a body still share one, unless only some of their masks are causal."""
        if (key := (body, *causal, *calls.items())) not in self.variants:
            self.apply(variant := copy_body(body), causal, calls)
            variant.recompile()
            self.variants[key] = variant, len(self.variants)
        return self.variants[key]

    def _is_causal(self, arguments: dict[str, Any], scope: Scope) -> bool:
        if not isinstance(mask := arguments.get("attn_mask"), Node) or arguments.get(
            "is_causal"
        ):
            return False
        tensors = [value_of(arguments[name]) for name in _ARGUMENTS[:4]]
        query, key, _, example = tensors
        lengths = key.shape[-2], *example.shape[-2:]
        if not statically_known_true(sym_eq(lengths, (query.shape[-2],) * 3)):
            return False
        with contextlib.suppress(Unknown):
            tests = self.recipes.tests_of(mask, scope)
            is_causal = self._verdict(
                *tests, trains=any(x.requires_grad for x in tensors)
            )
            counters["compile_regions"]["causal_masks"] += is_causal
            return is_causal
        return False

    def _verdict(self, test: Node, hides_future: Node, trains: bool) -> bool:
        if test not in self.verdicts:
            frame = self.output.root_tx
            evaluate = Evaluator([test, hides_future], frame.f_globals)
            # A guard of this kind cannot be saved with a precompiled function.
            if evaluate.sources and not (trains and self.output.package is None):
                return False
            self.verdicts[test], is_close = evaluate.at_compile_time(frame.f_locals)
            # An encoder's mask is not worth a guard, and a masked graph is right for any mask.
            self.guarded += [test] * (is_close and bool(evaluate.sources))
        return self.verdicts[test]

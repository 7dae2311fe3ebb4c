"""Finds attention whose mask hides later positions, at any depth, and changes it. See Note [Causal masks]."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._higher_order_ops.regions.info import region_info
from torch._higher_order_ops.regions.surgery import copy_body, retarget
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule, Node
from torch.fx._analysis.effects import subgraph_inputs
from torch.fx._analysis.splicing import adopt, drop_if_unused
from torch.fx._analysis.values import (
    attribute_of,
    inputs_of,
    nodes_in,
    owner_of,
    source_line,
    value_of,
)
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_map_only

from ...source import GlobalStateSource
from ...utils import counters
from . import flex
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
_CAUSAL = "causal"


class _NewBody(NamedTuple):
    body: GraphModule
    number: int
    dropped: frozenset[int]  # the old body's inputs that it lacks, counted from the end
    added: tuple[Node, ...]


# By the name of a node. The nodes in it are those of the outermost graph.
_Changes = dict[str, str | flex.BlockMask | _NewBody]


def use_causal_attention(gm: GraphModule, output: OutputGraph) -> None:
    rewriter = _Rewriter(gm, output)
    _apply(gm, rewriter.changes(gm, {}, None))
    rewriter.finish()
    gm.recompile()


def _arguments(attention: Node) -> dict[str, Any]:
    return dict(zip(_ARGUMENTS, attention.args, strict=False)) | dict(attention.kwargs)


def _apply(gm: GraphModule, changes: _Changes) -> None:
    for node in [x for x in gm.graph.nodes if x.name in changes]:
        before = node.all_input_nodes
        if isinstance(change := changes[node.name], _NewBody):
            _call(node, change)
        else:
            _change_mask(node, change)
            _keep_layout(node)
        _erase_unused_masks(before)


def _change_mask(attention: Node, mask: str | flex.BlockMask) -> None:
    arguments = _arguments(attention)
    if isinstance(mask, flex.BlockMask):
        flex.replace(attention, arguments, mask)
        return
    attention.args = tuple(map(arguments.pop, _ARGUMENTS[:3]))
    attention.kwargs = arguments | {"attn_mask": None, "is_causal": True}


def _keep_layout(attention: Node) -> None:
    """Another kernel may order its result's dimensions otherwise, and a view of it would fail."""
    value, users, last = value_of(attention), [*attention.users], attention
    order = value.dim_order()
    back = [order.index(dim) for dim in range(value.ndim)]
    for method, *args in ("permute", order), ("contiguous",), ("permute", back):
        with attention.graph.inserting_after(last):
            last = attention.graph.call_method(method, (last, *args))
        last.meta["example_value"] = value = getattr(value, method)(*args)
    for user in users:
        user.replace_input_with(attention, last)


def _call(node: Node, new: _NewBody) -> None:
    kept = [x for i, x in enumerate(node.args, -len(node.args)) if i not in new.dropped]
    node.args = *kept, *new.added
    if node.target is not tag_activation_checkpoint:
        retarget(node, new.body, f"causal_subgraph_{new.number}")
        return
    old = node.all_input_nodes[0]
    name = adopt(owner_of(node), f"causal_body_{new.number}", new.body)
    with node.graph.inserting_before(node):
        node.update_arg(0, node.graph.get_attr(name))
    drop_if_unused(old)


def _erase_unused_masks(nodes: list[Node]) -> None:
    """Erase what only served a mask. Its recipe has shown it to be pure."""
    for node in nodes:
        if node.op.startswith("call") and not (node.users or node._erased):
            if torch.is_tensor(value_of(node)):
                inputs = node.all_input_nodes
                node.graph.erase_node(node)
                _erase_unused_masks(inputs)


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
        self.hide_future: set[Node] = set()
        self.causes: dict[tuple[str, str], None] = {}
        self.variants: dict[object, _NewBody] = {}

    def changes(
        self, gm: GraphModule, scope: Scope, outermost: Node | None
    ) -> _Changes:
        """``outermost`` is the call that leads to this graph."""
        found: _Changes = {}
        for node in list(gm.graph.nodes):
            if node.target is torch.nn.functional.scaled_dot_product_attention:
                try:
                    found[node.name] = self._new_mask(node, scope, outermost or node)
                except Unknown as cause:
                    name = f"the mask of attention at {source_line(node) or node}"
                    self.causes[name, str(cause)] = None
            elif (operands := subgraph_inputs(node)) is not None:
                body = attribute_of(node.all_input_nodes[0])
                inner = {x: (y, scope) for x, y in operands.items()}
                if changes := self.changes(body, inner, outermost or node):
                    found[node.name] = self._variant(body, changes)
        return {name: change for name, change in found.items() if change}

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

    def _variant(self, body: GraphModule, changes: _Changes) -> _NewBody:
        """Calls that shared a body still share one, unless their masks are of other kinds."""
        nodes = [*dict.fromkeys(nodes_in(changes))]
        kinds = tree_map_only(
            Node, lambda x: (nodes.index(x), str(value_of(x))), changes
        )
        if (key := (body, *kinds.items())) not in self.variants:
            variant, inputs = copy_body(body), dict[Node, Node]()
            old = inputs_of(variant)
            masks = [x for x in old if x.users and torch.is_tensor(value_of(x))]
            for node in nodes:
                with variant.graph.inserting_after(inputs_of(variant)[-1]):
                    inputs[node] = variant.graph.placeholder(f"mask_{len(inputs)}")
                inputs[node].meta["example_value"] = value_of(node)
            _apply(variant, tree_map_only(Node, inputs.get, changes))
            # The caller would build a mask that it passes. Written inputs are known by position.
            unused = [
                x for x in masks if not (x.users or region_info(body).mutated_inputs)
            ]
            for node in unused:
                variant.graph.erase_node(node)
            variant.recompile()
            dropped = frozenset(old.index(x) - len(old) for x in unused)
            self.variants[key] = _NewBody(variant, len(self.variants), dropped, ())
        return self.variants[key]._replace(added=(*nodes,))

    def _new_mask(self, attention: Node, scope: Scope, outermost: Node) -> Any:
        arguments = _arguments(attention)
        if not isinstance(mask := arguments.get("attn_mask"), Node) or arguments.get(
            "is_causal"
        ):
            return None
        tensors = [value_of(arguments[name]) for name in _ARGUMENTS[:4]]
        query, key, _, example = tensors
        lengths = key.shape[-2], *example.shape[-2:]
        if statically_known_true(query.shape[-2] == 1):
            return None  # one token has no future to hide
        if not statically_known_true(sym_eq(lengths, (query.shape[-2],) * 3)):
            raise Unknown("it is not square, with a row for each query")
        trains = any(x.requires_grad for x in tensors)
        test, hides_future = self.recipes.tests_of(
            own := self.recipes.repeat(mask, scope)
        )
        if test not in self.verdicts:
            self._judge(test, hides_future, trains)
        if self.verdicts[test]:
            counters["compile_regions"]["causal_masks"] += 1
            return _CAUSAL
        if not (trains and test in self.hide_future):
            raise Unknown("it is not causal")
        try:
            flex.check_supported(attention, arguments, self.recipes.gm)
            sees_all = flex.empty_rows_see_all(attention, arguments)
            blocks = flex.block_mask_for(own, self.recipes, sees_all)
            self.recipes.move_before(outermost, blocks.nodes)
        except Unknown as cause:
            raise Unknown(f"it is not causal, and {cause}") from None
        counters["compile_regions"]["block_masks"] += 1
        return blocks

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
        if is_close:
            self.hide_future.add(test)
        # An encoder's mask is not worth a guard, and a masked graph is right for any mask.
        if is_close and evaluate.sources:
            self.guarded[test] = evaluate.tensors

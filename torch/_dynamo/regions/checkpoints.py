"""Makes a checkpoint around a region's call reach the ops inside.

A checkpoint tags the nodes of its own graph for recomputation, and to it a call is one node. So
``checkpoint(block)`` becomes ``checkpoint(region(checkpoint(body)))``. The region's partitioner
then sees the tags, a selective policy sees the ops, and PyTorch replays the random ones.
"""

from __future__ import annotations

import operator

import torch
from torch._higher_order_ops.regions.graphs import calls_in, identifier_of
from torch._higher_order_ops.regions.info import region_info, update_info
from torch._higher_order_ops.regions.surgery import copy_body, retarget
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import Graph, GraphModule, Node
from torch.fx._analysis.values import attribute_of, inputs_of, outputs_of, value_of

from .trial_runs import needs_gradient


# Where Dynamo keeps the function that makes a selective checkpoint's contexts.
_POLICY = "_checkpoint_context_fn"


def repeat_checkpoints_inside(gm: GraphModule) -> None:
    _Rewriter().visit(gm)


class _Rewriter:
    def __init__(self) -> None:
        self._visited: set[GraphModule] = set()
        # By what they were made from. Each comes with its identifier.
        self._checkpointed: dict[object, tuple[GraphModule, str]] = {}

    def visit(self, gm: GraphModule) -> None:
        """Rewrite the graph's checkpoints, and then those of its subgraphs, new ones included."""
        self._visited.add(gm)
        for node in gm.graph.find_nodes(
            op="call_function", target=tag_activation_checkpoint
        ):
            self._rewrite(attribute_of(node.all_input_nodes[0]))
        for node in gm.graph.find_nodes(op="get_attr"):
            child = attribute_of(node)
            if isinstance(child, GraphModule) and child not in self._visited:
                self.visit(child)

    def _rewrite(self, checkpointed: GraphModule) -> None:
        policy = checkpointed.meta.get(_POLICY)
        calls = [(call, body) for call, body in calls_in(checkpointed) if _trains(body)]
        for call, body in calls:
            if any(body is made for made, _ in self._checkpointed.values()):
                continue  # two checkpoints share this graph
            is_returned = any(
                u.op == "output" for result in call.users for u in result.users
            )
            recomputed = policy is None and _feeds_more_work(call) and not is_returned
            key = body, _policy_key(policy), recomputed
            if key not in self._checkpointed:
                identifier = (
                    f"{identifier_of(call)}_checkpointed_{len(self._checkpointed)}"
                )
                self._checkpointed[key] = _under_checkpoint(body, policy), identifier
                update_info(self._checkpointed[key][0], recomputed_by_caller=recomputed)
            retarget(call, *self._checkpointed[key])
        if calls:
            checkpointed.recompile()


def _policy_key(policy: object) -> object:
    """Return a key that is equal for the partials that each layer makes of one policy."""
    if (
        hasattr(policy, "func")
        and hasattr(policy, "args")
        and hasattr(policy, "keywords")
    ):
        arguments = *policy.args, *policy.keywords, *policy.keywords.values()
        return policy.func, *map(_policy_key, arguments)
    return (
        tuple(map(_policy_key, policy))
        if isinstance(policy, (list, tuple))
        else id(policy)
    )


def _trains(body: GraphModule) -> bool:
    state = region_info(body).state
    needs_one = any(needs_gradient(value_of(node)) for node in inputs_of(body))
    return state is not None and state.grad_enabled and needs_one


def _feeds_more_work(node: Node) -> bool:
    """Return whether an op in the same checkpoint may need the node's results for its backward."""
    keeps_nothing = operator.getitem, operator.add, operator.iadd, torch.add
    return any(
        user.op != "output"
        and (user.target not in keeps_nothing or _feeds_more_work(user))
        for user in node.users
    )


def _under_checkpoint(body: GraphModule, policy: object) -> GraphModule:
    """Return a body with the same signature, which runs a copy of this one under a checkpoint."""
    inner, graph = copy_body(body), Graph()
    inner.meta = {} if policy is None else {_POLICY: policy}
    inputs = [graph.node_copy(node) for node in inputs_of(body)]
    arguments = graph.get_attr("checkpointed"), *inputs
    results = graph.call_function(
        tag_activation_checkpoint, arguments, {"use_reentrant": False}
    )
    results.meta["example_value"] = tuple(map(value_of, outputs_of(body)))
    outputs = []
    for index, value in enumerate(results.meta["example_value"]):
        outputs.append(graph.call_function(operator.getitem, (results, index)))
        outputs[-1].meta["example_value"] = value
    graph.output(tuple(outputs))
    outer = GraphModule({"checkpointed": inner}, graph)
    outer.meta.update(body.meta)
    return outer

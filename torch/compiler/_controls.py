"""Names of ``torch.compiler`` that live in Inductor, which is slow to import."""

import importlib
from typing import Any


_HOMES = {
    "CustomOpConfig": "torch._inductor.kernel.custom_op",
    "MemoryLimitError": "torch._functorch._aot_autograd.memory_limit.limit",
    "NoValidCandidate": "torch._inductor.op_tuning.errors",
    "PartitionRuleError": "torch._inductor.cudagraph_partition.rules",
    "RegionInlinedWarning": "torch._dynamo.regions.inlining",
    "ResultNotStored": "torch._inductor.op_tuning.errors",
    "TuningWarning": "torch._inductor.op_tuning.errors",
    "NestedCompileBackend": "torch._higher_order_ops.invoke_subgraph",
    "Unsupported": "torch._inductor.kernel.custom_op",
    "register_custom_op_autotuning": "torch._inductor.kernel.custom_op",
    "register_pattern_autotuning": "torch._inductor.kernel.custom_op",
    "register_should_partition_rule": "torch._inductor.scheduler",
}


def load_on_first_use(name: str) -> Any:
    """Serve as the ``__getattr__`` of ``torch.compiler``."""
    if name not in _HOMES:
        raise AttributeError(f"module 'torch.compiler' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)

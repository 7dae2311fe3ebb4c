"""Has Inductor generate a GPU's Triton code for tensors on the CPU, in tests without a GPU."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, TYPE_CHECKING
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import torch
from torch._dynamo.device_interface import CpuInterface
from torch._inductor import config, ir, lowering
from torch._inductor.choices import InductorChoices
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.scheduler import BaseSchedulerNode


if TYPE_CHECKING:
    from collections.abc import Iterator


@contextlib.contextmanager
def triton_on_cpu(capability: int = 90) -> Iterator[list[CachingAutotuner]]:
    """Yield a list that gets each launched kernel. Only Triton's interpreter runs them."""
    launches = []

    def launch(kernel: Any, *args: Any, **_: Any) -> None:
        launches.append(kernel)
        if triton.knobs.runtime.interpret:
            _interpret(kernel, args)

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32))
    heuristics = InductorChoices.get_config_heuristics
    # This lowering has a branch for the CPU, which generates C++.
    flex = inspect.unwrap(lowering.lowerings[torch.ops.higher_order.flex_attention])
    constants = tuple(None if x == "cpu" else x for x in flex.__code__.co_consts)
    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (triton.runtime.driver, "_active", driver),
            (torch.cuda, "get_device_capability", lambda *_: divmod(capability, 10)),
            (CpuInterface, "raise_if_triton_unavailable", mock.Mock()),
            (triton_helpers, "set_driver_to_cpu", mock.Mock()),
            (CachingAutotuner, "precompile", mock.Mock()),
            (CachingAutotuner, "run", launch),
            (GraphLowering, "is_unspec_arg", lambda *_: False),
            # With these, loops are merged after fusion, as a GPU's are.
            (ir, "is_gpu", lambda _: True),
            (BaseSchedulerNode, "is_gpu", lambda _: True),
            (
                InductorChoices,
                "get_config_heuristics",
                lambda x, _: heuristics(x, "cuda"),
            ),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.callback(setattr, flex, "__code__", flex.__code__)
        flex.__code__ = flex.__code__.replace(co_consts=constants)
        # No cache may keep this code, since its key does not show these changes.
        settings = {
            "cpu_backend": "triton",
            "fx_graph_cache": False,
            "compile_threads": 1,
        }
        with (
            config.patch(settings),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            yield launches


def _interpret(kernel: Any, args: Any) -> None:
    from triton.runtime import interpreter

    blocks = dict(kernel.configs[-1].kwargs)
    if "XBLOCK" in blocks and "YBLOCK" not in blocks:  # each program costs milliseconds
        reduced = min(kernel.size_hints.get("r0_", 1), 4096)
        blocks["XBLOCK"] = min(kernel.size_hints["x"], 4096, 2**18 // reduced)
        blocks |= {"R0_BLOCK": reduced} if "R0_BLOCK" in blocks else {}
    args, grid = kernel._interpret_args_grid(args, triton.Config(blocks))

    # Triton 3.6 takes int() of an array for the bounds of a loop, which NumPy 2.4 refuses.
    def patch_tensor(
        tensor: Any, scope: Any, own: Any = interpreter._patch_lang_tensor
    ) -> None:
        own(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: x.handle.data.item())

    with mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor):
        kernel.fn[grid](*args, **blocks)

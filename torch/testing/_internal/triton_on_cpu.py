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
def replacing_constant(function: Any, old: object, new: object) -> Iterator[None]:
    """Change a literal in one of PyTorch's functions, such as the device that a branch is for."""
    code = (function := inspect.unwrap(function)).__code__
    if old not in code.co_consts:
        raise AssertionError(f"{function.__name__} has no constant {old!r}")
    constants = tuple(new if x == old else x for x in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)
    try:
        yield
    finally:
        function.__code__ = code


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
        # This lowering has a branch for the CPU, which generates C++.
        flex = lowering.lowerings[torch.ops.higher_order.flex_attention]
        stack.enter_context(replacing_constant(flex, "cpu", None))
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

"""Custom-op autotuning: time an op's implementations, and fuse the fastest correct one in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TYPE_CHECKING

from torch._inductor import compat
from torch._inductor.fusion.ops import registry
from torch._inductor.op_tuning.check.comparison import Accuracy, Checker
from torch._inductor.op_tuning.options import (
    checked_candidates,
    CustomOpConfig,
    DEFAULT_RANGE_UPPER_BOUND,  # noqa: F401
    Dispatch,
    InputGenerator,
    Registration,
    Unsupported,
)
from torch._inductor.select_algorithm import ExternKernelChoice
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload


if TYPE_CHECKING:
    import torch
    from torch._inductor.fusion.registry import PatternHandle

__all__ = [
    "CustomOpConfig",
    "Unsupported",
    "autotune_custom_op",
    "register_custom_op_autotuning",
    "register_pattern_autotuning",
]


def register_custom_op_autotuning(
    custom_op: CustomOpDef | OpOverload,
    configs: Sequence[CustomOpConfig] | None = None,
    config_generator: Callable[[dict[str, torch.Tensor]], Sequence[CustomOpConfig]]
    | None = None,
    name: str | None = None,
    input_gen_fns: Mapping[str, InputGenerator] | None = None,
    dispatch_on: dict[str, Any] | None = None,
    split_points: Sequence[int] | None = None,
    min_speedup_threshold: float = 1.0,
    benchmark_with_cudagraphs: bool = False,
    include_fallback: bool = True,
    *,
    check: bool | Checker = True,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Make Inductor replace each call of an op with its fastest correct candidate.

    Registering an op again replaces its candidates, for graphs compiled from then on.

    Args:
        custom_op: a ``torch.library.custom_op``, or an operator overload.
        configs: the candidates.
        config_generator: instead of ``configs``, makes them from ``{name: fake tensor}``.
        name: for logs and tables. The default is the op's name with ``_autotuned``.
        input_gen_fns: for each named argument, makes values shaped like the tensor it is given.
        dispatch_on: ``{"tensor_name": ..., "dim": ...}``, a dynamic size to tune by range. An
            optional ``"range_upper_bound"`` is the size at which the last range is timed.
        split_points: the largest size of each range but the last.
        min_speedup_threshold: how many times faster than the op itself a candidate must be.
        benchmark_with_cudagraphs: time by CUDA-graph replay even if Inductor captures no graph.
        include_fallback: whether the op itself competes.
        check: False trusts the candidates. A function ``(actual, expected)`` judges each output
            and mutated tensor; it rejects by returning False or raising.
        rtol: for the built-in check, as in ``torch.allclose``. The default suits the dtype.
        atol: likewise.

    Example::

        @torch.library.custom_op("mylib::matmul", mutates_args=())
        def matmul(a: Tensor, b: Tensor) -> Tensor:
            return a @ b

        matmul.register_fake(lambda a, b: a @ b)

        def split_k(a, b, splits):
            a, b = a.unflatten(1, (splits, -1)), b.unflatten(0, (splits, -1))
            return torch.bmm(a.transpose(0, 1), b).sum(0)

        register_custom_op_autotuning(matmul, [CustomOpConfig(split_k, splits=n) for n in (4, 16)])
    """
    op = _overload(custom_op)
    candidates = _checked_configs(configs, config_generator)
    registry.register(
        Registration(
            op,
            f"{op._name}_autotuned" if name is None else name,
            candidates,
            config_generator,
            _checked_generators(input_gen_fns),
            Dispatch.parse(dispatch_on, split_points),
            float(min_speedup_threshold),
            benchmark_with_cudagraphs,
            include_fallback,
            Accuracy(check, rtol, atol),
        )
    )


def register_pattern_autotuning(
    pattern: Callable[..., Any],
    example_inputs: Sequence[Any] | None = None,
    configs: Sequence[CustomOpConfig] | None = None,
    config_generator: Callable[[dict[str, torch.Tensor]], Sequence[CustomOpConfig]]
    | None = None,
    name: str | None = None,
    input_gen_fns: Mapping[str, InputGenerator] | None = None,
    dispatch_on: dict[str, Any] | None = None,
    split_points: Sequence[int] | None = None,
    min_speedup_threshold: float = 1.0,
    benchmark_with_cudagraphs: bool = False,
    include_fallback: bool = True,
    *,
    check: bool | Checker = True,
    rtol: float | None = None,
    atol: float | None = None,
) -> PatternHandle:
    """Make Inductor tune all code that computes what ``pattern`` does, like an op.

    The matched code always competes. The other arguments are those of
    :func:`register_custom_op_autotuning`.

    Args:
        pattern: a function of tensors and numbers. It may write to its arguments.
        example_inputs: arguments on which the function can be traced. It matches at other sizes,
            ranks and dtypes too, and with other values for the numbers among them.

    Returns:
        A handle with ``remove()``, which is also a context manager.

    Example::

        def gated(x, gate, up):
            return F.silu(F.linear(x, gate)) * F.linear(x, up)

        def one_matmul(x, gate, up):
            a, b = F.linear(x, torch.cat([gate, up])).chunk(2, -1)
            return F.silu(a) * b

        examples = torch.randn(5, 8), torch.randn(6, 8), torch.randn(6, 8)
        with register_pattern_autotuning(gated, examples, [CustomOpConfig(one_matmul)]):
            torch.compile(model)(x)
    """
    from torch._inductor.fusion import registry as patterns
    from torch._inductor.fusion.traced import TracedPattern

    candidates = _checked_configs(configs, config_generator)
    if any(candidate.decomposition is None for candidate in candidates):
        raise ValueError(
            "A pattern's configs each need a function. The matched code competes anyway."
        )
    if not include_fallback:
        raise ValueError(
            "The code that a pattern matches always competes. Drop include_fallback."
        )
    if not callable(pattern):
        raise TypeError(f"pattern must be a function, got {type(pattern)}")
    if not isinstance(example_inputs, (list, tuple)):
        raise TypeError(
            "example_inputs must be a tuple of arguments for the pattern, such as (x,), "
            f"got {type(example_inputs)}"
        )
    traced = TracedPattern(pattern, example_inputs)
    options = Registration(
        None,
        f"{traced.name}_autotuned" if name is None else name,
        candidates,
        config_generator,
        _checked_generators(input_gen_fns),
        Dispatch.parse(dispatch_on, split_points),
        float(min_speedup_threshold),
        benchmark_with_cudagraphs,
        accuracy=Accuracy(check, rtol, atol),
    )
    return patterns.register(traced, options)


def autotune_custom_op(
    name: str,
    decompositions: Sequence[Callable[..., Any]],
    inputs: Sequence[Any],
    non_tensor_args: Sequence[Mapping[str, Any]],
    op_overload: CustomOpDef | OpOverload,
    user_input_gen_fns: Mapping[str, InputGenerator] | None = None,
    config_patches_list: Sequence[Mapping[str, Any]] | bool | None = None,
    min_speedup_threshold: float = 1.0,
    benchmark_with_cudagraphs: bool = False,
    include_fallback: bool = True,
    *,
    return_choice: bool = compat.ALWAYS_RETURNS_CHOICE,
) -> Any:
    """Tune and inline one call, from inside a lowering.

    Args:
        name: for logs and tables.
        decompositions: each is called as ``fn(*inputs, **its_non_tensor_args)``.
        inputs: the IR nodes of the op's tensor arguments, in order.
        non_tensor_args: keywords for each decomposition. The op itself gets the first one's.
        op_overload: the op, against which the decompositions are checked.
        user_input_gen_fns: as ``input_gen_fns`` of :func:`register_custom_op_autotuning`.
        config_patches_list: Inductor settings for each decomposition.

    Returns:
        The result's IR, or with ``return_choice`` a pair of that and the winning choice.
    """
    if isinstance(config_patches_list, bool):
        # This is the position that return_choice has in 2.11.
        return_choice, config_patches_list = config_patches_list, None
    if not isinstance(decompositions, (list, tuple)):
        raise TypeError(
            f"decompositions must be a list or tuple of callables, got {type(decompositions)}"
        )
    if not inputs:
        raise RuntimeError(f"Custom op '{name}' requires tensor inputs for autotuning")
    patches = config_patches_list or [{}] * len(decompositions)
    if not len(decompositions) == len(non_tensor_args) == len(patches):
        raise ValueError(
            "decompositions and non_tensor_args must have same length, as must any "
            f"config_patches_list; got {len(decompositions)} and {len(non_tensor_args)}"
        )
    if not decompositions:
        raise RuntimeError(
            f"No valid choices generated for {name}: there are no decompositions"
        )
    registration = Registration(
        _overload(op_overload),
        name,
        input_gen_fns=_checked_generators(user_input_gen_fns),
        min_speedup_threshold=min_speedup_threshold,
        benchmark_with_cudagraphs=benchmark_with_cudagraphs,
        include_fallback=include_fallback,
    )
    from torch._inductor.fusion.ops.ir_api import tune_ir_call

    choice = tune_ir_call(
        registration, decompositions, inputs, non_tensor_args, patches
    )
    return (choice.result, choice) if return_choice else choice.result


@functools.cache
def _create_fallback_choice(op: OpOverload) -> ExternKernelChoice:
    """Return the op itself as a choice for Inductor's algorithm selector."""
    name = f"{op.namespace}_{op._opname}_{op._overloadname}_fallback_{id(op):x}"
    return ExternKernelChoice(
        op, name=name, has_out_variant=False, op_overload=op, use_fallback_kernel=True
    )


def _overload(op: object) -> OpOverload:
    if isinstance(op, CustomOpDef):
        return op._opoverload
    if not isinstance(op, OpOverload):
        raise TypeError(
            "custom_op must be a CustomOpDef or OpOverload, such as torch.ops.mylib.op.default, "
            f"got {type(op)}"
        )
    return op


def _checked_configs(
    configs: object, config_generator: object
) -> tuple[CustomOpConfig, ...]:
    if configs is not None and config_generator is not None:
        raise ValueError(
            "Cannot specify both 'configs' and 'config_generator'. Pass one of them."
        )
    if configs is None and config_generator is None:
        raise ValueError("Must specify either 'configs' or 'config_generator'")
    if config_generator is not None and not callable(config_generator):
        raise TypeError(
            f"config_generator must be callable, got {type(config_generator)}"
        )
    candidates = () if configs is None else checked_candidates(configs, "configs")
    if configs is not None and not candidates:
        raise ValueError("At least one config must be provided")
    return candidates


def _checked_generators(
    generators: Mapping[str, InputGenerator] | None,
) -> dict[str, Any]:
    if generators is None:
        return {}
    if not isinstance(generators, Mapping) or not all(
        map(callable, generators.values())
    ):
        raise TypeError(
            f"input_gen_fns must map argument names to functions, got {generators!r}"
        )
    return dict(generators)

"""A call's fake arguments in a form that another process can make again."""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any

import sympy

import torch
import torch.utils._pytree as pytree
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._analysis.errors import report_if_internal
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv


@dataclasses.dataclass(frozen=True)
class _Tensor:
    shape: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    dtype: torch.dtype
    device: torch.device


@dataclasses.dataclass(frozen=True)
class FrozenArguments:
    values: dict[str, Any]
    hints: dict[sympy.Symbol, int | None]  # None for a size that comes from data

    @staticmethod
    def of(arguments: dict[str, Any]) -> FrozenArguments:
        """Raises ``TypeError`` for an argument that cannot be made again."""
        hints: dict[sympy.Symbol, int | None] = {}

        def size(value: int | torch.SymInt) -> sympy.Expr:
            if isinstance(value, int):
                return sympy.Integer(value)
            for symbol in sorted(value.node.expr.free_symbols, key=str):
                hint = value.node.shape_env.backed_var_to_val.get(symbol)
                hints[symbol] = None if hint is None else int(hint)
            return value.node.expr

        def freeze(value: Any) -> Any:
            if type(value) is FakeTensor and value.layout == torch.strided:
                shape, strides = (
                    tuple(map(size, x)) for x in (value.shape, value.stride())
                )
                return _Tensor(shape, strides, value.dtype, value.device)
            if isinstance(value, torch.SymInt):
                return size(value)
            if isinstance(value, (torch.Tensor, torch.SymFloat, torch.SymBool)):
                raise TypeError(f"it takes a {type(value).__name__} of an unusual kind")
            try:
                return pickle.loads(pickle.dumps(getattr(value, "real_obj", value)))
            except Exception as error:
                report_if_internal(error)
                raise TypeError(f"a {type(value).__name__} cannot be pickled") from None

        plain = {k: list(v) if isinstance(v, list) else v for k, v in arguments.items()}
        return FrozenArguments(pytree.tree_map(freeze, plain), hints)

    def thaw(self) -> tuple[FakeTensorMode, dict[str, Any]]:
        from torch._dynamo.source import ConstantSource

        shape_env, symbols = ShapeEnv(), {}
        for index, (symbol, hint) in enumerate(self.hints.items()):
            if hint is None:
                made = shape_env.create_unbacked_symint()
                torch._check(made >= 0)
                symbols[symbol] = made.node.expr
            else:
                source = ConstantSource(f"size{index}")
                symbols[symbol] = shape_env.create_symbol(
                    hint, source, DimDynamic.DYNAMIC, positive=hint >= 0 or None
                )
        known = {
            s: sympy.Integer(hint) for s, hint in self.hints.items() if hint is not None
        }

        def size(expr: sympy.Expr) -> Any:
            hint = expr.xreplace(known)
            return shape_env.create_symintnode(
                expr.xreplace(symbols), hint=int(hint) if hint.is_number else None
            )

        def make(value: Any) -> Any:
            if isinstance(value, _Tensor):
                layout = [*map(size, value.shape)], [*map(size, value.strides)]
                return torch.empty_strided(
                    *layout, dtype=value.dtype, device=value.device
                )
            return size(value) if isinstance(value, sympy.Expr) else value

        fake_mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
        with fake_mode, shape_env.ignore_fresh_unbacked_symbols():
            return fake_mode, pytree.tree_map(make, self.values)

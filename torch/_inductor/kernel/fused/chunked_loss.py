"""An output projection and its cross-entropy, a chunk of tokens at a time.

A scalar loss's gradients are known up to a factor as soon as a chunk's logits are. They are computed
then, and backward only scales them. Nothing is computed twice, and neither the logits nor their
gradient ever exist whole. With a loss for each token, the weight's gradient needs each token's factor,
so backward computes the chunks again.

Note [The loss in chunks]
~~~~~~~~~~~~~~~~~~~~~~~~~
PyTorch has two relatives. ``auto_chunker`` rewrites the joint graph, by a global setting. It refuses
dynamic sizes and the C++ wrapper, and its result is neither checked nor timed, which a mode needs.
``linear_cross_entropy`` is missing from the older releases, and has no scale or soft cap between its
matmul and its loss.
"""

from __future__ import annotations

import logging
from typing import Any, TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.fx._analysis.effects import reads
from torch.fx._analysis.errors import report_if_internal
from torch.fx._analysis.layouts import numel
from torch.fx._analysis.made_up_inputs import allow_measuring
from torch.fx._analysis.values import storages, value_of
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._ordered_set import OrderedSet
from torch.utils._triton import has_triton_package
from torch.utils.flop_counter import register_flop_formula

from ...fusion.declaration import Example, fused_kernel, FusedKernel, Refused
from ...fusion.idioms.losses import detached_copy, loss_of_logits, take_chain
from ...fusion.training.ordering import one_after
from ...op_tuning.options import Unsupported
from ...op_tuning.sizes import Point


if TYPE_CHECKING:
    from torch.fx import Node


log = logging.getLogger(__name__)

# With fewer rows, a chunk's matmuls wait for the weight and its gradient.
_FEWEST_ROWS = {"cpu": 16}
_FEWEST_ROWS_ON_GPUS = 1024
_ALIGNMENT, _BLOCK = 64, 8192
_MOST_TIMED_LOGITS = 2**26

_without_kernel: OrderedSet[tuple[torch.device, torch.dtype]] = OrderedSet()


def _shifted_and_capped(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
) -> Tensor:
    logits = torch.tanh(F.linear(x, weight, bias)[:, :-1] / 2) * 3
    return F.cross_entropy(logits.float().flatten(0, 1), targets, reduction="sum")


def _log_probabilities(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(x, weight)[:, :45].float()
    return logits.log_softmax(-1).gather(-1, targets[:, None])


@fused_kernel(version=3)
class ChunkedLoss(FusedKernel):
    """The cross-entropy of ``linear(x, weight, bias) * scale``, or of ``cap * tanh`` of that."""

    pattern = loss_of_logits()
    examples = (
        Example(
            lambda x, w, t: F.cross_entropy(x @ w, t),
            (40, 16),
            (16, 203),
            [-100, *range(39)],
        ),
        Example(_shifted_and_capped, (2, 21, 16), (50, 16), (50,), [*range(40)]),
        Example(_log_probabilities, (40, 16), (48, 16), [*range(40)]),
    )
    has_backward = True
    # A tie goes to the smaller peak. Times of matmuls this large drift by several percent.
    allowed_slowdown = 1.1

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    ignore_index: int
    is_mean: bool
    dtype: torch.dtype
    scale: float
    cap: float | None
    rows: Any  # the start, stop and step of a slice, for each of the first dimensions of x
    transposed: bool
    matmul_dtype: torch.dtype
    classes: int | None = None  # the end of a slice of the columns
    per_token: bool = False
    negates: bool = False  # which gives log-probabilities
    keeps: torch.dtype | None = (
        None  # the matmul's result is returned too, without a gradient
    )

    @staticmethod
    def resembles(node: Node) -> bool:
        return node.target in (F.cross_entropy, F.nll_loss)

    @staticmethod
    def complete(found: dict[str, Any]) -> None:
        take_chain(found)
        matmul, weight = found["matmul"], value_of(found["weight"])
        if "classes" not in found and (copy := detached_copy(matmul)):
            found["outputs"].append(copy)
            found["keeps"] = value_of(copy).dtype
        if weight.requires_grad and value_of(found["outputs"][0]).requires_grad:
            is_smaller = Point()(numel(matmul)) < Point()(weight.numel())
            # A later call may have more tokens, which one gradient is worth. One for each use is not.
            if is_smaller and (
                not has_free_symbols(numel(matmul)) or _has_rival(matmul, weight)
            ):
                raise Refused("the logits are smaller than the weight's gradient")

    def why_untimed(self) -> str | None:
        if functorch_config.memory_limit is not None:  # type: ignore[attr-defined]
            return "it needs the least memory, and memory_limit is set"
        logits = Point()(self.targets.numel() * self.weight.shape[self.transposed])
        if logits >= _MOST_TIMED_LOGITS and not self.per_token:
            return "the contest would need more memory than the step"
        return None

    def supports(self) -> bool | Unsupported:
        return all(
            x.is_floating_point and x != torch.float16
            for x in (self.matmul_dtype, self.dtype)
        ) or Unsupported(
            "float16 gradients would be computed before a loss scale keeps them in range"
        )

    def configs(self) -> list[dict[str, Any]]:
        return [{"chunks": chunks} for chunks in (8, 4, 2)]

    def prepare_inputs(self) -> None:
        """Give the logits a model's scale, and the targets all classes and some that are ignored."""
        if 0 not in self.weight.stride():
            self.weight.mul_(self.x.shape[-1] ** -0.5)
        if 0 not in self.targets.stride():
            self.targets.random_(
                len(range(self.weight.shape[self.transposed])[: self.classes])
            )
            if not self.negates:  # a gather ignores none
                self.targets[..., 3::4] = self.ignore_index

    def run(self, *, chunks: int = 8) -> Tensor | list[Tensor]:
        x, weight, dtype = self.x, self.weight, self.matmul_dtype
        # Eager's matmul saves these too.
        operands = [x, weight] if x.requires_grad and weight.requires_grad else []
        operands = [operand for operand in operands if operand.dtype == dtype]
        rows, targets = tuple(slice(*bounds) for bounds in self.rows), self.targets
        if self.keeps is None:
            x = x[rows]
        elif rows:  # all rows are computed, and the others are ignored
            targets = targets.new_full(x.shape[:-1], self.ignore_index)
            targets[rows] = self.targets.reshape(x[rows].shape[:-1])
        weight, bias = weight.T if self.transposed else weight, self.bias
        if self.classes is not None:
            weight, bias = (
                weight[: self.classes],
                None if bias is None else bias[: self.classes],
            )
        flat, targets = x.reshape(-1, x.shape[-1]), targets.reshape(-1)
        counts = targets != self.ignore_index
        inputs = [None if y is None else y.to(dtype) for y in (flat, weight, bias)]
        wanted = [
            torch.is_grad_enabled() and y is not None and y.requires_grad
            for y in inputs
        ]
        count = (
            None
            if self.per_token
            else counts.sum()
            if self.is_mean
            else targets.new_ones(())
        )
        options = self.ignore_index, self.scale, self.cap, chunks
        loss, logits = _Loss.apply(
            *inputs, targets, count, wanted, operands, self.keeps, options
        )
        if self.per_token and self.keeps is not None:
            loss = loss.view(x.shape[:-1])[rows]
        loss = (-loss if self.negates else loss).to(self.dtype)
        return loss if self.keeps is None else [loss, logits]


def _has_rival(matmul: Node, weight: Tensor) -> bool:
    """Return whether another matmul of the graph reads the weight."""
    others = (
        x for x in matmul.graph.nodes if x.target == matmul.target and x is not matmul
    )
    return any(storages(weight) & reads(other) for other in others)


def _rows_in_torch(
    logits: Tensor,
    targets: Tensor,
    losses: Tensor,
    ignore_index: int,
    scale: float,
    cap: float | None,
    has_gradient: bool,
    kept: Tensor | None,
) -> None:
    """Do what ``cross_entropy_rows`` does, on any device."""
    if kept is not None:
        kept.copy_(logits)
    x, slope = logits.to(losses.dtype) * scale, scale
    if cap is not None:
        slope = x.tanh_().square().neg_().add_(1).mul_(scale * cap)  # type: ignore[assignment]
        x.mul_(cap)
    x = x.log_softmax(1)
    losses.copy_(F.nll_loss(x, targets, ignore_index=ignore_index, reduction="none"))
    if has_gradient:
        counts = (targets != ignore_index)[:, None]
        x.exp_().scatter_add_(
            1, targets[:, None] * counts, x.new_full(counts.shape, -1)
        )
        logits.copy_(x.mul_(slope).masked_fill_(~counts, 0))


def _take_rows(logits: Tensor, *arguments: Any) -> None:
    """Use the kernel where it builds. Under a memory limit, no benchmark has tried it."""
    kind = logits.device, logits.dtype
    has_kernel = (
        logits.is_cuda and logits.dtype != torch.float64 and has_triton_package()
    )
    if has_kernel and kind not in _without_kernel:
        try:
            return cross_entropy_rows(logits, *arguments)
        except Exception as error:
            report_if_internal(error)
            log.info("The loss's kernel is dropped for %s: %s", kind, error)
            _without_kernel.add(kind)
    _rows_in_torch(logits, *arguments)


class _SumOfProducts:
    """Adds up ``a.T @ b`` over the chunks in float32, and rounds once, as one matmul does.

    Until then a bfloat16 result's own memory holds the sums for its first half of rows.
    """

    def __init__(self, result: Tensor, has_several: bool) -> None:
        self.result, self.parts, self.beta = result, [result], 0
        if result.itemsize == 2 and has_several:
            rows, width = result.shape
            half = rows // 2 // _ALIGNMENT * _ALIGNMENT
            own = result.view(-1)[: 2 * half * width].view(torch.float32)
            rest = own.new_empty(rows - half, width)
            self.parts = [own.view(half, width), rest]

    def add(self, a: Tensor, b: Tensor) -> None:
        for part, columns in zip(
            self.parts, a.split([*map(len, self.parts)], 1), strict=True
        ):
            if part.dtype != b.dtype and _has_mixed_matmul(b.device):
                torch.addmm(part, columns.T, b, part.dtype, beta=self.beta, out=part)
            else:
                part.addmm_(columns.T.to(part.dtype), b.to(part.dtype), beta=self.beta)
        self.beta = 1

    def finish(self) -> None:
        if len(self.parts) == 2:
            (own, rest), done = self.parts, _ALIGNMENT
            first = self.result[: len(own)]
            first[:done] = own[:done].clone()
            while done < len(own):  # each step writes over sums that earlier ones read
                first[done : 2 * done] = own[done : 2 * done]
                done *= 2
            self.result[len(own) :] = rest


def _has_mixed_matmul(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def _results(
    x: Tensor, weight: Tensor, wanted: list[bool], keeps: torch.dtype | None
) -> list[Tensor]:
    precise = torch.promote_types(x.dtype, torch.float32)
    kinds = [
        (x.shape[:1], precise, True),
        (x.shape, x.dtype, wanted[0]),
        (weight.shape, x.dtype, wanted[1]),
        (weight.shape[:1], precise, wanted[2]),
        ((x.shape[0], weight.shape[0]), keeps, keeps is not None),
    ]
    return [
        x.new_empty(shape if is_wanted else [0], dtype=dtype)
        for shape, dtype, is_wanted in kinds
    ]


@torch.library.custom_op("inductor::chunked_cross_entropy", mutates_args=())
def _losses_and_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    wanted: list[bool],
    keeps: torch.dtype | None,
    factors: Tensor | None,
    ignore_index: int,
    scale: float,
    cap: float | None,
    chunks: int,
) -> list[Tensor]:
    """Return each token's loss, the wanted gradients for the first three, and any logits.

    The gradients are those of the losses' sum, in which each may have a factor.
    """
    results = _results(x, weight, wanted, keeps)
    losses, x_gradient, weight_gradient, bias_gradient, kept = results
    if not len(x):
        return [result.zero_() for result in results]
    rows = max(
        -(-len(x) // chunks), _FEWEST_ROWS.get(x.device.type, _FEWEST_ROWS_ON_GPUS)
    )
    rows, width = min(rows + -rows % 16, len(x)), len(weight)
    targets, options = targets.contiguous(), (ignore_index, scale, cap, any(wanted))
    scratch = x.new_empty(rows, width + -width % _ALIGNMENT)[:, :width]
    bias_gradient.zero_()
    weight_sum = _SumOfProducts(weight_gradient, wanted[1] and rows < len(x))
    for start in range(0, len(x), rows):
        chunk = slice(start, start + rows)
        logits = scratch[: len(x[chunk])]
        if bias is None:
            torch.mm(x[chunk], weight.T, out=logits)
        else:
            torch.addmm(bias, x[chunk], weight.T, out=logits)
        copy = None if keeps is None else kept[chunk]
        _take_rows(logits, targets[chunk], losses[chunk], *options, copy)
        own = None if factors is None else factors[chunk, None]
        if wanted[0]:
            torch.mm(logits, weight, out=x_gradient[chunk])
        if wanted[1]:
            weight_sum.add(
                logits, x[chunk] if own is None else (x[chunk] * own).to(x.dtype)
            )
        if wanted[2]:
            terms = logits if own is None else logits.mul_(own)
            bias_gradient += terms.sum(0, dtype=bias_gradient.dtype)
    if wanted[0] and factors is not None:
        x_gradient *= factors[:, None]
    weight_sum.finish()
    return results


@_losses_and_gradients.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Any, targets: Any, wanted: Any, keeps: Any, *_: Any
) -> Any:
    return _results(x, weight, wanted, keeps)


@register_flop_formula(torch.ops.inductor.chunked_cross_entropy)
def _flops(
    x: Any, weight: Any, bias: Any, targets: Any, wanted: Any, *_: Any, **__: Any
) -> int:
    return 2 * x[0] * x[1] * weight[0] * (1 + wanted[0] + wanted[1])


allow_measuring(_losses_and_gradients._opoverload)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, count, ctx.wanted, operands, keeps, ctx.options = arguments
        ctx.waits = count is None and any(ctx.wanted[1:])
        now = [False] * 3 if ctx.waits else ctx.wanted
        losses, *gradients, logits = _losses_and_gradients(
            *inputs, now, keeps, None, *ctx.options
        )
        ctx.save_for_backward(
            count, inputs[3], *(inputs[:3] if ctx.waits else gradients), *operands
        )
        ctx.dtype = inputs[0].dtype
        ctx.mark_non_differentiable(logits)
        ctx.set_materialize_grads(False)
        return losses if count is None else losses.sum() / count, logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        count, targets, *saved = ctx.saved_tensors[:5]
        is_ignored = targets == ctx.options[0]
        factor = (
            gradient.masked_fill(is_ignored, 0)
            if count is None
            else gradient / count.clamp(min=1)
        )
        if operands := ctx.saved_tensors[5:]:
            # These gradients have no derivative. A compiled backward refuses to give one, as it
            # does for the usual code, only if it reads a tensor that needs a gradient.
            factor = factor * one_after([gradient, *operands])
        if ctx.waits:
            found = _losses_and_gradients(
                *saved, targets, ctx.wanted, None, factor, *ctx.options
            )[1:4]
        else:
            factor = factor[:, None] if count is None else factor
            found = [
                x.to(factor.dtype) * factor if y else x
                for x, y in zip(saved, ctx.wanted, strict=True)
            ]
        gradients = [
            x.to(ctx.dtype) if y else None
            for x, y in zip(found, ctx.wanted, strict=True)
        ]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


def cross_entropy_rows(
    logits: Tensor,
    targets: Tensor,
    losses: Tensor,
    ignore_index: int,
    scale: float,
    cap: float | None,
    has_gradient: bool = True,
    kept: Tensor | None = None,
) -> None:
    """The rows of ``logits`` are dense, and so is the rest. ``kept`` gets a copy of them."""
    sizes = logits.stride(0), logits.shape[1]
    with torch.cuda.device_of(logits):
        _cross_entropy_rows[(len(logits),)](
            *(logits, targets, losses, kept, *sizes, ignore_index, scale, cap or 1.0),
            CAPPED=cap is not None,
            HAS_GRADIENT=has_gradient,
            BLOCK=min(_BLOCK, triton.next_power_of_2(logits.shape[1])),
            num_warps=16,
            enable_fp_fusion=True,
            debug=True,  # for the assertion
            sanitize_overflow=False,
        )


if has_triton_package():
    import triton
    import triton.language as tl

    @triton.jit
    def _capped(
        raw: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr
    ) -> tl.tensor:
        """Return the logits that the loss sees, and their slope."""
        x = raw.to(tl.float32) * scale
        slope = scale
        if CAPPED:
            bounded = 2 * tl.sigmoid(2 * x) - 1
            x = cap * bounded
            slope = scale * cap * (1 - bounded * bounded)
        return x, slope

    @triton.jit
    def _cross_entropy_rows(
        logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, kept: tl.tensor, stride: tl.tensor,
        width: tl.tensor, ignore_index: tl.tensor, scale: tl.tensor, cap: tl.tensor,
        CAPPED: tl.constexpr, HAS_GRADIENT: tl.constexpr, BLOCK: tl.constexpr,
    ) -> None:  # fmt: skip
        row = tl.program_id(0).to(tl.int64)
        logits += row * stride
        target = tl.load(targets + row)
        counts = target != ignore_index
        is_valid = (target >= 0) & (target < width)
        tl.device_assert(is_valid | ~counts, "A target of the loss is out of bounds")
        wanted, _ = _capped(
            tl.load(logits + target, mask=is_valid, other=0), scale, cap, CAPPED
        )
        top, total, start = -3e38, 0.0, 0
        while start < width:
            columns = start + tl.arange(0, BLOCK)
            raw = tl.load(logits + columns, mask=columns < width, other=0)
            if kept is not None:
                at = kept + row * width + columns
                tl.store(at, raw, columns < width, cache_modifier=".cs")
            x = tl.where(
                columns < width, _capped(raw, scale, cap, CAPPED)[0], float("-inf")
            )
            new_top = tl.maximum(top, tl.max(x))
            total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
            top, start = new_top, start + BLOCK
        log_total = tl.log(total)
        tl.store(losses + row, tl.where(counts, (top - wanted) + log_total, 0))
        if HAS_GRADIENT:
            tl.debug_barrier()  # every thread has read the target's logit
            start = 0
            while start < width:
                columns = start + tl.arange(0, BLOCK)
                raw = tl.load(logits + columns, mask=columns < width, other=0)
                x, slope = _capped(raw, scale, cap, CAPPED)
                gradient = (
                    tl.exp((x - top) - log_total) - (columns == target).to(tl.float32)
                ) * slope
                tl.store(
                    logits + columns,
                    tl.where(counts, gradient, 0),
                    mask=columns < width,
                )
                start += BLOCK

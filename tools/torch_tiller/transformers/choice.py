"""transformers' usual logits processors and its choice of a token, as one graph for all settings."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import transformers as tf

import torch
import torch.nn.functional as F
from torch import Tensor


_FEWEST_CANDIDATES, _BLOCK = 64, 1024
# In the order in which transformers applies them.
_CAPTURED = (
    tf.RepetitionPenaltyLogitsProcessor,
    tf.MinLengthLogitsProcessor,
    tf.MinNewTokensLengthLogitsProcessor,
    tf.TemperatureLogitsWarper,
    tf.TopKLogitsWarper,
    tf.TopPLogitsWarper,
    tf.MinPLogitsWarper,
)


@dataclasses.dataclass(frozen=True)
class Variant:
    """What a graph is compiled for. All other settings reach it in tensors."""

    samples: bool = False
    candidates: int = 0  # how many of the highest scores top-k and top-p look at
    returns_scores: bool = False


@dataclasses.dataclass
class Settings:
    end_tokens: Tensor | None
    penalty: float = 1.0
    unpenalized: Tensor | int = 0  # how many tokens of each prompt
    min_length: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = math.inf
    min_p: float = 0.0

    def absorb(self, processors: Sequence[Any]) -> list[Any]:
        """Take over the processors at the end of the list that we can, and return the others."""
        rest, limit = list(processors), len(_CAPTURED)
        while rest and type(rest[-1]) in _CAPTURED[:limit] and self._take(rest[-1]):
            limit = _CAPTURED.index(type(rest.pop()))
        return rest

    def _take(self, processor: Any) -> bool:
        own = vars(processor)
        if (
            own.get("filter_value", -math.inf) != -math.inf
            or own.get("min_tokens_to_keep", 1) > 1
        ):
            return False
        if "eos_token_id" in own:
            if own["eos_token_id"] is not self.end_tokens:
                return False
            least = own.get("min_length", 0) + own.get("min_new_tokens", 0)
            self.min_length = max(
                self.min_length, least + own.get("prompt_length_to_skip", 0)
            )
        if (skipped := own.get("prompt_ignore_length")) is not None:
            self.unpenalized = skipped
        for name in {"penalty", "temperature", "top_k", "top_p", "min_p"} & own.keys():
            setattr(self, name, own[name])
        return True

    def candidates(self, classes: int) -> int:
        if not self.top_k:
            return classes if self.top_p < math.inf else 0
        return min(max(_FEWEST_CANDIDATES, 1 << (self.top_k - 1).bit_length()), classes)


class State:
    """A batch's tokens and settings, at addresses that stay the same for every request."""

    def __init__(
        self, rows: int, length: int, classes: int, device: torch.device
    ) -> None:
        def static(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            torch._dynamo.mark_static_address(
                x := torch.zeros(shape, dtype=dtype, device=device)
            )
            return x

        self.logits, self.noise = (
            static(rows, classes, dtype=torch.float32) for _ in "ab"
        )
        self.was_seen = static(rows, classes, dtype=torch.bool)
        self.is_end = static(classes, dtype=torch.bool)
        self.is_shown = static(rows, length, dtype=torch.bool)
        self.token, self.position = static(rows, 1), static(rows, 1)
        self.is_open = static(rows, dtype=torch.bool)
        self.length = static(1)
        # Each row's token, whether any row is still open, and whether a draw has failed.
        self.report = static(rows + 2)
        self.integers, self.floats = static(4), static(4, dtype=torch.float32)

    def begin(
        self, prompt: Tensor, settings: Settings, pad: int, ends_stop: bool
    ) -> None:
        """With ``ends_stop`` an end token closes its row, and ``pad`` follows."""
        (rows, length), classes = prompt.shape, len(self.is_end)
        top_k = min(settings.top_k or classes, classes)
        integers = [settings.min_length, top_k, pad, ends_stop]
        floats = [
            settings.penalty,
            settings.temperature,
            settings.top_p,
            settings.min_p,
        ]
        self.integers.copy_(torch.tensor(integers), non_blocking=True)
        self.floats.copy_(torch.tensor(floats), non_blocking=True)
        self.length.fill_(length)
        self.is_open.zero_()[:rows] = True
        self.is_end.zero_()
        if settings.end_tokens is not None:
            ids = torch.arange(classes, device=prompt.device)
            self.is_end |= (ids[:, None] == settings.end_tokens.to(ids.device)).any(1)
        if settings.penalty != 1:
            skipped = torch.as_tensor(settings.unpenalized, device=prompt.device).view(
                -1, 1
            )
            counts = torch.arange(length, device=prompt.device) >= skipped
            seen = torch.zeros(
                rows, classes + 1, dtype=torch.bool, device=prompt.device
            )
            seen.scatter_(1, prompt.where(counts, classes).clamp(max=classes), True)
            self.was_seen[:rows] = seen[:, :classes]


def choose(state: State, variant: Variant) -> Tensor | None:
    """Pick each row's next token from ``state.logits``, and note which rows have ended."""
    min_length, top_k, pad, ends_stop = state.integers.unbind()
    penalty, temperature, top_p, min_p = state.floats.unbind()
    scores = state.logits
    ids = torch.arange(scores.shape[1], device=scores.device)
    penalized = torch.where(scores < 0, scores * penalty, scores / penalty)
    scores = penalized.where(state.was_seen, scores)
    scores = scores.masked_fill(state.is_end & (state.length < min_length), -math.inf)
    scores = scores / temperature
    if variant.candidates:
        scores = scores.masked_fill(
            ~_kept(scores, variant.candidates, top_k, top_p), -math.inf
        )
    if variant.samples or variant.returns_scores or variant.candidates:
        peak = scores.amax(1, keepdim=True)
        scores = scores.masked_fill((scores - peak).exp() < min_p, -math.inf)
    # This is torch.multinomial's race, so that one seed gives transformers' own tokens.
    best, token = _best(scores - state.noise.log() if variant.samples else scores)
    has_failed = (state.is_open & ~best.isfinite()).any() & variant.samples
    is_open = state.is_open & ~(state.is_end[token] & (ends_stop > 0))
    token = token.where(state.is_open | (ends_stop == 0), pad)
    state.was_seen.logical_or_(ids == token[:, None])
    state.token.copy_(token[:, None].clamp(0, len(ids) - 1))
    state.is_open.copy_(is_open)
    state.length.add_(1)
    state.report.copy_(
        torch.cat([token, torch.stack([is_open.any(), has_failed]).long()])
    )
    return scores if variant.returns_scores else None


def _kept(scores: Tensor, count: int, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return what top-k and then top-p leave, ties too, having sorted only ``count`` scores."""
    top = scores.topk(count).values
    peak, lowest = top[:, :1], top.index_select(1, top_k.view(1) - 1)
    weights = (top - peak).exp()
    total = (scores - peak).exp().where(scores >= lowest, 0).sum(1, keepdim=True)
    fits = (_cumsum(weights) - weights < top_p * total) & (top >= lowest)
    cut = top.where(fits, peak).amin(1, keepdim=True)
    # Of the scores that tie at the cut, transformers' sort puts the last one first.
    ties = (scores == cut).int()
    ahead = ties.sum(1, keepdim=True) - _cumsum(ties)
    before = (
        weights.where(top > cut, 0).sum(1, keepdim=True) + ahead * (cut - peak).exp()
    )
    is_tie_kept = (scores == cut) & ((before < top_p * total) | (ahead == 0))
    return (scores > cut) | is_tie_kept | scores.isnan()


def _best(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``scores.max(1)`` in two stages. Inductor gives one program all of a row's argmax."""
    values, within = _in_blocks(scores, -math.inf).max(2)
    best, block = values.max(1)
    return best, block * _BLOCK + within.gather(1, block[:, None])[:, 0]


def _cumsum(x: Tensor) -> Tensor:
    """Return ``x.cumsum(1)`` in two stages. Inductor's scan of long rows fails on several."""
    if x.shape[1] <= _BLOCK:
        return x.cumsum(1)
    totals = (blocks := _in_blocks(x, 0)).sum(2)
    sums = blocks.cumsum(2) + (totals.cumsum(1) - totals)[:, :, None]
    return sums.flatten(1)[:, : x.shape[1]]


def _in_blocks(x: Tensor, filler: float) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % _BLOCK), value=filler).view(len(x), -1, _BLOCK)

"""One request, from its prompt to what ``generate`` returns.

The device makes a token while the host reads the one before, so a request ends one step late, and that
step is dropped. A callback of the user's must not see such a step, so with one the host waits.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import transformers as tf
from transformers.generation import GenerateDecoderOnlyOutput

import torch
from torch import Tensor

from . import choice, coverage
from .compiled import Repeats
from .decoder import Decoder, decoder_for
from .turns import Ticket


_CALLS_TO_RECORD = 2


@dataclasses.dataclass
class _Token:
    """One step's results. The report is on the host once the event has passed."""

    report: Tensor
    event: torch.cuda.Event | None


class Request:
    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        streamer: Any,
        logits_processor: tf.LogitsProcessorList,
        stopping_criteria: tf.StoppingCriteriaList,
        generation_config: tf.GenerationConfig,
        **inputs: Any,
    ) -> None:
        coverage.check_request(model, input_ids, generation_config, inputs)
        self.model, self.streamer, self.inputs = model, streamer, inputs
        self.config = config = generation_config
        self.home, self.prompt = input_ids.device, input_ids.to(model.device)
        self.cache_name = next(name for name in coverage.CACHE_NAMES if name in inputs)
        self.settings = choice.Settings(config._eos_token_tensor)
        self.processors: Any = tf.LogitsProcessorList(
            self.settings.absorb(logits_processor)
        )
        self.max_length, self.ends_stop = config.max_length, False
        self.criteria = tf.StoppingCriteriaList(filter(self._stays, stopping_criteria))
        if not self.ends_stop and any(
            hasattr(x, "eos_token_id") for x in self.criteria
        ):
            raise coverage.NotCovered("a stopping criterion has end tokens of its own")
        if not any(
            type(x) is tf.MaxLengthCriteria and x.max_length == self.max_length
            for x in stopping_criteria
        ):
            raise coverage.NotCovered("a stopping criterion replaces max_length")
        callbacks = [*self.processors, *self.criteria]
        is_stock = all(
            type(x).__module__.startswith("transformers.") for x in callbacks
        )
        self.steps_ahead = int(is_stock and self.prompt.is_cuda)
        # No callback can change the model under such a request.
        self.repeats: Repeats | None = {} if self.steps_ahead else None
        wanted = config.return_dict_in_generate
        self.scores: Any = () if wanted and config.output_scores else None
        self.logits: Any = () if wanted and config.output_logits else None
        self.tokens = self.prompt  # grows only for callbacks
        self.ticket = Ticket()

    def _stays(self, criterion: Any) -> bool:
        """Return whether a stopping criterion must run between steps."""
        if type(criterion) is tf.MaxLengthCriteria:
            return criterion.max_length != self.max_length
        if type(criterion) is tf.EosTokenCriteria:
            self.ends_stop = criterion.eos_token_id is self.settings.end_tokens
            return not self.ends_stop
        return True

    def _take_decoder(self, length: int, is_kept: bool = False) -> Decoder:
        how = self.config.compile_config
        own = decoder_for(
            self.model, len(self.prompt), length, how, self.cache_name, is_kept
        )
        if self.config.return_dict_in_generate and not own.is_plain:
            raise coverage.NotCovered("it cannot return a cache with recurrent states")
        candidates = self.settings.candidates(len(own.state.is_end))
        self.variant = choice.Variant(
            bool(self.config.do_sample), candidates, self.scores is not None
        )
        return own

    def warm_up(self, length: int) -> None:
        decoder = self._take_decoder(length, is_kept=True)
        greedy = dataclasses.replace(self.variant, samples=False, candidates=0)
        try:
            with decoder.turns.take(self.ticket):
                for _ in range(_CALLS_TO_RECORD):
                    self._prefill(decoder)
                    decoder.step(self.model)
                    decoder.choose(greedy)
                    decoder.choose(self.variant)
        finally:
            decoder.turns.leave(self.ticket)

    def run(self) -> Any:
        length = max(self.max_length, getattr(self.config, "max_cache_len", None) or 0)
        decoder, (rows, length) = self._take_decoder(length), self.prompt.shape
        if self.streamer is not None:
            self.streamer.put(self.prompt.cpu())
        reports: list[list[int]] = []
        pending: collections.deque[_Token] = collections.deque()
        try:
            for count in range(self.max_length - length + self.steps_ahead):
                if length + count < self.max_length:
                    pending.append(self._make_token(decoder, is_first=count == 0))
                if count >= self.steps_ahead:
                    *tokens, is_open, has_failed = self._read(pending.popleft())
                    if has_failed:
                        raise RuntimeError(
                            "No token can be sampled: the scores hold NaN or inf, or are all -inf."
                        )
                    reports.append(tokens[:rows])
                    if self.streamer is not None:
                        self.streamer.put(torch.tensor(reports[-1], device="cpu"))
                    if not is_open:
                        break
            if self.streamer is not None:
                self.streamer.end()
            return self._result(decoder, torch.tensor(reports).T)
        finally:
            decoder.turns.leave(self.ticket)

    def _prefill(self, decoder: Decoder) -> None:
        pad = self.config._pad_token_tensor if self.ends_stop else None
        decoder.state.begin(
            self.prompt, self.settings, 0 if pad is None else int(pad), self.ends_stop
        )
        shown, positions = (
            None if x is None else x.to(self.prompt.device).expand_as(self.prompt)
            for x in map(self.inputs.get, ["attention_mask", "position_ids"])
        )
        decoder.prefill(
            self.model, self.prompt, shown, positions, self.config.prefill_chunk_size
        )

    def _make_token(self, decoder: Decoder, is_first: bool) -> _Token:
        """The user's callbacks run outside a turn, since they may wait for another request."""
        state, rows, scores = decoder.state, len(self.prompt), None
        with decoder.turns.take(self.ticket):
            self._prefill(decoder) if is_first else decoder.step(
                self.model, self.repeats
            )
            if self.logits is not None:
                self.logits += (state.logits[:rows].to(self.home, copy=True),)
            if not (self.processors or self.criteria):
                self._choose(decoder)
                return self._send(state.report)
            scores = state.logits[:rows].to(self.home, copy=True)
        scores = self.processors(self.tokens.to(self.home), scores)
        with decoder.turns.take(self.ticket):
            state.logits[:rows] = scores
            self._choose(decoder)
            self.tokens = torch.cat([self.tokens, state.report[:rows, None]], 1)
        has_ended = self.criteria(self.tokens.to(self.home), self.scores)
        with decoder.turns.take(self.ticket):
            state.is_open[:rows] &= ~has_ended.to(decoder.device)
            state.report[-2] = state.is_open.any()
            return self._send(state.report)

    def _choose(self, decoder: Decoder) -> None:
        rows = len(self.prompt)
        if self.variant.samples:
            decoder.state.noise[:rows].exponential_()
        scores = decoder.choose(self.variant, self.repeats)
        if self.scores is not None and scores is not None:
            self.scores += (scores[:rows].to(self.home, copy=True),)

    def _send(self, report: Tensor) -> _Token:
        if not report.is_cuda:
            return _Token(report.clone(), None)
        on_host = report.to("cpu", non_blocking=True)
        return _Token(on_host, torch.cuda.current_stream(report.device).record_event())

    def _read(self, token: _Token) -> list[int]:
        if token.event is not None:
            token.event.synchronize()
        return token.report.tolist()

    def _result(self, decoder: Decoder, new: Tensor) -> Any:
        sequences: Any = torch.cat([self.prompt.to(self.home), new.to(self.home)], 1)
        if not self.config.return_dict_in_generate:
            return sequences
        (rows, length), count = sequences.shape, new.shape[1]
        cache = self.inputs[self.cache_name]  # transformers' own, which is still empty
        with decoder.turns.take(self.ticket):
            for index, layer in enumerate(decoder.cache.layers):
                if layer.is_initialized:
                    held = (
                        x[:rows, :, : length - 1].clone()
                        for x in (layer.keys, layer.values)
                    )
                    cache.update(*held, index)
        fields = GenerateDecoderOnlyOutput.__dataclass_fields__
        return GenerateDecoderOnlyOutput(
            sequences=sequences,
            scores=self.scores and self.scores[:count],
            logits=self.logits and self.logits[:count],
            **{name: cache for name in coverage.CACHE_NAMES if name in fields},
        )

"""A model's compiled steps for one batch size, and the cache that they keep between requests."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from transformers import cache_utils, CompileConfig, DynamicCache, StaticCache

import torch
import torch.nn.functional as F
from torch import Tensor

from . import choice
from .compiled import Compiled, Repeats
from .coverage import NotCovered
from .turns import running, Turns


_SHORTEST_CACHE, _SHORTEST_PROMPT = 1024, 32
# A longer prefill waits for the device and not for the host, and eager has the quicker attention.
_MOST_REPLAYED_TOKENS, _LONGEST_REPLAYED_PROMPT = 4096, 1024
_ATTENTION_LAYERS = cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer

_decoders: weakref.WeakKeyDictionary[Any, list[Decoder]] = weakref.WeakKeyDictionary()
_refusals: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()


def batch_sizes(most: int) -> list[int]:
    """Return the sizes that batches are padded to."""
    return [1 << power for power in range((most - 1).bit_length() + 1)]


def _padded_length(rows: int, length: int) -> int | None:
    """Return what a prompt is padded to, unless it is too long to gain from a replay."""
    unit = max(_SHORTEST_PROMPT, (1 << (length - 1).bit_length()) // 8)
    padded = length + -length % unit
    return (
        padded
        if padded <= min(_MOST_REPLAYED_TOKENS // rows, _LONGEST_REPLAYED_PROMPT)
        else None
    )


def prompt_lengths(rows: int, longest: int) -> list[int]:
    """Return the longest prompt for each recording, and the longest of all."""
    lengths = range(1, min(longest, _LONGEST_REPLAYED_PROMPT) + 1)
    by_padding = {_padded_length(rows, n): n for n in (*lengths, longest)}
    return list(by_padding.values())


def decoder_for(
    model: Any,
    rows: int,
    length: int,
    how: CompileConfig | None,
    cache_name: str,
    is_kept: bool,
) -> Decoder:
    """Return a decoder with room for this. A new one replaces the shorter ones of its batch size."""
    text, device = model.config.get_text_config(decoder=True), model.device
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(
        device.type
    )
    weights = device, model.dtype, text.vocab_size, text.num_hidden_layers
    shape = weights, autocast, how
    rows = batch_sizes(rows)[-1]
    with running:
        known = _decoders.setdefault(model, [])
        known[:] = [x for x in known if x.shape[0] == weights]
        same = [x for x in known if (x.shape, x.rows) == (shape, rows)]
        if not (fitting := [x for x in same if x.length >= length]):
            known[:] = [x for x in known if x.is_kept or x not in same]
            del same
            # A CPU's attention reads all of the cache, whatever the mask hides.
            least = _SHORTEST_CACHE if device.type == "cuda" else 0
            room = max(1 << (length - 1).bit_length(), least)
            limit = getattr(text, "max_position_embeddings", None) or room
            room = length if is_kept else min(room, max(limit, length))
            room += -room % 256
            if cause := _refusals.get(model, {}).get(room):
                raise NotCovered(cause)
            try:
                known.append(Decoder(model, rows, room, shape, how, cache_name))
            except NotCovered as refusal:
                _refusals.setdefault(model, {})[room] = str(refusal)
                raise
            fitting = known[-1:]
        found = min(fitting, key=lambda x: x.length)
        found.is_kept |= is_kept
        return found


class Decoder:
    """It holds no reference to the model, so that it goes when the model does."""

    def __init__(
        self,
        model: Any,
        rows: int,
        length: int,
        shape: Any,
        how: CompileConfig | None,
        name: str,
    ) -> None:
        self.rows, self.length, self.shape, self.is_kept = rows, length, shape, False
        self.cache_name, self.device = name, model.device
        self.keeps_logits = model._supports_logits_to_keep()
        self.cache, classes = self._first_step(model)
        self.plain_layers = [
            type(x) is cache_utils.StaticLayer for x in self.cache.layers
        ]
        self.is_plain, self.parts = all(self.plain_layers), _parts_of(self.cache)
        self.state = choice.State(rows, length, classes, self.device)
        self.turns = Turns(
            [*vars(self.state).values(), *(held for *_, held in self.parts)]
        )
        options = torch._inductor.list_mode_options("regional-autotune")
        options["triton.cudagraphs"] = self.device.type == "cuda"
        options["triton.cudagraph_direct_replay"] = (
            True  # CUDA graph trees serve one thread
        )
        self._how = how.to_dict() if how else {"options": options}
        self._prefill, self._step = (Compiled(x, self._how) for x in (_prefill, _step))
        self._choosers: dict[choice.Variant, Any] = {}

    def _first_step(self, model: Any) -> tuple[Any, int]:
        """Make the cache, whose layers learn their shapes from a first use."""
        cache = StaticCache(model.config.get_text_config(decoder=True), self.length)
        windows = {}
        for index, layer in enumerate(cache.layers):
            if (
                type(layer) is _ATTENTION_LAYERS[1]
                and layer.max_cache_len < self.length
            ):
                windows[index] = layer.max_cache_len
            # The mask alone slides the window, so that no step depends on a Python counter.
            if type(layer) in _ATTENTION_LAYERS:
                cache.layers[index] = cache_utils.StaticLayer(self.length)
            elif isinstance(layer, _ATTENTION_LAYERS[1]) or not cache.is_compileable:
                raise NotCovered(f"the cache has a {type(layer).__name__}")
        ids = torch.zeros(self.rows, 2, dtype=torch.long, device=self.device)
        positions = ids + torch.arange(2, device=self.device)
        shown = ids.new_ones(self.rows, self.length, dtype=torch.bool)
        try:
            self.forward(model, ids, shown[:, :2], positions, cache)
            step = functools.partial(
                self.forward, model, ids[:, :1], shown, positions[:, 1:] + 1, cache
            )
            earlier, logits = _attributes_of(model), step()
        except torch.OutOfMemoryError:
            raise
        except (
            RuntimeError,
            ValueError,
            TypeError,
            AttributeError,
            IndexError,
        ) as error:
            raise NotCovered(f"the model fails on a static cache ({error})") from error
        if cache.get_seq_length() != 3 and not any(cache.is_linear):
            raise NotCovered("the model does not use its cache")
        if [*map(id, earlier)] != [*map(id, _attributes_of(model))]:
            raise NotCovered("the model keeps a state outside its cache")
        if not _sees_only_the_past(step, cache, windows, model.dtype):
            raise NotCovered(
                "the model's mask does not hide the future, or slide its window"
            )
        return cache, logits.shape[-1]

    def forward(
        self,
        model: Any,
        ids: Tensor,
        shown: Any,
        positions: Tensor,
        cache: Any,
        last: Any = None,
    ) -> Tensor:
        """Return the logits of the last position, or of the one that a tensor gives."""
        more = {self.cache_name: cache, "use_cache": True, "return_dict": True}
        if self.keeps_logits:
            more["logits_to_keep"], last = 1 if last is None else last, None
        logits = model(
            input_ids=ids, attention_mask=shown, position_ids=positions, **more
        ).logits
        return logits[:, -1] if last is None else logits.index_select(1, last)[:, 0]

    def prefill(
        self, model: Any, prompt: Tensor, shown: Any, positions: Any, chunk: Any
    ) -> None:
        (rows, length), state = prompt.shape, self.state
        state.is_shown.fill_(True)
        if shown is not None:
            state.is_shown[:rows, :length] = shown
        state.position.zero_()[:rows] = positions[:, -1:]
        if (
            self.is_plain
            and not chunk
            and (padded := _padded_length(self.rows, length))
        ):
            inputs = prompt.new_zeros(3, self.rows, min(padded, self.length))
            inputs[0, :rows, :length], inputs[2, :rows, :length] = prompt, positions
            inputs[1, :, :length] = state.is_shown[:, :length]
            torch._dynamo.maybe_mark_dynamic(inputs, 2)
            self._prefill(None, self, model, inputs)
            return
        cache = self.growing_cache(model)
        for start in range(0, length, chunk or length):
            end = start + (chunk or length)
            mask = None if shown is None else shown[:, :end]
            logits = self.forward(
                model, prompt[:, start:end], mask, positions[:, start:end], cache
            )
        state.logits.zero_()[:rows] = logits
        self.adopt(cache)

    def growing_cache(self, model: Any) -> Any:
        """Return a cache for a prompt, which then attends to itself and not to all of ours."""
        config = None if self.is_plain else model.config.get_text_config(decoder=True)
        cache = DynamicCache(config=config)
        cache.layers = [
            cache_utils.DynamicLayer() if is_plain else cache.layers[index]
            for index, is_plain in enumerate(self.plain_layers)
        ]
        return cache

    def adopt(self, cache: Any) -> None:
        """Overwrite all of our cache, so that nothing of an earlier request is left."""
        for index, name, key, held in self.parts:
            if name.startswith("cumulative_length"):
                held.copy_(self.state.length[0])
            else:
                values = getattr(cache.layers[index], name)
                _fill(held, values if key is None else values[key])

    def step(self, model: Any, repeats: Repeats | None = None) -> None:
        self._step(repeats, self, model)

    def choose(
        self, variant: choice.Variant, repeats: Repeats | None = None
    ) -> Tensor | None:
        if variant not in self._choosers:
            self._choosers[variant] = Compiled(choice.choose, self._how)
        return self._choosers[variant](repeats, self.state, variant)


def _sees_only_the_past(
    step: Callable[[], Tensor],
    cache: Any,
    windows: Mapping[int, int],
    dtype: torch.dtype,
) -> bool:
    """Return whether a step is blind to later positions, and to those before a window."""
    results, now = [], max(windows.values(), default=2)
    for value in 0, 1000:
        for index, name, _, held in _parts_of(cache):
            held.fill_(now if name.startswith("cumulative_length") else 0)
            if name == "values":
                held[:, :, now + 1 :] = held[:, :, : int(index in windows)] = value
        results.append(step().float())
    rounding = max(4 * torch.finfo(dtype).eps, 1e-4)
    return not (results[0] - results[1]).norm() > rounding * results[0].norm()


def _prefill(decoder: Decoder, model: Any, inputs: Tensor) -> None:
    """The padding is on the right, where no token of the prompt can see it."""
    ids, shown, positions = inputs.unbind()
    state, cache = decoder.state, decoder.growing_cache(model)
    state.logits.copy_(
        decoder.forward(model, ids, shown.bool(), positions, cache, state.length - 1)
    )
    decoder.adopt(cache)


def _step(decoder: Decoder, model: Any) -> None:
    state = decoder.state
    position = state.position.add_(1)
    state.logits.copy_(
        decoder.forward(model, state.token, state.is_shown, position, decoder.cache)
    )


def _fill(held: Tensor, values: Tensor) -> None:
    margins = [
        x
        for a, b in zip(held.shape[::-1], values.shape[::-1], strict=True)
        for x in (0, a - b)
    ]
    held.copy_(F.pad(values, margins))


def _parts_of(cache: Any) -> list[tuple[int, str, Any, Tensor]]:
    """Return each tensor with its layer, its attribute and, if that is a dict, its key."""
    return [
        (index, name, key, held)
        for index, layer in enumerate(cache.layers)
        for name, value in vars(layer).items()
        for key, held in (value if isinstance(value, dict) else {None: value}).items()
        if isinstance(held, Tensor)
    ]


def _attributes_of(model: Any) -> list[Tensor]:
    return [
        x
        for module in model.modules()
        for x in vars(module).values()
        if torch.is_tensor(x)
    ]

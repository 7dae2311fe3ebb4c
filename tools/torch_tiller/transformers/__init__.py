"""``model.generate`` at the speed of the model's step.

transformers prepares each request as it always does, and hands it to our loop. ``coverage`` says what
that loop takes, ``loop`` runs it, ``decoder`` has the compiled steps and the cache that they keep, and
``choice`` picks the tokens. Threads share a decoder by ``turns``.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

import torch

from ..errors import TillerError
from . import coverage, decoder
from .loop import Request


__all__ = ["generate", "warm_up"]

_SIGNATURE = inspect.signature(GenerationMixin.generate)


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Take the arguments of ``model.generate``, and return what it does.

    Example::

        tokens = generate(model, **inputs, max_new_tokens=256, do_sample=True, top_p=0.9)
        model.generate = functools.partial(generate, model)  # for pipelines

    What the loop does not cover goes to transformers' own, and the decision record says why.
    """
    _require_patched_torch()
    from torch._inductor.decisions import publish_unchanged

    model = getattr(model, "_orig_mod", model)  # the result of torch.compile
    given = _SIGNATURE.bind(model, *args, **kwargs).arguments
    given = {name: given[name] for name in list(given)[1:]}
    try:
        return _generate(model, given | given.pop("kwargs", {}))
    except coverage.NotCovered as cause:
        publish_unchanged("generate's loop", str(cause))
    return _own_generate(model)(*args, **kwargs)


def warm_up(
    model: Any, max_batch_size: int = 1, max_length: int = 4096, **kwargs: Any
) -> None:
    """Compile, tune and record all that requests within these bounds need.

    ``max_length`` counts the prompt and the new tokens. The other arguments are those of
    ``generate`` that the requests will use, such as ``do_sample`` and ``top_k``.
    """
    _require_patched_torch()
    for name, bound in ("max_batch_size", max_batch_size), ("max_length", max_length):
        if type(bound) is not int or bound < 1:
            raise ValueError(f"{name} must be a positive integer, got {bound!r}")
    model = getattr(model, "_orig_mod", model)
    kwargs |= {"min_new_tokens": None, "max_new_tokens": 1, "num_return_sequences": 1}
    jobs = [
        (rows, length)
        for rows in reversed(decoder.batch_sizes(max_batch_size))
        for length in reversed(decoder.prompt_lengths(rows, max(max_length - 1, 1)))
    ]
    devices = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        # A recording that needs more memory than any before drops those, so all come twice.
        for rows, length in tqdm(
            jobs * (2 if devices else 1), desc="Warming up", unit="shape"
        ):
            prompt = torch.ones(rows, length, dtype=torch.long, device=model.device)
            inputs = {"inputs": prompt, "attention_mask": torch.ones_like(prompt)}
            try:
                _generate(model, kwargs | inputs, warm_to=max_length)
            except coverage.NotCovered as cause:
                raise ValueError(
                    f"There is nothing to warm up: such requests go to transformers' own loop, "
                    f"because {cause}."
                ) from None


def _generate(model: Any, arguments: dict[str, Any], warm_to: int = 0) -> Any:
    """``NotCovered`` is raised before a streamer or any callback has been called."""

    def setting(name: str) -> Any:
        configs = arguments.get("generation_config"), model.generation_config
        values = (getattr(config, name, None) for config in configs)
        return arguments.get(name, next((x for x in values if x is not None), None))

    if not isinstance(_own_generate(model), functools.partial):
        coverage.check_arguments(model, setting)
    else:
        raise coverage.NotCovered("the model has a generate of its own")
    # transformers gives neither of these two to another loop.
    streamer, tokenizer = arguments.pop("streamer", None), arguments.get("tokenizer")
    if (strings := setting("stop_strings")) is not None and tokenizer is not None:
        own = arguments.get("stopping_criteria") or []
        if not any(type(criterion) is StopStringCriteria for criterion in own):
            own = [StopStringCriteria(tokenizer, strings), *own]
        arguments |= {
            "stop_strings": None,
            "stopping_criteria": StoppingCriteriaList(own),
        }

    def loop(model: Any, input_ids: torch.Tensor, **prepared: Any) -> Any:
        with _plain_tensors():
            request = Request(model, input_ids, streamer, **prepared)
            return request.warm_up(warm_to) if warm_to else request.run()

    return _own_generate(model)(**arguments | {"custom_generate": loop})


def _own_generate(model: Any) -> Any:
    """Return ``model.generate`` as it was before anyone put this adapter in its place."""
    own, kind = vars(model).get("generate"), type(model)
    # transformers sets such a partial for a repository that brings its own code.
    is_remote = isinstance(own, functools.partial) and own.func is not generate
    return (
        own if is_remote and "model" in own.keywords else kind.generate.__get__(model)
    )  # type: ignore[union-attr]


@contextlib.contextmanager
def _plain_tensors() -> Iterator[None]:
    """What is kept between requests must serve inside and outside ``inference_mode``."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _require_patched_torch() -> None:
    if not hasattr(torch.compiler, "mark_region"):
        raise TillerError(
            "torch_tiller.transformers needs the patched torch. Start the program with "
            "torch-tiller run PROGRAM.py, or run torch-tiller enable once."
        )

"""The adapter on a model with real weights, which is downloaded."""

import functools
from unittest import mock

import pytest
import transformers as tf

import torch
from torch_tiller.transformers import decoder, generate


NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def pipeline():
    return tf.pipeline("text-generation", NAME, dtype=torch.float32, device="cpu")


def test_a_pipeline_gives_the_same_greedy_text_and_stops_at_a_string(pipeline):
    model, chat = (
        pipeline.model,
        [{"role": "user", "content": "Name three rivers, and say where they are."}],
    )
    asks = [{}, {"stop_strings": [","], "tokenizer": pipeline.tokenizer}]

    def answers():
        results = (
            pipeline(chat, max_new_tokens=24, do_sample=False, **ask) for ask in asks
        )
        return [result[0]["generated_text"][-1]["content"] for result in results]

    want = answers()
    with mock.patch.object(model, "generate", functools.partial(generate, model)):
        assert (
            answers() == want
            and len(want[1]) < len(want[0])
            and decoder._decoders[model]
        )


def test_sampled_tokens_have_transformers_distribution(pipeline):
    model, inputs = (
        pipeline.model,
        pipeline.tokenizer("My favourite animal is the", return_tensors="pt"),
    )
    ask = {
        **inputs,
        "do_sample": True,
        "temperature": 0.9,
        "top_k": 12,
        "top_p": 0.9,
        "max_new_tokens": 1,
    }
    scores = model.generate(
        **ask, output_scores=True, return_dict_in_generate=True
    ).scores[0]
    expected, draws = scores[0].softmax(0), 1500
    torch.manual_seed(0)
    first = generate(model, **ask)[0, -1]
    # The prompt is read once, and the compiled choice is repeated on its logits.
    (own,) = decoder._decoders[model]
    (variant,) = (x for x in own._choosers if x.samples)
    counts = torch.zeros_like(expected)
    for _ in range(draws):
        own.state.noise.exponential_()
        own.state.is_open.fill_(True)
        own.choose(variant)
        counts[own.state.report[0]] += 1
    kept = expected > 0
    chi_squared = (
        (counts - draws * expected)[kept] ** 2 / (draws * expected[kept])
    ).sum()
    # With at most 11 degrees of freedom, chance exceeds this once in a thousand.
    assert (
        kept[first]
        and not counts[~kept].any()
        and kept.sum() > 3
        and chi_squared < 31.3
    )

import random

import pytest
import torch
from transformers import generation

from compute.sampling import NONE_ALLOWED, NOT_FINITE, Draw, Drawer

VOCABULARY, DRAWS = 203, 20_000


def draw_many(logits, count=DRAWS, **settings):
    noises = random.Random(0)
    draws = [Draw(logits, len(logits), len(logits), noise=noises.getrandbits(63), **settings) for _ in range(count)]
    return torch.from_numpy(Drawer(count)(draws)["token"].copy())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 1e-9},
        {"min_p": 0.1},
        {"typical_p": 0.5},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.02, "typical_p": 0.8},
    ],
)
def test_draws_follow_transformers_distribution(settings):
    warpers = {
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
        "typical_p": generation.TypicalLogitsWarper,
    }
    logits = torch.randn(VOCABULARY) * 1.5
    scores = logits[None] / 0.8
    for name, value in settings.items():
        scores = warpers[name](value)(None, scores)
    expected = scores[0].softmax(0) * DRAWS
    counts = draw_many(logits, temperature=0.8, **settings).bincount(minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 3).all()


def test_penalties_and_bias_reorder_a_greedy_choice():
    history, tokens = torch.tensor([5, 9, 9, 30, 30, 30, 7]), torch.tensor([7, 100])
    values, counts = torch.tensor([0.7, 1.1]), history[3:].bincount(minlength=VOCABULARY)
    for _ in range(50):
        logits = torch.randn(VOCABULARY) * 0.3
        logits[history] += torch.rand(7) * 2
        expected = generation.RepetitionPenaltyLogitsProcessor(1.3)(
            history[None], logits.index_add(0, tokens, values)[None]
        )
        expected = expected[0] - 0.2 * (counts > 0) - 0.15 * counts
        chosen = draw_many(
            logits, 1, history=history, length=7, prompt_length=3, bias_tokens=tokens, bias_values=values, biases=2,
            repetition_penalty=1.3, presence_penalty=0.2, frequency_penalty=0.15,
        )  # fmt: skip
        assert chosen == expected.argmax()


def test_logprobs_describe_the_raw_logits():
    logits = torch.randn(50_001)
    [result] = Drawer(1)([Draw(logits, len(logits), len(logits), top_count=20, temperature=0.3, top_k=2)])
    assert result["log_total"] == pytest.approx(logits.logsumexp(0).item(), abs=1e-5)
    assert result["top"][: result["listed"]].tolist() == logits.topk(20).indices.tolist()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_surplus_rows_and_forbidden_tokens_are_never_chosen(temperature):
    logits = torch.arange(70.0) * 30
    allowed = torch.tensor([1 << 3, 1 << 17, 1 << 5], dtype=torch.int32)
    draws = [Draw(logits, 70, 66, allowed=mask, temperature=temperature) for mask in (None, allowed, allowed * 0)]
    assert Drawer(3)(draws)["token"].tolist() == [65, 49, NONE_ALLOWED]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_logits_are_reported(bad):
    logits = torch.randn(VOCABULARY)
    logits[77] = bad
    assert draw_many(logits, 1) == NOT_FINITE

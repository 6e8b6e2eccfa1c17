from contextlib import closing

import pytest
import torch

from benchmarks.logits import logits_of
from configs.settings import load_settings
from engine.assembly import assemble
from engine.engine import Engine
from engine.request import Request, Sampling
from tests.servers import GPT2, SMOL
from tests.tiny import reference_model

SUBJECTS = ["The moon", "def fibonacci(n):\n", "In 1905, a clerk in Bern", "Dear committee, " * 30]
TEXTS = [subject + ending for subject in SUBJECTS for ending in ("", " and then", " 🙂 naïve", "\n\n1.")]


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def pair(request):
    with closing(Engine(load_settings(model=request.param))) as engine:
        yield engine, reference_model(request.param)


def transformers_reply(reference, prompt, **options):
    tokens = torch.tensor([prompt])
    output = reference.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **options)
    return output[0, len(prompt) :].tolist()


def test_greedy_tokens_equal_transformers_alone_and_among_sixteen(pair):
    engine, reference = pair
    requests = [Request(prompt=engine.prompts.from_text(text), max_tokens=16, top_logprobs=3) for text in TEXTS]
    together = engine.generate(requests)
    for request, reply in zip(requests, together, strict=True):
        assert [token.id for token in reply.tokens] == transformers_reply(reference, request.prompt, max_new_tokens=16)
        assert engine.generate([request])[0].tokens == reply.tokens


def test_logits_are_within_a_thousandth_alone_and_among_sixteen(pair):
    engine, _ = pair
    # On gpt2's repeated prompt, transformers' own eager and SDPA attention differ by 2e-3 in fp32.
    reference = reference_model(engine.settings.model).double()
    parts, prompts = assemble(engine.settings), [engine.prompts.from_text(text) for text in TEXTS]
    assert parts.runner.name == "fused"
    for prompt, logits in zip(prompts, logits_of(parts, prompts), strict=True):
        torch.testing.assert_close(logits.double(), reference(torch.tensor([prompt])).logits[0], atol=1e-3, rtol=0)
        assert logits_of(parts, [prompt])[0].equal(logits)


@pytest.mark.parametrize(("beams", "penalty"), [(2, 1.0), (4, 1.05)])
def test_beam_search_equals_transformers(pair, beams, penalty):
    engine, reference = pair
    prompts = [engine.prompts.from_text(text) for text in SUBJECTS[:3]]
    if engine.prompts.has_template:  # this one ends by itself
        prompts.append(engine.prompts.from_messages([{"role": "user", "content": "What is the capital of Spain?"}]))
    sampling = Sampling(repetition_penalty=penalty)
    replies = engine.generate([Request(prompt=p, max_tokens=20, beams=beams, sampling=sampling) for p in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = transformers_reply(reference, prompt, max_new_tokens=20, num_beams=beams, repetition_penalty=penalty)
        assert [token.id for token in reply.tokens] == expected
    assert engine.describe()["memory"]["kv_used_bytes"] == 0


def test_overlapping_seeded_requests_match_their_solo_runs(pair):
    engine, _ = pair
    prompt = engine.prompts.from_text("Once upon a time")
    requests = [Request(prompt=prompt, max_tokens=24, sampling=Sampling(temperature=1, seed=seed)) for seed in range(4)]
    together = engine.generate(requests)
    assert len({reply.text for reply in together}) == 4
    assert [engine.generate([request])[0].tokens for request in requests] == [reply.tokens for reply in together]


# gpt2's logits are differences of numbers near 100, which magnifies rounding in its head.
KL_LIMITS = {
    "cpu-bf16": {SMOL: 3e-4, GPT2: 0.01},
    "cpu-int8": {SMOL: 5e-3, GPT2: 0.02},
    "cpu-int4": {SMOL: 0.45, GPT2: 0.25},
}


@pytest.mark.parametrize("tier", KL_LIMITS)
def test_approximate_tiers_stay_close_and_ignore_batching(pair, tier):
    engine, reference = pair
    limit = KL_LIMITS[tier][engine.settings.model]
    parts = assemble(load_settings(model=engine.settings.model, tier=tier))
    prompts = [engine.prompts.from_text(text) for text in TEXTS[:12]]
    together = logits_of(parts, prompts)
    expected = torch.cat([reference(torch.tensor([prompt])).logits[0] for prompt in prompts]).log_softmax(1)
    assert (expected.exp() * (expected - torch.cat(together).log_softmax(1))).sum(1).mean() < limit
    parts.scheduler.max_tokens = 3
    assert all(logits_of(parts, [p])[0].equal(logits) for p, logits in zip(prompts, together, strict=True))

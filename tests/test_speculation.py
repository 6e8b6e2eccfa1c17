from dataclasses import replace

import pytest

from configs.settings import SettingsError
from engine.request import Request, Sampling
from engine.speculation.costs import Costs
from tests.servers import GPT2, SMOL, wait_for
from tests.tiny import random_prompts, save_tiny, tiny_config

QUOTE = "Repeat exactly: The quick brown fox jumps over the lazy dog, while the cat watches from the wall."
SAMPLINGS = [Sampling(), Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1, seed=3)]


@pytest.fixture
def eager(monkeypatch):
    """Guess whatever it costs, so that no test depends on timing."""
    monkeypatch.setattr(Costs, "token_worth", lambda self, sequences: 1e3 if sequences in self._plain else None)


def requests_for(engine):
    prompts = [engine.prompts.from_messages([{"role": "user", "content": text}]) for text in (QUOTE, "Describe rain.")]
    return [
        Request(prompt=p, max_tokens=40, sampling=s, top_logprobs=2, stop=("wall",)) for p in prompts for s in SAMPLINGS
    ]


@pytest.mark.parametrize("source", ["ngram", "self", SMOL])
def test_no_source_of_drafts_and_no_cache_changes_a_bit(start, eager, source):
    plain, engine = start(SMOL, speculate="off", prefix_cache=0), start(SMOL, speculate=source)
    wait_for(lambda: any(drafter.ready for drafter in engine.parts.speculator.drafters))
    requests = requests_for(plain)
    expected = plain.generate(requests)
    assert not any(reply.finish.cached_tokens for reply in expected)
    for replies in ([engine.generate([request])[0] for request in requests], engine.generate(requests)):
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    assert all(reply.finish.cached_tokens >= 32 for reply in replies)
    drafts = engine.describe()["drafts"]
    assert drafts["guessed"] > drafts["accepted"] > 40
    assert engine.describe()["memory"]["kv_used_bytes"] == 0


@pytest.mark.parametrize("model_type", ["mistral", "cohere", "mixtral"])
def test_drafts_cross_windows_and_reach_the_end_of_the_context(tmp_path, start, eager, model_type):
    folder = save_tiny(tmp_path, tiny_config(model_type))
    engine, requests = (
        start(folder, speculate="self"),
        [Request(prompt=p, ignore_eos=True) for p in random_prompts(200, 190)],
    )
    wait_for(lambda: any(drafter.ready for drafter in engine.parts.speculator.drafters))
    assert [r.text for r in engine.generate(requests)] == [
        r.text for r in start(folder, speculate="off").generate(requests)
    ]
    assert engine.describe()["drafts"]["accepted"] > 20


def test_owners_share_neither_prompts_nor_drafts(llama, start, eager):
    engine = start(llama)
    request = Request(
        prompt=random_prompts(40)[0], max_tokens=60, ignore_eos=True, sampling=Sampling(temperature=9, seed=1)
    )
    seen = []
    for owner in ("one", "two", "one"):
        before = engine.describe()["drafts"]["accepted"]
        [reply] = engine.generate([replace(request, owner=owner)])
        seen.append((reply.finish.cached_tokens, engine.describe()["drafts"]["accepted"] - before > 30))
    assert seen == [(0, False), (0, False), (32, True)]


def test_guessing_stops_when_a_check_costs_as_much_as_a_token():
    costs = Costs()
    costs.note_prefill(100, 1.0)
    costs.note_decode(1, 0, 1, 0.1, 0.1)
    assert costs.check < 0.2 * costs.token_worth(1)
    costs.note_decode(16, 0, 16, 0.16, 0.16)
    assert costs.check >= 0.99 * costs.token_worth(16)


def test_a_draft_model_needs_the_same_tokenizer(start):
    with pytest.raises(SettingsError, match="another tokenizer"):
        start(SMOL, speculate=GPT2)

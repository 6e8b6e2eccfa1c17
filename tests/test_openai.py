import json

import openai
import pytest
import torch
import transformers

from tests.servers import SMOL, running_server
from tests.tiny import reference_model

TURNS = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_chat_streamed_or_not(client):
    whole = client.chat.completions.create(model="any", messages=TURNS, temperature=0)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )
    *chunks, last = client.chat.completions.create(
        model="any", messages=TURNS, temperature=0, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks if chunk.choices[0].delta.role] == ["assistant"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_the_forms_that_clients_send(client, server):
    plain = [{"role": "system", "content": "Be brief."}, *TURNS]
    fancy = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}], "name": None}, *TURNS]
    one = client.chat.completions.create(model="x", messages=plain, max_tokens=4, seed=5, user="someone")
    two = server.ok("/v1/chat/completions", messages=fancy, max_completion_tokens=4, seed=5, stop=None, tools=None)
    [choice] = two["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (one.choices[0].message.content, "length")


def test_several_choices_with_logprobs(client):
    options = {"model": "x", "messages": TURNS, "n": 3, "seed": 2, "temperature": 1.5, "max_tokens": 12}
    whole = client.chat.completions.create(**options, logprobs=True, top_logprobs=2)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3
    for choice in whole.choices:
        spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert spelled.decode(errors="replace") == choice.message.content
        assert all(entry.top_logprobs[0].logprob >= entry.logprob for entry in choice.logprobs.content)
    streamed = [""] * 3
    for chunk in client.chat.completions.create(**options, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_completions_are_not_templated(client):
    options = {"model": "x", "prompt": "The capital of France is", "temperature": 0, "stop": ["."]}
    whole = client.completions.create(**options)
    assert (whole.choices[0].text, whole.usage.prompt_tokens) == (" Paris", 5)
    assert "".join(c.choices[0].text for c in client.completions.create(**options, stream=True, echo=True)).endswith(
        "is Paris"
    )
    banned = {str(transformers.AutoTokenizer.from_pretrained(SMOL).encode(" Paris")[0]): -100}
    assert not client.completions.create(**options, logit_bias=banned).choices[0].text.startswith(" Paris")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_before_penalties(client, max_tokens):
    prompts, reference = [[504, 3575, 282, 4649, 314], list(range(300, 500))], reference_model(SMOL)
    reply = client.completions.create(
        model="x", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0, presence_penalty=2
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
        first, *scores = choice.logprobs.token_logprobs
        assert (first, len(scores)) == (None, len(prompt) - 1 + max_tokens)
        assert scores[: len(expected)] == pytest.approx(expected.tolist(), abs=1e-3)
        assert not max_tokens or scores[-1] == max(choice.logprobs.top_logprobs[-1].values())


def test_min_tokens_and_best_of(client):
    reply = client.chat.completions.create(
        model="x", messages=TURNS, temperature=0, max_tokens=20, extra_body={"min_tokens": 15}
    )
    assert reply.usage.completion_tokens > 15
    options = {"model": "x", "prompt": "Once", "seed": 1, "logprobs": 0, "max_tokens": 6}
    every = client.completions.create(**options, n=4).choices
    [best] = client.completions.create(**options, best_of=4).choices
    assert best.text == max(every, key=lambda choice: sum(choice.logprobs.token_logprobs)).text


def test_a_truncated_prompt_has_room_for_the_default_reply(server):
    usage = server.ok("/v1/completions", prompt=[5] * 9000, truncate_prompt_tokens=4, ignore_eos=True)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (4, 16)


def test_models(client):
    assert [model.id for model in client.models.list()] == [SMOL] == [client.models.retrieve(SMOL).id]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("chat/completions", {}, "messages"),
        ("chat/completions", {"messages": [{"role": "human", "content": "x"}]}, "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content.0",
        ),
        ("chat/completions", {"messages": TURNS, "temperature": float("nan")}, "temperature"),
        ("chat/completions", {"messages": TURNS, "n": 10**6}, "n"),
        ("chat/completions", {"messages": TURNS, "stop": ["x"] * 1000}, "stop"),
        ("chat/completions", {"messages": TURNS, "max_tokens": 9000}, "max_tokens"),
        ("chat/completions", {"messages": TURNS, "logit_bias": {"99999": 1}}, "logit_bias"),
        ("chat/completions", {"messages": TURNS, "chat_template": "{{ 1 }}"}, "chat_template"),
        (
            "chat/completions",
            {"messages": TURNS, "chat_template_kwargs": {"chat_template": "x"}},
            "chat_template_kwargs",
        ),
        ("completions", {"prompt": [1, -1]}, "prompt"),
        ("responses", {"input": "x", "stop": ["y"]}, "stop"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": "x", "suffix": "y"}, "suffix"),
    ],
)
def test_a_bad_request_names_its_field(server, path, body, named):
    response = server.post(f"/v1/{path}", content=json.dumps(body), headers={"content-type": "application/json"})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(named)
    assert named in error["message"]


def test_the_request_wins_then_the_file_then_the_protocol(llama):
    (llama / "generation_config.json").write_text(json.dumps({"repetition_penalty": 5.0, "temperature": 9.0}))
    with running_server(llama) as server:

        def text(**fields):
            return server.ok("/v1/completions", prompt="abc", seed=1, max_tokens=60, ignore_eos=True, **fields)[
                "choices"
            ][0]["text"]

        [echoed] = server.ok("/v1/completions", prompt="abc", echo=True, logprobs=0, max_tokens=0)["choices"]
        assert (echoed["text"], echoed["logprobs"]["text_offset"]) == ("abc", [0, 0, 1, 2])  # the first is BOS
        assert text() == text(temperature=9, repetition_penalty=5) != text(temperature=0)
        assert (
            text(temperature=0)
            == text(temperature=0, repetition_penalty=5)
            != text(temperature=0, repetition_penalty=1)
        )

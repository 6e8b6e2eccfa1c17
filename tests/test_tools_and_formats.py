import json
import re
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient

from engine.request import Constraint, Conversation, Request, Sampling
from engine.speculation.costs import Costs
from tests.servers import wait_for
from tests.tiny import TEMPLATE

ASK = [{"role": "user", "content": "What is the weather in Paris?"}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


class Trip(pydantic.BaseModel):
    to: Place  # makes the schema use a reference
    by_train: bool


WEATHER = {"name": "weather", "description": "Looks up the weather", "parameters": Trip.model_json_schema()}
TOOLS = [
    {"type": "function", "function": WEATHER},
    {"type": "function", "function": {"name": "time", "parameters": {"properties": {}}}},
]


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)


def test_json_schema_through_each_client(client, server):
    assert isinstance(
        client.chat.completions.parse(model="x", messages=ASK, response_format=Trip).choices[0].message.parsed, Trip
    )
    assert isinstance(client.responses.parse(model="x", input="Plan a trip", text_format=Trip).output_parsed, Trip)
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "trip", "schema": Trip.model_json_schema()},
    }
    Trip.model_validate_json(
        InferenceClient(server.url)
        .chat_completion(ASK, response_format=schema, temperature=0)
        .choices[0]
        .message.content
    )
    reply = client.chat.completions.create(
        model="x", messages=ASK, response_format={"type": "json_object"}, max_tokens=3
    )
    assert reply.choices[0].message.content.startswith("{")


def test_regex_and_choice(client, server):
    text = InferenceClient(f"{server.url}/generate").text_generation(
        "Call", grammar={"type": "regex", "value": r"\d{3}-\d{2}"}
    )
    assert re.fullmatch(r"\d{3}-\d{2}", text)
    choices = ['sí "así"', "nein"]
    reply = client.completions.create(
        model="x", prompt="Well?", n=6, extra_body={"structured_outputs": {"choice": choices}}
    )
    assert {choice.text for choice in reply.choices} <= set(choices)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}},
            "response_format",
        ),
        ({"response_format": {"type": "json_object", "schema": {"enum": list(range(10**5))}}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
    ],
)
def test_what_cannot_be_enforced_is_refused(server, fields, named):
    response = server.post("/v1/chat/completions", json={"messages": ASK, **fields})
    assert (response.status_code, response.json()["error"]["param"][: len(named)]) == (400, named)


def test_a_named_tool_is_enforced_streamed_or_not_and_taken_back(client, server):
    options = {"model": "x", "messages": ASK, "tools": TOOLS, "temperature": 0, "max_tokens": 60}
    named = {"type": "function", "function": {"name": "weather"}}
    [choice] = client.chat.completions.create(**options, tool_choice=named).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    Trip.model_validate_json(call.function.arguments)
    chunks = client.chat.completions.create(**options, tool_choice=named, stream=True)
    [delta] = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (delta.index, delta.function.arguments) == (0, call.function.arguments)
    assert client.chat.completions.create(**options, tool_choice="required").choices[0].message.tool_calls

    later = [*ASK, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}]
    assert client.chat.completions.create(**options | {"messages": later}).choices[0].message.content
    seen = server.ok("/chat_tokenize", messages=later, tools=TOOLS)["templated_text"]
    assert all(text in seen for text in ("Looks up the weather", call.function.arguments, "Sleet"))


@pytest.mark.parametrize(("opening", "called"), [("{", True), ("[", False)])
def test_tools_beside_a_format_give_a_valid_call_or_a_valid_answer(server, opening, called):
    bias = {server.ok("/tokenize", prompt=opening)["tokens"][0]: 100}
    fields = {"messages": ASK, "tools": TOOLS[:1], "guided_json": {"const": [1]}, "logit_bias": bias}
    message = server.ok("/v1/chat/completions", **fields, temperature=0, max_tokens=60)["choices"][0]["message"]
    if called:
        Trip.model_validate_json(message["tool_calls"][0]["function"]["arguments"])
    else:
        assert json.loads(message["content"]) == [1]


def test_a_template_s_own_tools_and_opened_reasoning(llama, start):
    (llama / "chat_template.jinja").write_text(
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + TEMPLATE + "<think>"
    )
    engine = start(llama)
    turn = engine.chat.turn(Conversation(messages=ASK, tools=TOOLS))
    assert engine.vocabulary.decode(turn.prompt).startswith("weathertime<s>")
    assert [(p.kind, p.text) for p in turn.new_reader().read("a</think>b", last=True)] == [
        ("reasoning", "a"),
        ("content", "b"),
    ]
    forced = engine.chat.turn(Conversation(messages=ASK, tools=TOOLS, tool_choice="required"))
    assert engine.vocabulary.decode(forced.prompt).endswith("<think></think>\n\n")


@pytest.mark.parametrize("source", ["ngram", "self"])
def test_a_grammar_gives_the_same_reply_with_speculation(llama, start, monkeypatch, source):
    monkeypatch.setattr(Costs, "token_worth", lambda self, sequences: 1e3 if sequences in self._plain else None)
    replies, schema = [], {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 9, "maxItems": 9}
    for speculate in ("off", source):
        engine = start(llama, speculate=speculate)
        wait_for(lambda e=engine: not e.parts.speculator or any(d.ready for d in e.parts.speculator.drafters))
        grammar = engine.grammars.compile(Constraint("json", schema, "x"))
        requests = [Request(prompt=[5], grammar=grammar, sampling=Sampling(temperature=1, seed=n)) for n in range(3)]
        replies.append([engine.generate([request])[0] for request in requests])
    assert replies[0] == replies[1]
    assert all(len(json.loads(reply.text)) == 9 for reply in replies[1])
    assert engine.describe()["drafts"]["accepted"] > 30


def test_responses_streamed_or_not(client):
    options = {"model": "x", "input": "What is the capital of France?", "instructions": "Be brief.", "temperature": 0}
    whole = client.responses.create(**options)
    with client.responses.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == whole.output_text
    assert (whole.status, "Paris" in whole.output_text) == ("completed", True)
    assert client.responses.create(**options, max_output_tokens=2).incomplete_details.reason == "max_output_tokens"
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(**options, previous_response_id="resp_1")

    tools = {"model": "x", "tools": [{"type": "function", **WEATHER}], "temperature": 0, "max_output_tokens": 60}
    with client.responses.stream(**tools, input=ASK, tool_choice="required") as stream:
        [call] = stream.get_final_response().output
    Trip.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"}
    assert client.responses.create(**tools, input=[*ASK, call.model_dump(), result]).output_text


def test_anthropic_messages_streamed_or_not(claude):
    asked = {
        "model": "x",
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "system": "Be brief.",
    }
    options = asked | {"max_tokens": 30, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(**options)
    assert ("Paris" in whole.content[0].text, whole.stop_reason) == (True, "end_turn")
    assert (
        claude.messages.count_tokens(**asked).input_tokens
        == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    )
    with claude.messages.stream(**options, stop_sequences=["Paris"]) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text.partition("Paris")[0]
        assert stream.get_final_message().stop_sequence == "Paris"
    with pytest.raises(anthropic.BadRequestError, match="max_tokens") as caught:
        claude.messages.create(**options | {"max_tokens": 9000})
    assert caught.value.body["type"] == "error"


def test_anthropic_tools(claude):
    options = {"model": "x", "max_tokens": 60, "tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}]}
    with claude.messages.stream(**options, messages=ASK, tool_choice={"type": "any"}) as stream:
        message = stream.get_final_message()
    [use] = message.content
    assert (message.stop_reason, bool(Trip.model_validate(use.input))) == ("tool_use", True)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Sleet"}]}
    assert claude.messages.create(**options, messages=[*ASK, {"role": "assistant", "content": [use]}, result]).content


def test_tokenising_routes(server):
    spans = server.ok("/tokenize", inputs="Hello world")
    assert [(span["text"], span["start"]) for span in spans] == [("Hello", 0), (" world", 5)]
    tokens = server.ok("/tokenize", prompt="Hello world")["tokens"]
    assert (tokens, server.ok("/detokenize", tokens=tokens)) == (
        [span["id"] for span in spans],
        {"prompt": "Hello world"},
    )
    assert server.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_a_template_that_only_mentions_tools_still_gets_them(llama, start):
    (llama / "chat_template.jinja").write_text("{% if 'tools' in messages[0] %}unused{% endif %}" + TEMPLATE)
    engine = start(llama)
    assert "Looks up" in engine.vocabulary.decode(engine.chat.prompt(Conversation(messages=ASK, tools=TOOLS)))


def test_a_template_that_writes_calls_but_not_tools_gets_each_call_once(llama, start):
    (llama / "chat_template.jinja").write_text(TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}"))
    engine, call = start(llama), {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "clock"}}]}
    assert engine.vocabulary.decode(engine.chat.prompt(Conversation(messages=[*ASK, call]))).count("clock") == 1


def test_alternatives_that_refine_an_object_keep_its_other_properties(server):
    schema = {"type": "object", "properties": {"kind": {}, "x": {"const": 1}}, "required": ["kind", "x"]}
    schema["anyOf"] = [{"properties": {"kind": {"const": "a"}}}]
    reply = server.ok("/v1/completions", prompt="x", guided_json=schema, temperature=0, max_tokens=12)
    assert reply["choices"][0]["text"].startswith('{"kind": "a", "x": 1')

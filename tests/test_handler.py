import json

import pytest

from engine.request import RequestError
from handler import EndpointHandler
from tests.servers import SMOL

QUESTION = "What is the capital of France?"
GREEDY = {"temperature": 0, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def handler():
    made = EndpointHandler(SMOL)
    yield made
    made.engine.close()


def test_defaults_and_the_reply_s_shape(handler):
    reply = handler({"inputs": QUESTION, "parameters": {"seed": 1, "top_k": None}})
    assert "Paris" in reply["generated_text"]
    assert reply["total_tokens"] == reply["input_tokens"] + reply["generated_tokens"]
    assert reply["params"] == {
        **{"max_new_tokens": 512, "temperature": 0.2, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.05},
        **{"num_beams": 1, "do_sample": True, "seed": 1, "stop": [], "max_input_tokens": None},
    }


def test_every_form_of_input_and_both_routes_agree(handler, server):
    turns = [{"role": "user", "content": QUESTION}]
    expected = handler({"inputs": QUESTION, "parameters": GREEDY})
    for data in ({"prompt": QUESTION}, {"messages": turns}, {"inputs": turns}, {"inputs": "unused", "messages": turns}):
        assert handler(data | {"parameters": GREEDY}) == expected == server.ok("/", **data, parameters=GREEDY)
    assert server.ok("/predict", inputs=["Hi", QUESTION], parameters=GREEDY)[1] == expected
    chat = server.ok("/v1/chat/completions", messages=turns, temperature=0, max_tokens=12, repetition_penalty=1.05)
    assert chat["choices"][0]["message"]["content"] == expected["generated_text"]


def test_calls_and_their_results_make_the_prompt_that_they_do_in_a_chat(handler, server):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": "{}"}}]}
    turns = [{"role": "user", "content": "Is it dry?"}, call, {"role": "tool", "content": "Sleet"}]
    reply = handler({"messages": turns, "parameters": {"max_new_tokens": 1}})
    assert reply["input_tokens"] == len(server.ok("/chat_tokenize", messages=turns)["tokenize_response"])


@pytest.mark.parametrize("beams", [1, 3])
def test_a_stop_is_removed(handler, beams):
    reply = handler({"inputs": QUESTION, "parameters": GREEDY | {"stop": "Pari", "num_beams": beams}})
    assert (reply["generated_text"], reply["finish_reason"]) == ("The capital of France is ", "stop_sequence")


def test_a_prompt_is_cut_only_on_request_and_at_its_start(handler):
    long = "filler " * 9000 + QUESTION
    with pytest.raises(RequestError, match="context holds 8192"):
        handler({"inputs": long})
    reply = handler({"inputs": long, "parameters": GREEDY | {"max_input_tokens": 14}})
    assert (reply["input_tokens"], reply["truncated_tokens"] > 9000) == (14, True)
    assert "Paris" in reply["generated_text"]


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ({}, "inputs"),
        ({"inputs": ""}, "inputs"),
        ({"inputs": 5}, "inputs"),
        ({"inputs": "x", "prompt": "y"}, "not both"),
        ({"inputs": ["x"] * 129}, "limit is 128"),
        ({"inputs": "x", "temperature": 0}, "parameters.temperature"),
        ({"messages": [{"role": "user", "content": "x"}], "max_tokens": 2}, "parameters.max_new_tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "Only text"),
        ({"messages": [{"role": "User", "content": "x"}]}, "lower case"),
        ({"inputs": "x", "parameters": {"temperature": float("nan")}}, "temperature"),
        ({"inputs": "x", "parameters": {"no_repeat_ngram_size": 2}}, "no_repeat_ngram_size"),
        ({"inputs": "x", "parameters": {"num_beams": 2, "do_sample": True}}, "do_sample"),
    ],
)
def test_failures_raise_and_name_the_field(handler, data, named):
    with pytest.raises(RequestError, match=named):
        handler(data)


def test_plain_text_without_a_template_and_defaults_before_the_file(llama):
    (llama / "chat_template.jinja").unlink()
    (llama / "generation_config.json").write_text(json.dumps({"repetition_penalty": 2.0}))
    handler = EndpointHandler(str(llama))
    reply = handler({"inputs": "abc"})
    handler.engine.close()
    assert (reply["input_tokens"], reply["params"]["max_new_tokens"], reply["params"]["repetition_penalty"]) == (
        4,
        252,
        1.05,
    )

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.servers import running_server

PROMPT = "The capital of France is"


def test_inference_client_at_the_root(server):
    client, question = InferenceClient(server.url), "What is the capital of France?"
    reply = client.text_generation(question, do_sample=False, details=True)
    assert (reply.generated_text[:31], reply.details.finish_reason) == ("The capital of France is Paris.", "eos_token")
    assert reply.details.tokens[-1].special
    assert "".join(client.text_generation(question, do_sample=False, stream=True)) == reply.generated_text
    chat = client.chat_completion([{"role": "user", "content": question}], temperature=0, max_tokens=7)
    assert chat.choices[0].message.content == reply.generated_text[:31]
    with pytest.raises(ValidationError, match="top_p"):
        client.text_generation(question, top_p=3)


def test_generate_is_raw_and_keeps_its_stop(server):
    reply = InferenceClient(f"{server.url}/generate").text_generation(
        PROMPT, stop=["."], details=True, decoder_input_details=True, top_n_tokens=2
    )
    assert (reply.generated_text, reply.details.finish_reason) == (" Paris.", "stop_sequence")
    assert ("".join(token.text for token in reply.details.prefill), reply.details.prefill[0].logprob) == (PROMPT, None)
    assert [top[0]["id"] for top in reply.details.top_tokens] == [token.id for token in reply.details.tokens]


def test_generate_stream_has_an_event_for_each_token(server):
    parameters = {"max_new_tokens": 5, "details": True, "seed": None}
    *earlier, last = server.events("/generate_stream", inputs=PROMPT, parameters=parameters)
    assert [(event["index"], event["generated_text"]) for event in earlier] == [(n, None) for n in range(1, 5)]
    assert last["details"] == {"finish_reason": "length", "generated_tokens": 5, "seed": None, "input_length": 5}
    response = server.post("/generate", json={"inputs": PROMPT, "parameters": parameters})
    assert (
        "".join(e["token"]["text"] for e in (*earlier, last))
        == last["generated_text"]
        == response.json()["generated_text"]
    )
    assert (response.headers["x-prompt-tokens"], response.headers["x-generated-tokens"]) == ("5", "5")


def test_best_of_and_truncate(server):
    parameters = {"best_of": 3, "temperature": 1.3, "max_new_tokens": 4, "truncate": 2, "decoder_input_details": True}
    details = server.ok("/generate", inputs=PROMPT, parameters=parameters)["details"]
    means = [
        sum(t["logprob"] for t in d["tokens"]) / len(d["tokens"]) for d in (details, *details["best_of_sequences"])
    ]
    assert (len(means), means[0]) == (3, max(means))
    assert [token["text"] for token in details["prefill"]] == [" France", " is"]


@pytest.mark.parametrize(
    ("parameters", "named"), [({"max_new_tokens": 9000}, "max_new_tokens"), ({"watermark": True}, "watermark")]
)
def test_errors_have_tgi_s_shape(server, parameters, named):
    response = server.post("/generate", json={"inputs": PROMPT, "parameters": parameters})
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert named in response.json()["error"]


def test_a_setting_makes_the_root_pure_tgi(llama):
    with running_server(llama, "--pure-tgi") as server:
        [reply] = server.ok("/", inputs="abc", parameters={"max_new_tokens": 3})
        assert (
            reply["generated_text"]
            == "abc" + server.ok("/generate", inputs="abc", parameters={"max_new_tokens": 3})["generated_text"]
        )

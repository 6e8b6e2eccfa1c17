"""Generated requests and checkpoints. HYPOTHESIS_EXAMPLES=300 makes a longer search."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from loaders.checkpoint import DTYPES, Checkpoint
from loaders.errors import CheckpointError
from tests.servers import EXAMPLES, server_in_a_thread, wait_for
from tests.tiny import save_tiny, tiny_config

ROUTES = ["/", "/generate", "/generate_stream", "/invocations", "/tokenize", "/chat_tokenize", "/detokenize"]
ROUTES += [f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "embeddings", "messages")]
ROUTES += ["/v1/messages/count_tokens", "/v1/models/{name}"]
searching = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory):
    with server_in_a_thread(save_tiny(tmp_path_factory.mktemp("llama"), tiny_config("llama"))) as server:
        server.spec = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
        yield server


def assert_unharmed(server):
    wait_for(lambda: not server.requests(), seconds=30)
    metrics = server.metrics()
    assert (server.health(), metrics["tierserve_kv_used_bytes"], metrics["tierserve_stream_errors_total"]) == (
        200,
        0,
        0,
    )


def test_every_route_that_takes_input_is_searched(tiny_server):
    paths = tiny_server.get("/openapi.json").json()["paths"]
    assert {path for path, methods in paths.items() if "post" in methods or "{" in path} == {*ROUTES, "/predict"}


@pytest.mark.parametrize("route", ROUTES)
def test_no_request_from_the_spec_or_against_it_fails_the_server(tiny_server, route):
    operation = tiny_server.spec[route]["GET" if "{" in route else "POST"]

    @searching
    @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode))
    def check(case):
        response = case.call_and_validate(checks=[not_a_server_error], timeout=60)
        assert response.status_code != 424, response.text  # TGI's status for a failed generation

    check()
    assert_unharmed(tiny_server)


def test_a_reply_ends_at_its_first_stop_streamed_or_not(tiny_server):
    body = {"prompt": "Hi", "max_tokens": 60, "seed": 1, "ignore_eos": True}
    text = tiny_server.ok("/v1/completions", **body)["choices"][0]["text"]
    passages = st.builds(lambda at, length: text[at : at + length], st.integers(0, len(text)), st.integers(1, 5))

    @searching
    @given(st.lists(passages | st.text(max_size=3) | st.builds(str.__add__, passages, st.text(max_size=1)), max_size=4))
    def check(stops):
        cut = tiny_server.ok("/v1/completions", **body, stop=stops)["choices"][0]["text"]
        events = tiny_server.events("/v1/completions", **body, stop=stops, stream=True)
        assert "".join(event["choices"][0]["text"] for event in events[:-1]) == cut
        assert not any(stop and stop in cut for stop in stops)
        assert cut == text or any(stop and text.startswith(cut + stop) for stop in stops)

    check()
    assert_unharmed(tiny_server)


NUMBERS = st.integers(0, 4) | st.sampled_from([-1, 2**31, 2**62, 2**63, 2**64 - 1, 2**64, 1.0, "1", None])
ANYTHING = st.recursive(
    NUMBERS | st.text(max_size=2), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
)


@st.composite
def shards(draw):
    """A sound file, which is then perhaps damaged in a field, in its header's bytes or in its length."""
    header, size = {}, 0
    for name in draw(st.lists(st.text(max_size=2), max_size=3, unique=True)):
        dtype, shape = draw(st.sampled_from([*DTYPES, "F6_E2M3"])), draw(st.lists(st.integers(0, 3), max_size=3))
        bits = {"F4": 4, "F6_E2M3": 6}.get(dtype) or 8 * DTYPES[dtype].itemsize
        for extent in shape:
            bits *= extent
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, size := size + bits // 8]}
        if draw(st.integers(0, 4)) == 4:
            header[name][draw(st.sampled_from(list(header[name])))] = draw(st.lists(NUMBERS, max_size=3) | ANYTHING)
    damage = draw(st.sampled_from(["", "", "metadata", "byte", "length", "cut"]))
    text = bytearray(json.dumps(header | ({"__metadata__": draw(ANYTHING)} if damage == "metadata" else {})).encode())
    if damage == "byte":
        text[draw(st.integers(0, len(text) - 1))] = draw(st.integers(0, 255))
    length = draw(st.integers(0, 2**64 - 1)) if damage == "length" else len(text)
    content = length.to_bytes(8, "little") + text + bytes(size)
    return content[: draw(st.integers(0, len(content)))] if damage == "cut" else content


@settings(searching, max_examples=20 * EXAMPLES)
@example(content=b'>\0\0\0\0\0\0\0{"": {"dtype": "F4", "shape": [2, 1], "data_offsets": [0, 1]}}\0')
@given(content=shards())
def test_a_shard_is_read_whole_or_refused_by_name(tmp_path, content):
    path = tmp_path / "x.safetensors"
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        entries = Checkpoint([path]).entries.values()
    except CheckpointError as error:
        assert "x.safetensors" in str(error) or "Tensor" in str(error)  # noqa: PT017
    else:
        assert sum(entry.size for entry in entries) == len(content) - 8 - int.from_bytes(content[:8], "little")
        assert all(entry.read().shape == entry.tensor().shape == entry.shape for entry in entries)

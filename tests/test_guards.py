"""What is refused before any model work, and what never reaches a log or a reply."""

import json
import logging
import socket

import pytest

from configs.settings import TIERS
from loaders.errors import CheckpointError
from tests.gpu.cards import card
from tests.servers import SMOL, read_all, server_in_a_thread
from tests.test_checkpoints import edit_json

JSON = {"content-type": "application/json"}
TURNS = [{"role": "user", "content": "Hi"}]


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"{", 400, "line 1 column 1"),
        (b'{"prompt": "caf\xe9"}', 400, "not UTF-8"),
        (b'{"prompt": "x", "stop": "\\ud83d"}', 400, "half of a surrogate pair"),
        (b'{"prompt": "x", "stop": "\\ude00"}', 400, "surrogate"),
        (b"[" * 100_000, 400, "200 deep"),
        (json.dumps({"prompt": "x", "guided_json": nested(5000)}).encode(), 400, "200 deep"),
        (b'{"prompt": "x", "temperature": NaN}', 400, "temperature"),
        (b'{"prompt": "x", "n": 129}', 400, "n: "),
        (json.dumps({"prompt": "x", "stop": ["y" * 1025]}).encode(), 400, "stop"),
        (b'{"prompt": [999999]}', 400, "Token ids"),
        (b" " * (5 << 20), 413, "--max-body"),
        ([b" " * (1 << 20)] * 5, 413, "--max-body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_past_a_limit_is_refused_before_any_model_work(server, content, status, cause):
    before = server.metrics()["tierserve_prompt_tokens_total"]
    response = server.post("/v1/completions", content=content, headers=JSON)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True), response.text
    assert server.metrics()["tierserve_prompt_tokens_total"] == before


@pytest.mark.parametrize("depth", [120, 190])
def test_nesting_just_within_the_limit_breaks_nothing(server, depth):
    deep = json.loads('{"a": ' * depth + "1" + "}" * depth)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(deep)}}]}
    tool = {"type": "function", "name": "f", "parameters": deep}
    for path, body in {
        "/v1/chat/completions": {"messages": [*TURNS, call | {"extra": deep}], "max_tokens": 1, "guided_json": deep},
        "/v1/responses": {"input": "x", "tools": [tool], "max_output_tokens": 1},
    }.items():
        assert server.post(path, json=body).status_code in (200, 400)


def test_a_declared_size_is_refused_before_the_body_is_sent_and_headers_have_a_limit_too(server):
    with socket.create_connection(("127.0.0.1", server.port), 10) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    with socket.create_connection(("127.0.0.1", server.port), 10) as connection:
        connection.sendall(b"GET /info HTTP/1.1\r\nCookie: ".ljust((1 << 20) + 1, b"x"))
        assert "headers are over the limit" in read_all(connection)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_body_reads_the_same_however_it_was_saved(server, encoding):
    content = '{\r\n"prompt": "café 🦜"\r\n}\r\n'.encode(encoding)
    assert server.post("/tokenize", content=content, headers=JSON).json() == server.ok("/tokenize", prompt="café 🦜")


def test_web_pages_cannot_reach_a_loopback_server(server):
    hosts = ["example.com", "127.0.0.1.example.com", "localhost:1", "[::1]:1", "192.168.0.2"]
    assert [server.get("/info", headers={"host": host}).status_code for host in hosts] == [403, 403, 200, 200, 200]
    assert "access-control-allow-origin" not in server.get("/info", headers={"origin": "http://example.com"}).headers
    assert server.options("/generate", headers={"origin": "http://example.com"}).status_code == 405
    for simple_type in ("text/plain", "application/x-www-form-urlencoded", ""):  # these need no preflight
        assert server.post("/", content='{"inputs": "x"}', headers={"content-type": simple_type}).status_code == 415


def test_named_hosts_are_allowed_and_the_default_address_is_loopback(llama):
    with server_in_a_thread(llama, allowed_hosts="LLM.example", api_key="k", public_metrics=True) as server:
        assert server.http.listener.getsockname()[0] == "127.0.0.1"
        statuses = [server.get("/metrics", headers={"host": host}).status_code for host in ("llm.example:80", "other")]
        assert (statuses, server.get("/info").status_code) == ([200, 403], 401)


@pytest.mark.parametrize("tier", TIERS)
def test_no_tier_runs_a_repository_s_code_or_loads_its_pickles_unasked(llama, start, monkeypatch, tier):
    monkeypatch.setattr("loaders.tiers.find_gpus", lambda limit: [card()])
    (llama / "own.py").write_text(f"open({str(llama / 'ran')!r}, 'w')")
    edit_json(llama / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        start(llama, tier=tier)
    edit_json(llama / "config.json", model_type="llama", auto_map={})
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="--allow-pickle"):
        start(llama, tier=tier)
    assert not (llama / "ran").exists()


def test_a_tokenizer_s_code_needs_the_opt_in_too(llama, start):
    code = f"import transformers\nopen({str(llama / 'ran')!r}, 'w')\nclass Own(transformers.TokenizersBackend): ..."
    (llama / "own.py").write_text(code)
    edit_json(llama / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        start(llama)
    assert not (llama / "ran").exists()
    start(llama, trust_remote_code=True)
    assert (llama / "ran").exists()


def test_keys_are_compared_only_in_constant_time(llama, monkeypatch):
    with server_in_a_thread(llama, api_key="key") as server:
        assert server.get("/info", headers={"x-api-key": "key"}).status_code == 200
        monkeypatch.setattr("hmac.compare_digest", lambda *_: False)
        assert server.get("/info", headers={"x-api-key": "key"}).status_code == 401


def test_keys_guard_all_but_health_and_separate_caches(llama):
    with server_in_a_thread(llama, api_key="first-key,second-key") as server:
        paths = server.get("/openapi.json", auth=("anyone", "second-key")).json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        routes += [("get", path) for path in ("/", "/docs", "/openapi.json", "/playground", "/ping", "/nothing")]
        for wrong in ("", "Bearer first-ke", "Bearer", "Basic first-key", "Basic \xe9", "first-key"):
            headers = {b"authorization": wrong.encode("latin-1")}
            open_paths = {p for method, p in routes if server.request(method, p, headers=headers).status_code != 401}
            assert open_paths == {"/health", "/ping", "/live"}

        def cached(headers):
            reply = server.post("/v1/completions", json={"prompt": "secret " * 9}, headers=headers).json()
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        keys = [{"authorization": "Bearer first-key"}, {"x-api-key": "second-key"}, {"x-api-key": "first-key"}]
        assert [cached(headers) for headers in keys] == [0, 0, 48]


def test_a_url_path_or_other_model_in_a_request_is_never_fetched_or_loaded(server, llama):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/x.json"
        for name in (url, str(llama)):
            assert server.ok("/v1/completions", model=name, prompt="x", max_tokens=1)["model"] == SMOL
            assert server.post("/generate", json={"inputs": "x", "parameters": {"adapter_id": name}}).status_code == 422
        for fields in (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]},
            {"guided_json": {"$ref": url}},
            {"guided_json": {"$ref": (llama / "config.json").as_uri()}},
            {"chat_template": str(llama / "chat_template.jinja")},
        ):
            assert server.post("/v1/chat/completions", json={"messages": TURNS} | fields).status_code == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_no_prompt_or_key_is_logged_and_no_traceback_is_sent(llama, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "tierserve")
    word = "".join(reversed("terces"))  # so that this file's own lines, in a traceback, do not hold it
    with server_in_a_thread(llama, api_key=f"{word}-key") as server:
        server.headers["x-api-key"] = f"{word}-key"
        server.ok("/v1/completions", prompt=word, stop=word, model=word)
        server.get(f"/v1/models/{word}?key={word}", headers={"x-api-key": word, "x-request-id": f"{word} x"})
        server.post("/", json={"inputs": word, "parameters": {word: 1}})
        for target, stream in (
            ("engine.prompts.Prompts.from_text", False),
            ("server.openai_common.Envelope.count", True),
        ):
            with monkeypatch.context() as broken:
                broken.setattr(target, lambda *_, **__: {}[word])
                failed = server.post("/v1/completions", json={"prompt": word, "stream": stream})
            assert (failed.status_code, "Internal error" in failed.text) == (200 if stream else 500, True)
            assert not any(leak in failed.text for leak in (word, "Traceback", "KeyError"))
    ours = [record for record in caplog.records if record.name.startswith(("tierserve", "uvicorn"))]
    assert [record.fields["error"] for record in ours if record.levelname == "ERROR"] == ["KeyError"] * 2
    assert word not in repr([vars(record) for record in ours])

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import SMOL, running_server, wait_for

ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}


def send_and_hold(server, body):
    connection, content = socket.create_connection(("127.0.0.1", server.port)), json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(head + b"Content-Length: %d\r\n\r\n%s" % (len(content), content))
    return connection


def running(server):
    return server.get("/info").json()["requests"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body", [ENDLESS, ENDLESS | {"n": 100}, ENDLESS | {"prompt": list(range(100, 7100)), "max_tokens": 1000}]
)
def test_a_client_that_leaves_is_dropped_whether_queued_prefilling_or_decoding(server, stream, body):
    with send_and_hold(server, body | {"stream": stream}):
        wait_for(lambda: running(server))
        assert server.health() == 200
    wait_for(lambda: not running(server), seconds=10)
    assert server.get("/info").json()["memory"]["kv_used_bytes"] == 0


def test_info_docs_and_the_log(server):
    info = server.get("/info").json()
    assert (info["model_id"], info["tier"], info["batch_invariant"]) == (SMOL, "cpu-fp32", True)
    assert 0 < info["memory"]["resident_bytes"] < info["memory"]["budget_bytes"]
    assert {"/", "/generate", "/v1/chat/completions"} <= server.get("/openapi.json").json()["paths"].keys()
    assert server.get("/docs").status_code == 200
    assert f"Ready at {server.url}: cpu-fp32" in server.log.read_text()


def test_bodies_that_are_not_requests(server):
    headers = {"content-type": "application/json"}
    assert "not JSON" in server.post("/v1/completions", content="{", headers=headers).json()["error"]["message"]
    assert server.post("/v1/completions", content="[" * 100_000, headers=headers).status_code == 400
    assert server.post("/generate", content='{"inputs": "x"}').status_code == 415
    assert server.post("/generate", content=b" " * (5 << 20), headers=headers).status_code == 413
    assert server.post("/generate", content=iter([b" " * (1 << 20)] * 5), headers=headers).status_code == 413
    assert server.post("/v1/completions", content='\ufeff{"prompt": "x"}\r\n', headers=headers).status_code == 200


def test_web_pages_cannot_reach_a_loopback_server(server):
    assert server.get("/info", headers={"host": "example.com"}).status_code == 403
    assert "access-control-allow-origin" not in server.get("/info", headers={"origin": "http://example.com"}).headers


def test_keys_guard_all_but_health_and_separate_caches(llama):
    with running_server(llama, "--api-key", "first-key,second-key", wait=False) as server:
        assert wait_for(server.health) == 503
        assert server.get("/live").status_code == 200
        wait_for(lambda: server.health() == 200)
        for path in ("/info", "/v1/models", "/openapi.json", "/"):
            assert server.get(path, headers={"authorization": "Bearer wrong"}).status_code == 401

        def cached(headers):
            reply = server.post("/v1/completions", json={"prompt": "secret " * 9}, headers=headers).json()
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        keys = [{"authorization": "Bearer first-key"}, {"x-api-key": "second-key"}, {"x-api-key": "first-key"}]
        assert [cached(headers) for headers in keys] == [0, 0, 48]
        assert not any(word in server.log.read_text() for word in ("secret", "-key"))


def test_a_full_queue_says_when_to_retry_and_sigterm_finishes_what_was_accepted():
    with running_server(SMOL, "--max-queue", "2", "--speculate", "off") as server, ThreadPoolExecutor() as threads:
        accepted = [threads.submit(server.ok, "/v1/completions", **ENDLESS | {"max_tokens": 300}) for _ in range(2)]
        wait_for(lambda: running(server) == 2)
        refused = server.post("/v1/completions", json=ENDLESS)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        server.process.send_signal(signal.SIGTERM)
        assert [reply.result()["usage"]["completion_tokens"] for reply in accepted] == [300, 300]
        assert server.process.wait(30) in (0, -signal.SIGTERM)

"""A server under strain: clients that leave or stall, slow steps, faults, a full queue, and SIGTERM."""

import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from server import service
from tests.servers import (
    SMOL,
    fail_with,
    read_all,
    running_server,
    send_and_hold,
    server_in_a_thread,
    slow_down,
    wait_for,
)

ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}
LONG = ENDLESS | {"max_tokens": 200}  # for the tiny model
TORRENT = LONG | {"stream": True, "n": 128, "logprobs": 20}  # more than a socket holds
ASK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
STREAMS = {
    "/v1/chat/completions": ASK,
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
    "/v1/messages": ASK,
    "/": {"inputs": "Hi", "parameters": {"max_new_tokens": 3}},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body", [ENDLESS, ENDLESS | {"n": 100}, ENDLESS | {"prompt": list(range(100, 7100)), "max_tokens": 1000}]
)
def test_a_client_that_leaves_is_dropped_whether_queued_prefilling_or_decoding(server, stream, body):
    before = server.metrics().get("tierserve_http_requests_total /v1/completions 499", 0)
    with send_and_hold(server, body | {"stream": stream}):
        wait_for(server.requests)
        assert server.health() == 200
    wait_for(lambda: not server.requests(), seconds=10)
    assert server.get("/info").json()["memory"]["kv_used_bytes"] == 0
    assert server.metrics()["tierserve_http_requests_total /v1/completions 499"] == before + 1


def test_info_docs_and_the_log(server):
    info = server.get("/info").json()
    assert (info["model_id"], info["tier"], info["batch_invariant"]) == (SMOL, "cpu-fp32", True)
    assert 0 < info["memory"]["resident_bytes"] < info["memory"]["budget_bytes"]
    assert {"/", "/generate", "/v1/chat/completions"} <= server.get("/openapi.json").json()["paths"].keys()
    assert server.get("/docs").status_code == 200
    assert f"Ready at {server.url}: cpu-fp32" in server.log.read_text()


def test_during_an_endless_prefill_health_answers_and_every_stream_is_kept_alive(llama, monkeypatch):
    monkeypatch.setattr(service, "_KEEP_ALIVE_SECONDS", 0.02)
    with server_in_a_thread(llama) as server:
        slow_down(monkeypatch, server.engine, 0, (released := threading.Event()).wait)
        try:
            for path, body in STREAMS.items():
                with server.stream("POST", path, json=body | {"stream": True}) as response:
                    assert ": keep-alive" in response.iter_lines()
                    assert (server.health(), server.get("/live").status_code) == (200, 200)
        finally:
            released.set()


def test_a_stream_is_kept_alive_while_a_tool_call_is_buffered(llama, monkeypatch):
    tool = {"name": "f", "parameters": {"properties": {"a": {"const": "x" * 20}}, "required": ["a"]}}
    body = {"messages": ASK["messages"], "tools": [{"function": tool}], "tool_choice": "required", "stream": True}
    monkeypatch.setattr(service, "_KEEP_ALIVE_SECONDS", 0.05)
    with server_in_a_thread(llama, max_context=2048) as server:
        monkeypatch.setattr("engine.tool_text._TOOL_INSTRUCTIONS", "")  # the tiny model's context is short
        slow_down(monkeypatch, server.engine, 0.01)
        text = server.post("/v1/chat/completions", json=body).text
    assert text[: text.index("tool_calls")].count(": keep-alive") >= 3


def test_a_client_that_stops_reading_is_dropped_and_others_go_on(llama):
    with server_in_a_thread(llama, stall_seconds=1) as server:
        with send_and_hold(server, TORRENT) as stalled:
            wait_for(server.requests)
            assert server.ok("/v1/completions", prompt="Hi")["choices"]
            wait_for(lambda: "tierserve_http_requests_total /v1/completions 499" in server.metrics(), seconds=30)
            with pytest.raises(ConnectionResetError):
                read_all(stalled)
        wait_for(lambda: server.metrics()["tierserve_kv_used_bytes"] == 0, seconds=10)


def test_what_a_client_leaves_unread_is_bounded(llama, monkeypatch):
    monkeypatch.setattr(service, "_MOST_UNREAD", 2000)
    with server_in_a_thread(llama, speculate="off") as server, send_and_hold(server, TORRENT) as slow:
        wait_for(server.requests)
        wait_for(lambda: not server.requests())
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        assert server.metrics()["tierserve_generated_tokens_total"] < 128 * 200
        assert "too far behind" in read_all(slow)[-300:]


def test_a_client_that_stops_sending_gives_up_its_place(llama):
    with server_in_a_thread(llama, stall_seconds=1, max_queue=1) as server:
        with send_and_hold(server, LONG, withheld=1) as stalled:
            wait_for(lambda: server.post("/v1/completions", json={}).status_code == 429, seconds=10)
            assert re.match("HTTP/1.1 408.*--stall-seconds", read_all(stalled), re.DOTALL)
        assert server.ok("/v1/completions", prompt="Hi")["choices"]


def test_a_connection_that_never_finishes_its_headers_is_closed_and_a_slow_reply_is_not(llama, monkeypatch):
    monkeypatch.setattr("server.process._IDLE_SECONDS", 0.3)
    with server_in_a_thread(llama, speculate="off") as server:
        whole = b"GET /live HTTP/1.1\r\n\r\n"
        for sent in (b"", whole[:-2], whole + whole[:-2]):
            with socket.create_connection(("127.0.0.1", server.port), 10) as connection:
                connection.sendall(sent)
                assert read_all(connection).count("200 OK") == sent.count(whole)
        slow_down(monkeypatch, server.engine, 0.2)
        assert server.ok("/v1/completions", **LONG | {"max_tokens": 3})["usage"]["completion_tokens"] == 3


def test_a_full_queue_says_when_to_retry(llama, monkeypatch):
    with server_in_a_thread(llama, max_queue=4) as server:
        slow_down(monkeypatch, server.engine, 0.05)
        with send_and_hold(server, LONG | {"n": 3}):
            wait_for(server.requests)
            refused = server.post("/v1/completions", json={"prompt": "Hi", "n": 2})
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert server.ok("/v1/completions", prompt="Hi", max_tokens=1)["choices"]
        never = server.post("/v1/chat/completions", json=ASK | {"n": 5})
        assert (never.status_code, never.json()["error"]["param"]) == (400, "n")  # waiting would not help


def test_large_bodies_fill_the_queue_sooner(llama, monkeypatch):
    with server_in_a_thread(llama, max_body=1000) as server:
        held = [send_and_hold(server, {"prompt": "x" * 980}, withheld=1) for _ in range(16)]
        wait_for(lambda: server.post("/generate", json={"pad": "x" * 900}).status_code == 429, seconds=10)
        for connection in held:
            connection.close()
        wait_for(lambda: server.post("/generate", json={"pad": "x" * 900}).status_code == 422, seconds=10)


def test_a_request_that_exhausts_memory_fails_with_a_status_or_an_event_and_the_next_succeeds(llama, monkeypatch):
    with server_in_a_thread(llama) as server:
        expected = server.ok("/v1/completions", prompt="Hi", temperature=0)["choices"]
        with monkeypatch.context() as broken:
            slow_down(broken, server.engine, 0, fail_with(MemoryError()))
            for path, body in STREAMS.items():
                whole = server.post(path, json=body)
                assert (whole.status_code, "MemoryError" in whole.text) == (424 if path == "/" else 500, True)
                assert "MemoryError" in json.dumps(server.events(path, **body, stream=True)[-1]["error"])
        assert server.ok("/v1/completions", prompt="Hi", temperature=0)["choices"] == expected
        assert server.metrics()["tierserve_stream_errors_total"] == len(STREAMS)


@pytest.mark.parametrize("place", ["schedule", "add", "remove"])
def test_a_dead_engine_fails_its_requests_and_turns_unhealthy(llama, monkeypatch, place):
    places = 2 if place == "schedule" else 8  # only a request that has a place is added or removed
    with server_in_a_thread(llama, max_batch=places) as server, ThreadPoolExecutor(8) as threads:
        slow_down(monkeypatch, server.engine, 0.02)
        replies = [threads.submit(server.post, "/v1/completions", json=LONG | {"stream": n < 2}) for n in range(6)]
        with send_and_hold(server, LONG):
            wait_for(lambda: (server.requests(), len(server.engine.parts.scheduler.sequences)) == (7, min(places, 7)))
            monkeypatch.setattr(server.engine.parts.scheduler, place, fail_with(SystemError()))
        if place == "add":
            assert server.post("/v1/completions", json=LONG).status_code == 500
        assert all("The engine stopped: SystemError" in reply.result(30).text[-200:] for reply in replies)
        assert [reply.result().status_code for reply in replies] == [200] * 2 + [500] * 4
        assert [server.health(), server.get("/live").status_code, server.post("/", json={}).status_code] == [503] * 3
        assert server.metrics()["tierserve_ready"] == 0


def test_what_outlives_the_drain_is_told_so(llama, monkeypatch):
    with server_in_a_thread(llama, drain_seconds=0) as server, ThreadPoolExecutor() as threads:
        slow_down(monkeypatch, server.engine, 0.05)
        whole, streamed = (threads.submit(server.post, "/v1/completions", json=LONG | {"stream": n}) for n in (0, 1))
        wait_for(lambda: server.requests() == 2)
        server.http.handle_exit(signal.SIGTERM, None)
        assert (whole.result().status_code, whole.result().headers["retry-after"]) == (503, "1")
        assert "shutting down" in streamed.result().text[-200:]
        wait_for(lambda: not server.thread.is_alive(), seconds=10)


def test_loading_is_alive_but_not_ready_and_sigterm_under_load_loses_nothing(llama):
    with running_server(llama, "--log-format", "json", wait=False) as server, ThreadPoolExecutor(16) as threads:
        assert wait_for(server.health) == 503
        assert (server.get("/live").status_code, server.metrics()["tierserve_ready"]) == (200, 0)
        wait_for(lambda: server.health() == 200)

        def client(stream):
            answered = 0
            while (reply := server.post("/v1/completions", json=LONG | {"stream": stream})).status_code == 200:
                assert reply.text.endswith("[DONE]\n\n") if stream else reply.json()["usage"]["total_tokens"] > 200
                answered += 1
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
            return answered

        with send_and_hold(server, LONG, withheld=1) as uploading:  # accepted too, and it keeps the drain open
            clients = [threads.submit(client, number % 2) for number in range(16)]
            wait_for(lambda: server.requests() > 8)
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.health() == 503)
            assert server.get("/live").status_code == 200
            answered = sum(client.result() for client in clients)
            uploading.sendall(b" ")
            assert read_all(uploading).startswith("HTTP/1.1 200")
        assert server.process.wait(30) == 0
        lines = [json.loads(line) for line in server.log.read_text().splitlines()]
        assert sum(line.get("generated_tokens", 0) for line in lines) == 200 * (answered + 1) > 1600
        assert {line["level"] for line in lines} == {"INFO"}

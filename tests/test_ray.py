"""One local Ray, which the tests take in order from one replica to two, and then through the loss of one."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.servers import Server, free_port, send_and_hold, wait_for
from tests.tiny import save_tiny, tiny_config

LONG = {"prompt": "Once", "max_tokens": 200, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ray"), free_port()
    model = save_tiny(folder / "llama", tiny_config("llama", max_position_embeddings=8192))
    scaling = {"max_replicas": 2, "num_cpus": 1, "target_requests": 2, "upscale_seconds": 1}
    arguments = {"model": str(model), "max_body": "1MiB", "speculate": "off", **scaling}
    command = [sys.executable, "-m", "tests.ray_cluster", str(port), *(f"{k}={v}" for k, v in arguments.items())]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=Path(__file__).parents[1]
        )
    with process, Server(process, port, folder / "log") as server:
        wait_for(lambda: server.health() == 200)
        yield server


def replicas(cluster):
    found = []
    for child in psutil.Process(cluster.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (":Replica" in " ".join(child.cmdline()))
    return found


def started(cluster):
    """When each replica that now answers began. A request with no prompt goes to any."""
    time.sleep(0.5)  # polling would starve a replica that is starting
    return {cluster.metrics()["process_start_time_seconds"] for _ in range(20)}


@contextmanager
def load(cluster):
    """Eight clients, half of them streaming. Gives a list that gains each reply."""
    replies, done = [], threading.Event()

    def client(number):
        while not done.is_set():
            body = LONG | {"prompt": f"{number} " * 20, "stream": bool(number % 2)}
            replies.append(cluster.post("/v1/completions", json=body))

    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(client, number) for number in range(8)]
        try:
            yield replies
        finally:
            done.set()
        for one in clients:
            one.result()


def test_routes_streams_and_guards_are_the_server_s(cluster):
    family = psutil.Process(cluster.process.pid).children(recursive=True)
    addresses = {c.laddr.ip for child in family for c in child.net_connections() if c.status == psutil.CONN_LISTEN}
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    whole = cluster.ok("/v1/completions", **LONG)["choices"][0]["text"]
    *events, last = cluster.events("/v1/completions", **LONG, stream=True)
    assert ("".join(event["choices"][0]["text"] for event in events), last) == (whole, "[DONE]")
    assert cluster.post("/v1/completions", json={"prompt": "x", "n": 0}).json()["error"]["param"] == "n"
    assert cluster.post("/generate", content=b" " * (2 << 20)).status_code == 413
    assert cluster.get("/info", headers={"host": "example.com"}).status_code == 403
    assert "<title>tierserve" in cluster.get("/playground").text


@pytest.mark.parametrize("stream", [False, True])
def test_a_stream_comes_as_it_is_made_and_a_client_that_leaves_is_dropped(cluster, stream):
    before = cluster.metrics()["tierserve_generated_tokens_total"]
    with send_and_hold(cluster, LONG | {"max_tokens": 8000, "n": 4, "stream": stream}) as connection:
        assert not stream or connection.recv(100).startswith(b"HTTP/1.1 200")
        wait_for(cluster.requests)
    wait_for(lambda: not cluster.requests())
    assert cluster.metrics()["tierserve_generated_tokens_total"] - before < 4 * 8000


def test_a_queue_brings_a_second_replica(cluster):
    with load(cluster) as replies:
        wait_for(lambda: len(replicas(cluster)) == 2)
    assert {reply.status_code for reply in replies} == {200}
    wait_for(lambda: len(started(cluster)) == 2)


def test_conversations_are_spread_and_each_returns_to_its_cache(cluster):
    conversations = [[{"role": "user", "content": letter * 200}] for letter in "abcdefgh"]
    for turn in range(3):
        for messages in conversations:
            reply = cluster.ok("/v1/chat/completions", messages=messages, max_tokens=1)
            assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 192) == (turn > 0)
            messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More"}]
    chats = {"tierserve_http_requests_total /v1/chat/completions 200" in cluster.metrics() for _ in range(20)}
    assert chats == {True}


def test_killing_a_replica_under_load_fails_only_its_begun_streams_and_it_is_replaced(cluster):
    before = started(cluster)
    with load(cluster) as replies:
        count = wait_for(lambda: len(replies) > 8 and len(replies))
        replicas(cluster)[0].kill()
        wait_for(lambda: len(replies) > count + 24)
    assert {reply.status_code for reply in replies} == {200}
    endings = [reply.text.rsplit("data: ")[-1] for reply in replies if "event-stream" in reply.headers["content-type"]]
    broken = [json.loads(ending)["error"]["message"] for ending in endings if ending != "[DONE]\n\n"]
    assert broken == ["The replica that was answering died"] * min(len(broken), 4)
    whole = [reply.json() for reply in replies if "json" in reply.headers["content-type"]]
    assert {reply["usage"]["completion_tokens"] for reply in whole} == {200}
    wait_for(lambda: len(now := started(cluster)) == 2 and now != before)


def test_a_stream_whose_replica_dies_ends_in_an_error_event(cluster):
    with cluster.stream("POST", "/v1/completions", json=LONG | {"max_tokens": 8000, "n": 8, "stream": True}) as reply:
        next(lines := reply.iter_lines())
        for replica in replicas(cluster):
            replica.kill()
        assert "The replica that was answering died" in list(lines)[-2]
    assert cluster.get("/live").status_code == 200

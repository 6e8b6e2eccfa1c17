"""Real server processes on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from configs.settings import load_settings
from server.process import HttpServer
from server.service import Service
from tests.gpu.cards import card

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TIERSERVE = [sys.executable, "-m", "server"]
EXAMPLES = int(os.environ.get("HYPOTHESIS_EXAMPLES", 25))  # for each route; cheaper properties get a multiple


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


class Server(httpx.Client):
    def __init__(self, process, port, log):
        self.url, self.port, self.process, self.log = f"http://127.0.0.1:{port}", port, process, log
        super().__init__(base_url=self.url, timeout=120)

    def health(self):
        assert not self.process or self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return self.get("/health").status_code

    def requests(self):
        return self.get("/info").json()["requests"]

    def metrics(self):
        """Each sample by its name, followed by its labels' values if it has any."""
        samples = (s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples)
        return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}

    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        response = self.post(path, json=body)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        data = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running_server(model, *options, wait=True):
    port = free_port()
    command = [*TIERSERVE, "serve", str(model), "--port", str(port), *options]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            with Server(process, port, Path(log.name)) as server:
                if wait:
                    wait_for(lambda: server.health() == 200)
                yield server
        finally:
            process.kill()


@contextmanager
def server_in_a_thread(model, **flags):
    """In this process, so that a test can reach into its `engine`. It starts in a fraction of the time, too."""
    service = Service(load_settings(model=str(model), **{"port": 0} | flags))
    http, engine = HttpServer(service), service.load()
    thread = threading.Thread(target=http.run, args=([http.listener],))
    thread.start()
    try:
        with Server(None, http.port, None) as server:
            server.engine, server.http, server.thread = engine, http, thread
            yield server
    finally:
        http.should_exit = True
        thread.join()


def spread_over_gpu_ram_and_disk(model, monkeypatch):
    """A server on a card, described if there is none, that holds only some of a tiny model."""
    size = (model / "model.safetensors").stat().st_size
    monkeypatch.setattr("loaders.tiers.find_gpus", lambda limit: [card(size // 2, has_triton=False)])
    monkeypatch.setattr("loaders.tiers.pinned_room", lambda budget: size // 3)
    monkeypatch.setattr("engine.gpu_setup.gpu_room", lambda device, limit: 256 << 20)
    monkeypatch.setattr("loaders.plan.LEAST_GPU_BYTES", 0)
    monkeypatch.setattr("loaders.gpu_layout.PIECE_BYTES", 8192)
    monkeypatch.setattr("loaders.gpu_layout.AHEAD", 1)  # or the ring would be larger than the model
    return server_in_a_thread(model, tier="gpu-fp16", speculate="off")


def send_and_hold(server, body, path="/v1/completions", *, withheld=0):
    """A connection that has sent a request, less its last bytes, and takes little of the reply until it is read."""
    connection, content = socket.socket(), json.dumps(body)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close\r\n"
    connection.sendall(f"{head}Content-Length: {len(content) + withheld}\r\n\r\n{content}".encode())
    return connection


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b"")).decode()


def fail_with(error):
    def fail(*_):
        raise error

    return fail


def slow_down(monkeypatch, engine, seconds, before=lambda: None):
    """Makes each of the engine's steps take longer, and do something first."""
    run = engine.parts.runner.run
    monkeypatch.setattr(engine.parts.runner, "run", lambda works: (time.sleep(seconds), before(), run(works))[-1])

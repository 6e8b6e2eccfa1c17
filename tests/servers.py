"""Real server processes on loopback."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TIERSERVE = [sys.executable, "-m", "server"]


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
        assert self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return self.get("/health").status_code

    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        response = self.post(path, json=body)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        data = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]


@contextmanager
def running_server(model, *options, wait=True):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*TIERSERVE, "serve", str(model), "--port", str(port), *options]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            with Server(process, port, Path(log.name)) as server:
                if wait:
                    wait_for(lambda: server.health() == 200)
                yield server
        finally:
            process.kill()

"""Many mixed clients against one server for a long time, then a SIGTERM in the middle of their load.

python -m benchmarks.soak [--minutes 15] [--clients 64] [MODEL] [-- server flags]
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import aiohttp

_WORDS = " ".join(topics.values()).encode("ascii", "ignore").decode().split()  # Python's own manual
_SYSTEM = {"role": "system", "content": " ".join(_WORDS[:60])}  # shared, so that the prefix cache has work
_SCHEMA = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
_STALL_SECONDS, _PATIENCE_SECONDS = 20, 600
_FINE = ("answered", "refused 429", "refused 503", "refused as invalid", "left", "stalled, then")


def _request(chance: random.Random) -> tuple[str, dict[str, Any]]:
    start, tokens, stream = chance.randrange(len(_WORDS) - 200), chance.randint(4, 48), chance.random() < 0.5
    text = " ".join(_WORDS[start : start + chance.choice([5, 5, 20, 20, 150])])
    turn = [{"role": "user", "content": text}]
    chat = {"messages": [_SYSTEM, *turn], "max_tokens": tokens, "stream": stream}
    kinds: list[tuple[str, dict[str, Any]]] = [
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", chat | {"n": 2, "temperature": 0.8, "stop": ["\n\n"]}),
        ("/v1/chat/completions", chat | {"guided_json": _SCHEMA}),
        ("/v1/chat/completions", chat | {"max_tokens": 10**6}),
        ("/v1/completions", {"prompt": text, "max_tokens": tokens, "stream": stream, "logprobs": 5, "echo": True}),
        ("/v1/responses", {"input": text, "max_output_tokens": tokens, "stream": stream}),
        ("/v1/messages", {"messages": turn, "max_tokens": tokens, "stream": stream}),
        ("/v1/embeddings", {"input": text}),
        ("/generate_stream" if stream else "/generate", {"inputs": text, "parameters": {"max_new_tokens": tokens}}),
        ("/", {"inputs": text, "parameters": {"max_new_tokens": 8, "num_beams": chance.choice([1, 2])}}),
    ]
    return chance.choice(kinds)


def _is_whole(text: str) -> bool:
    """A JSON reply, or a stream that ends as one of the protocols ends it."""
    if not re.match("data:|event:|: ", text):
        return isinstance(json.loads(text), dict)
    last = text.rsplit("\ndata: ", 1)[-1]
    return bool(re.search(r'^\[DONE]|"generated_text":"|"type":"(message_stop|response.(in)?complete)', last))


class Soak:
    def __init__(self, port: int, pid: int, session: aiohttp.ClientSession) -> None:
        self._port, self._pid, self._session = port, pid, session
        self.outcomes: Counter[str] = Counter()
        self.health_seconds: list[float] = []
        self.memory: list[tuple[int, int]] = []  # each second: private bytes, and the KV cache's part of them
        self.terminated = False

    async def client(self, number: int) -> None:
        chance = random.Random(number)
        behave = self._leave if number % 5 == 0 else self._stall if number % 16 == 1 else self._ask
        while not self.terminated:
            try:
                outcome = await asyncio.wait_for(behave(chance), _PATIENCE_SECONDS)
            except (aiohttp.ClientError, OSError, ValueError) as error:
                outcome = f"broken: {type(error).__name__}"
            self.outcomes[outcome + " after SIGTERM" * self.terminated] += 1
            if outcome.startswith(("refused 429", "broken")):
                await asyncio.sleep(1)

    async def watch(self) -> None:
        while not self.terminated:
            for _ in range(10):
                began = time.perf_counter()
                async with self._session.get("/health") as response:
                    self.health_seconds.append(time.perf_counter() - began if response.ok else float("inf"))
                await asyncio.sleep(0.1)
                if self.terminated:
                    return
            status = Path(f"/proc/{self._pid}/status").read_text()
            async with self._session.get("/info") as response:
                kv_bytes = (await response.json())["memory"]["kv_held_bytes"]
            self.memory.append((int(status.split("RssAnon:")[1].split()[0]) << 10, kv_bytes))

    async def _ask(self, chance: random.Random, path: str = "", body: Any = None) -> str:
        path, body = (path, body) if path else _request(chance)
        async with self._session.post(path, json=body) as response:
            text = await response.text()
        if response.status == 200:
            return "answered" if _is_whole(text) else "cut short"
        if response.status in (429, 503) and "Retry-After" in response.headers:
            return f"refused {response.status}"
        return "refused as invalid" if response.status == 400 and body["max_tokens"] == 10**6 else str(response.status)

    async def _leave(self, chance: random.Random) -> str:
        body = {
            "prompt": chance.choice(_WORDS),
            "max_tokens": 2000,
            "ignore_eos": True,
            "stream": chance.random() < 0.5,
        }
        try:
            return await asyncio.wait_for(self._ask(chance, "/v1/completions", body), chance.uniform(0.01, 10))
        except TimeoutError:
            return "left"

    async def _stall(self, _: random.Random) -> str:
        """Reads nothing for twice as long as the server allows, and then all that it can."""
        loop, text = asyncio.get_running_loop(), b""
        body = json.dumps({"prompt": "Once", "max_tokens": 100, "ignore_eos": True, "stream": True, "logprobs": 20})
        head = "POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json"
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.setblocking(False)
            await loop.sock_connect(connection, ("127.0.0.1", self._port))
            await loop.sock_sendall(connection, f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            await asyncio.sleep(2 * _STALL_SECONDS)
            try:
                while more := await loop.sock_recv(connection, 1 << 16):
                    text += more
            except ConnectionResetError:
                return "stalled, then dropped"
        if re.match(rb"HTTP/1.1 (429|503)", text):
            return f"refused {text[9:12].decode()}"
        return "stalled, then answered" if text.endswith(b"[DONE]\n\n") else "cut short"


async def _drive(port: int, server: subprocess.Popen[bytes], clients: int, minutes: float) -> bool:
    connector, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(None)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=patient) as session:
        while True:
            if server.poll() is not None:
                return False
            with suppress(aiohttp.ClientError):
                if (await session.get("/health")).ok:
                    break
            await asyncio.sleep(0.5)
        soak = Soak(port, server.pid, session)
        load = asyncio.gather(soak.watch(), *map(soak.client, range(clients)))
        await asyncio.sleep(60 * minutes)
        metrics = await (await session.get("/metrics")).text()
        soak.terminated = True
        await asyncio.sleep(0.2)  # or a health check on its way would count the drain as a failure
        server.send_signal(signal.SIGTERM)
        began, status = time.monotonic(), await asyncio.to_thread(server.wait)
        print(f"Exit status {status}, {time.monotonic() - began:.1f} s after SIGTERM")
        await load

    print(*(f"{count:7} {outcome}" for outcome, count in sorted(soak.outcomes.items())), sep="\n")
    print(*re.findall(r"^tierserve_\w+_(?:tokens|errors)_total.*", metrics, re.MULTILINE), sep="\n")
    cuts = statistics.quantiles(soak.health_seconds, n=100)
    print(f"/health: median {1e3 * cuts[49]:.1f} ms, 99th percentile {1e3 * cuts[98]:.1f} ms,", end=" ")
    print(f"most {1e3 * max(soak.health_seconds):.0f} ms, of {len(soak.health_seconds)}")
    span = max(1, len(soak.memory) // 15)
    peaks = [max(soak.memory[at : at + span]) for at in range(0, len(soak.memory), span)][:15]
    print("Private memory in MiB, the peak of each fifteenth:", *(whole >> 20 for whole, _ in peaks))
    print("Less the KV cache, which keeps its largest size:", *((whole - kv) >> 20 for whole, kv in peaks))
    return status == 0 and all(outcome.startswith(_FINE) for outcome in soak.outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # A queue that the clients can just overfill, and a drain long enough for it on one core.
    limits = {"max-queue": options.clients, "stall-seconds": _STALL_SECONDS, "drain-seconds": 120, "port": port}
    command = [sys.executable, "-m", "server", "serve", options.model, "--prefix-cache", "128MiB"]
    command += [*(f"--{name}={value}" for name, value in limits.items()), *options.flags]
    no_bars = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log, env=no_bars) as server:
        try:
            fine = asyncio.run(_drive(port, server, options.clients, options.minutes))
        finally:
            server.kill()
            log.seek(0)
            print(
                *(errors := [line for line in log if " INFO " not in line]),
                f"{len(errors)} other lines than INFO in the log",
            )
    sys.exit(not fine or any(" ERROR " in line for line in errors))


if __name__ == "__main__":
    main()

"""The servers under test: how each is started, asked and stopped."""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from configs.folders import cache_folder
from loaders.budget import Limits

GGUF_TYPES = {"cpu-fp32": "F32", "cpu-bf16": "BF16", "cpu-int8": "Q8_0", "cpu-int4": "Q4_K_M"}
THREADS = str(Limits().threads())
_PEER_SERVER = str(Path(__file__).with_name("peer_server.py"))


def common_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--llama", type=Path, help="folder of llama.cpp's programs")
    parser.add_argument("--gguf", type=Path, help="folder of MODEL-F32.gguf, -BF16, -Q8_0 and -Q4_K_M")
    return parser


def gguf_path(arguments: argparse.Namespace, kind: str) -> str:
    return str(arguments.gguf / f"{Path(arguments.model).name}-{kind}.gguf")


@dataclass(frozen=True)
class System:
    name: str
    command: Sequence[str]  # with {port}
    batches_itself: bool = True  # or needs concurrent prompts in one request
    slow: bool = False  # gets shorter replies


def tierserve(model: str, *options: str, name: str = "tierserve") -> System:
    return System(name, [sys.executable, "-m", "server", "serve", model, "--port", "{port}", *options])


def llama_server(
    name: str, folder: Path, gguf: str, slots: int, context: int, *options: str, slow: bool = False
) -> System:
    sizes = ["-t", THREADS, "-np", str(slots), "-c", str(slots * context)]
    return System(name, [str(folder / "llama-server"), "-m", gguf, "--port", "{port}", *sizes, *options], slow=slow)


def usual_handler(model: str) -> System:
    return System("usual handler", [sys.executable, _PEER_SERVER, "handler", model, "{port}", THREADS], slow=True)


def accelerate_offload(model: str, resident_mib: int) -> System:
    command = [sys.executable, _PEER_SERVER, "offload", model, "{port}", THREADS, str(resident_mib)]
    return System("accelerate offload", command, slow=True)


def transformers_on_gpu(name: str, model: str, kind: str, *limit_mib: int, slow: bool = False) -> System:
    command = [sys.executable, _PEER_SERVER, kind, model, "{port}", THREADS, *map(str, limit_mib)]
    return System(name, command, batches_itself=False, slow=slow)


def openvino(python: Path, gguf: str) -> System:
    return System("OpenVINO", [str(python), _PEER_SERVER, "openvino", gguf, "{port}", THREADS], batches_itself=False)


class Server:
    def __init__(self, system: System, process: subprocess.Popen[bytes], port: int, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.started = tokenizer, time.perf_counter()
        self.system, self._process, self._url = system, process, f"http://127.0.0.1:{port}"

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        return json.loads(self.post(path, body) or "null")

    def post(self, path: str, body: dict[str, Any] | None) -> bytes:
        """With no body it is a GET."""
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data or None, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return bytes(response.read())

    def seconds(self, prompts: list[list[int]], reply_tokens: int) -> float:
        """For all the prompts, sent at once, to get greedy replies of exactly that length."""

        def complete(prompt: list[int] | list[list[int]]) -> int:
            body = {"prompt": prompt, "max_tokens": reply_tokens, "temperature": 0, "ignore_eos": True}
            return int(self.ask("/v1/completions", body)["usage"]["completion_tokens"])

        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as clients:
            generated = sum(clients.map(complete, prompts)) if self.system.batches_itself else complete(prompts)
        if generated != len(prompts) * reply_tokens:
            raise RuntimeError(f"{self.system.name} generated {generated} tokens, not {len(prompts) * reply_tokens}")
        return time.perf_counter() - start

    def wait_until_quiet(self) -> None:
        """Background work, such as our repacking, is no part of a timing."""
        family = self._family()
        while True:
            before = sum(sum(process.cpu_times()[:2]) for process in family)
            time.sleep(1)
            if sum(sum(process.cpu_times()[:2]) for process in family) - before < 0.1:
                return

    def peak_bytes(self) -> int:
        """Resident memory, mapped files included."""
        lines = [line for p in self._family() for line in Path(f"/proc/{p.pid}/status").read_text().splitlines()]
        return max(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))

    def _family(self) -> list[psutil.Process]:
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]


@contextmanager
def running(system: System, model: str, wrapper: str = "") -> Iterator[Server]:
    tokenizer = Tokenizer.from_file(str(_folder(model) / "tokenizer.json"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*shlex.split(wrapper), *(part.replace("{port}", str(port)) for part in system.command)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        server = Server(system, process, port, tokenizer)
        try:
            while process.poll() is None:
                with suppress(OSError):
                    server.ask("/health")
                    break
                time.sleep(0.05)
            yield server
        except Exception:
            log.seek(0)
            print(log.read()[-2000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            process.terminate()


@contextmanager
def reporting_failure(system: System) -> Iterator[None]:
    """A server that refuses the model, or crashes, leaves its remaining cells empty."""
    try:
        yield
    except OSError as error:
        print(f"{system.name} failed: {error}")


@cache
def _folder(model: str) -> Path:
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns="tokenizer.json"))


def drop_from_page_cache(model: str, *others: str) -> None:
    """Pages that are already cached count against nobody's limit."""
    for path in (*_folder(model).glob("*.safetensors"), *cache_folder().glob("weights/*"), *map(Path, others)):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

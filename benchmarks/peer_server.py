"""Puts a peer that has no server behind the part of /v1/completions that the benchmarks use.

python benchmarks/peer_server.py handler|offload|openvino MODEL PORT THREADS [OFFLOAD_MIB]
"""

import json
import sys
import tempfile
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Generate = Callable[[list[list[int]], int], int]  # from prompts and a reply length, to the tokens generated


def with_transformers(name: str, threads: int, offload_mib: int | None) -> Generate:
    """The usual handler: `generate` in fp32, a request at a time. Or bf16 with accelerate's disk offload."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    options: dict[str, Any] = {"dtype": torch.float32}
    if offload_mib is not None:
        options = {"dtype": torch.bfloat16, "device_map": "auto", "max_memory": {"cpu": offload_mib << 20}}
        options["offload_folder"] = tempfile.mkdtemp()
    transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)

    def generate(prompts: list[list[int]], count: int) -> int:
        tokens = torch.tensor(prompts)
        mask = torch.ones_like(tokens)
        reply = model.generate(tokens, attention_mask=mask, max_new_tokens=count, min_new_tokens=count, do_sample=False)
        return int(reply.numel() - tokens.numel())

    return generate


def with_openvino(path: str, threads: int) -> Generate:
    import numpy as np
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=threads)

    def generate(prompts: list[list[int]], count: int) -> int:
        tokens = np.array(prompts, np.int64)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(tokens), openvino.Tensor(np.ones_like(tokens)))
        return sum(map(len, pipeline.generate(inputs, max_new_tokens=count, ignore_eos=True, do_sample=False).tokens))

    return generate


def serve(generate: Generate, port: int) -> None:
    turn = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._answer({})

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
            with turn:
                self._answer({"usage": {"completion_tokens": generate(prompts, body["max_tokens"])}})

        def _answer(self, body: dict[str, Any]) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    kind, model, port, threads, *rest = sys.argv[1:]
    if kind == "openvino":
        serve(with_openvino(model, int(threads)), int(port))
    else:
        serve(with_transformers(model, int(threads), int(rest[0]) if kind == "offload" else None), int(port))

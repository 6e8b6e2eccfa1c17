"""Puts a peer that has no server behind the part of /v1/completions that the benchmarks use.

python benchmarks/peer_server.py KIND MODEL PORT THREADS [LIMIT_MIB]

On the CPU: `handler` is transformers' `generate` in fp32, `offload` is bf16 with accelerate's disk offload, and there
is `openvino`. On a GPU: `generate` in bf16, `int8` with bitsandbytes, `gpu-offload` with accelerate's offload to RAM,
and transformers' continuous `batching`, or that with CUDA `graphs`.
"""

import json
import sys
import tempfile
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Generate = Callable[..., int]  # from prompts and a reply length, to the tokens generated


def load(kind: str, name: str, limit_mib: int) -> Any:
    import torch
    import transformers

    options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": "cuda"}
    if kind == "handler":
        options = {"dtype": torch.float32}
    elif kind == "offload":
        options |= {"device_map": "auto", "max_memory": {"cpu": limit_mib << 20}, "offload_folder": tempfile.mkdtemp()}
    elif kind == "gpu-offload":
        options |= {"device_map": "auto", "max_memory": {0: limit_mib << 20, "cpu": 1 << 40}}
    elif kind == "int8":  # bitsandbytes computes in fp16
        options |= {"dtype": torch.float16, "quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)}
    return transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False, **options)  # they are downloads


def with_continuous_batching(model: Any, *, graphs: bool) -> Generate:
    import transformers

    offline = {"auto_switch_to_flash": False}  # or it would download its flash attention kernel
    config = transformers.ContinuousBatchingConfig(use_cuda_graph=graphs, **offline)
    manager = model.init_continuous_batching(transformers.GenerationConfig(do_sample=False, eos_token_id=-1), config)
    manager.start()

    def generate(prompts: list[list[int]], count: int) -> int:
        return sum(len(manager.get_result(timeout=60).generated_tokens) for _ in manager.add_requests(prompts, count))

    return generate


def with_generate(model: Any) -> Generate:
    import torch

    def generate(prompts: list[list[int]], count: int, **options: Any) -> int:
        tokens = torch.tensor(prompts, device="cuda" if model.device.type == "cuda" else "cpu")
        mask = torch.ones_like(tokens)
        options |= {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        reply = model.generate(tokens, attention_mask=mask, **options)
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


def serve(generate: Generate, port: int, tokenizer: Any = None) -> None:
    turn = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._answer({})

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "inputs" in body:  # the handler contract
                options, turns = body["parameters"], [{"role": "user", "content": body["inputs"]}]
                prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
                with turn:
                    return self._answer({"generated_tokens": generate([prompt], options["max_new_tokens"], **options)})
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
        import torch
        import transformers

        torch.set_num_threads(int(threads))
        loaded, batching = load(kind, model, int(rest[0]) if rest else 0), kind in ("batching", "graphs")
        generate = with_continuous_batching(loaded, graphs=kind == "graphs") if batching else with_generate(loaded)
        serve(generate, int(port), transformers.AutoTokenizer.from_pretrained(model))

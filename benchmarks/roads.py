"""Every route and feature, beside llama.cpp's like for like, or beside transformers where llama.cpp has none."""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import systems
from benchmarks.measure import fresh_prompts, print_table
from benchmarks.systems import GGUF_TYPES, Server, System

_REPLY = 48
_COUNT = re.compile(rb'"(?:completion_tokens|output_tokens|generated_tokens)": ?(\d+)')
_SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "words": {"type": "array", "items": {"type": "string"}, "minItems": 30},
    },
    "required": ["title", "words"],
}


class Call(NamedTuple):
    path: str
    body: Callable[[str], dict[str, Any]]  # from a prompt


def _openai(path: str, **fields: Any) -> Call:
    usage = {"stream_options": {"include_usage": True}} if fields.get("stream") and "completions" in path else {}

    def body(text: str) -> dict[str, Any]:
        if path == "/v1/responses":
            return {"input": text, "max_output_tokens": _REPLY}
        prompt = {"prompt": text} if path == "/v1/completions" else {"messages": [{"role": "user", "content": text}]}
        return prompt | {"max_tokens": _REPLY}

    return Call(path, lambda text: {"model": "any", "temperature": 0} | body(text) | usage | fields)


def _chat(**fields: Any) -> Call:
    return _openai("/v1/chat/completions", **fields)


def _tgi(path: str, *, stream: bool = False, **fields: Any) -> Call:
    parameters = {"max_new_tokens": _REPLY, "temperature": 0, "details": True} | fields
    return Call(path, lambda text: {"inputs": text, "parameters": parameters} | ({"stream": True} if stream else {}))


def _routes() -> Iterator[tuple[str, Call, Call]]:
    """Each road's name, our call and the peer's."""
    for stream, suffix in ((False, ""), (True, ", streamed")):
        for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"):
            yield f"`{path}`{suffix}", _openai(path, stream=stream), _openai(path, stream=stream)
        yield f"`/`{suffix}", _tgi("/", stream=stream), _chat(stream=stream, repeat_penalty=1.05)
        path = "/generate_stream" if stream else "/generate"
        yield f"`{path}`", _tgi(path), _openai("/v1/completions", stream=stream)
    features = {
        "Sampling": _chat(temperature=0.8, top_p=0.9, top_k=50),
        "Logprobs": _chat(logprobs=True, top_logprobs=5),
        "JSON schema": _chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}),
    }
    yield from ((name, call, call) for name, call in features.items())


def _rate(server: Server, call: Call, clients: int, length: int) -> float:
    """Generated tokens a second, the prompts' time included; or for embeddings, prompt tokens."""
    texts = [server.tokenizer.decode(prompt) for prompt in fresh_prompts(server, clients, length)]
    bodies = [call.body(f"Write a long story that begins with these words: {text}") for text in texts]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda body: server.post(call.path, body), bodies))
    seconds = time.perf_counter() - start
    counts = [length if "embeddings" in call.path else int(_COUNT.findall(answer)[-1]) for answer in answers]
    return sum(counts) / seconds


def _groups(arguments: argparse.Namespace) -> Iterator[tuple[System, System, list[tuple[str, Call, Call]]]]:
    """A pair of servers, and the roads that they are timed on."""
    gguf, context = systems.gguf_path(arguments, GGUF_TYPES[arguments.tier]), arguments.prompt + 256

    def ours(*options: str) -> System:
        return systems.tierserve(arguments.model, "--tier", arguments.tier, "--speculate", "off", *options)

    def llama(*options: str) -> System:
        return systems.llama_server("llama.cpp", arguments.llama, gguf, max(arguments.clients), context, *options)

    yield ours(), llama(), list(_routes())
    embed = Call("/v1/embeddings", lambda text: {"model": "any", "input": text})
    yield ours(), llama("--embeddings", "--pooling", "last"), [("Embeddings", embed, embed)]
    if adapter := arguments.adapter:
        roads = [("LoRA adapter", _chat(model="one"), _chat())]
        yield ours("--adapters", f"one={adapter}"), llama("--lora", f"{adapter}.gguf"), roads
    beams = Call("/", lambda text: {"inputs": text, "parameters": {"max_new_tokens": _REPLY, "num_beams": 4}})
    yield ours(), systems.usual_handler(arguments.model), [("4 beams, beside transformers", beams, beams)]


def main() -> None:
    parser = systems.common_arguments(__doc__)
    parser.add_argument("--tier", default="cpu-fp32", choices=GGUF_TYPES)
    parser.add_argument("--adapter", type=Path, help="a LoRA folder, with llama.cpp's conversion of it in FOLDER.gguf")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--prompt", type=int, default=10, help="tokens of fresh text in each prompt")
    parser.add_argument("--only", default="", help="a regular expression for the roads to time")
    arguments = parser.parse_args()
    rows: dict[str, dict[str, float]] = {}
    for *pair, all_roads in _groups(arguments):
        roads = [road for road in all_roads if re.search(arguments.only, road[0])]
        for side, system in enumerate(pair if roads else ()):
            with systems.reporting_failure(system), systems.running(system, arguments.model) as server:
                server.wait_until_quiet()
                for name, *calls in roads:
                    for clients in arguments.clients[: 1 if system.slow else None]:
                        rates = [
                            _rate(server, calls[side], clients, arguments.prompt) for _ in range(1 + (clients < 8))
                        ]
                        rows.setdefault(name, {})[f"{('Ours', 'Peer')[side]}, {clients}"] = max(rates)
    for row in rows.values():
        pairs = ((n, row.get(f"Ours, {n}"), row.get(f"Peer, {n}")) for n in arguments.clients)
        row |= {f"Ratio, {clients}": ours / peer for clients, ours, peer in pairs if ours and peer}
    print_table(f"{Path(arguments.model).name}, {arguments.tier}", rows, ratio=False)


if __name__ == "__main__":
    main()

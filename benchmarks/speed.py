"""Prefill and decode with everything in memory, through HTTP, beside the peers at the same precision."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import systems
from benchmarks.measure import decode_rate, fresh_prompts, prefill_rate, print_table
from benchmarks.systems import GGUF_TYPES, Server, System, gguf_path, running

_PROMPT, _REPLY = 40, 64


def figures(server: Server, arguments: argparse.Namespace) -> Iterator[tuple[str, float]]:
    repeats, reply = (1, 6) if server.system.slow else (arguments.repeats, _REPLY)
    server.seconds(fresh_prompts(server, 1, _PROMPT), 1)
    start_seconds = time.perf_counter() - server.started
    server.wait_until_quiet()
    if length := arguments.context:
        prompt = fresh_prompts(server, 1, length)
        yield f"Prefill {length}", length / server.seconds(prompt, 1)
        # Here a repeated prompt is wanted: where it is cached, the prefill's noise stays out of the decode.
        again, whole = server.seconds(prompt, 1), server.seconds(prompt, _REPLY)
        yield f"Decode after {length}", (_REPLY - 1) / (whole - again)
        return
    yield "Prefill 512", prefill_rate(server, 512, repeats)
    yield "Decode, 1", decode_rate(server, 1, _PROMPT, max(reply, 24), repeats)
    yield f"Decode, {arguments.clients}", decode_rate(server, arguments.clients, _PROMPT, reply, 1)
    yield "Start, s", start_seconds
    yield "Peak, GiB", server.peak_bytes() / 2**30


def measure(system: System, arguments: argparse.Namespace) -> dict[str, float]:
    row: dict[str, float] = {}
    with systems.reporting_failure(system), running(system, arguments.model) as server:
        row.update(figures(server, arguments))
    return row


def peers(tier: str, arguments: argparse.Namespace) -> list[System]:
    found = [systems.usual_handler(arguments.model)] if arguments.handler else []
    sizes = (1, arguments.context + 256) if arguments.context else (arguments.clients, 640)
    gguf = gguf_path(arguments, GGUF_TYPES[tier]) if arguments.gguf else ""
    if arguments.llama:
        found.append(systems.llama_server("llama.cpp", arguments.llama, gguf, *sizes))
    if arguments.ik:
        found.append(systems.llama_server("ik_llama.cpp", arguments.ik, gguf, *sizes, "-rtr"))
    if arguments.openvino and tier in ("cpu-int8", "cpu-int4"):  # the GGUF types that it reads at that precision
        found.append(systems.openvino(arguments.openvino, gguf))
    return found


def main() -> None:
    parser = systems.common_arguments(__doc__)
    parser.add_argument("--tier", nargs="+", default=["cpu-fp32"], choices=GGUF_TYPES)
    parser.add_argument("--handler", action="store_true", help="time the usual handler: transformers in fp32")
    parser.add_argument("--ik", type=Path, help="folder of ik_llama.cpp's programs")
    parser.add_argument("--openvino", type=Path, help="a Python that has openvino-genai")
    parser.add_argument("--context", type=int, help="time one long prompt of this many tokens instead")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    for tier in arguments.tier:
        ours = systems.tierserve(arguments.model, "--tier", tier, "--speculate", "off")
        with running(
            ours, arguments.model
        ) as server:  # compiles and repacks, as a peer's conversion was done beforehand
            server.wait_until_quiet()
        rows = {system.name: measure(system, arguments) for system in (ours, *peers(tier, arguments))}
        print_table(f"{Path(arguments.model).name}, {tier}", rows, ("Start, s", "Peak, GiB"))


if __name__ == "__main__":
    main()

"""Decode under a real memory limit, from uncached files, beside llama.cpp's mmap and accelerate's disk offload."""

import argparse
from pathlib import Path

from benchmarks import systems
from benchmarks.measure import decode_rate, fresh_prompts, print_table
from benchmarks.systems import System, drop_from_page_cache, gguf_path, running

_CLIENTS, _PROMPT, _REPLY = 16, 40, 64
_OFFLOAD_OVERHEAD_MIB = 1024  # what accelerate needs beside its resident layers, to stay within the limit


def limit_argument(parser: argparse.ArgumentParser) -> None:
    example = "systemd-run --user --scope -p MemoryMax={mib}M"
    parser.add_argument("--limiter", default=example, help="runs a command within {mib} MiB, page cache included")


def paged_peers(arguments: argparse.Namespace, mib: int, *llama_options: str) -> list[System]:
    peers = [systems.accelerate_offload(arguments.model, max(mib - _OFFLOAD_OVERHEAD_MIB, 256))]
    if arguments.llama:
        gguf = gguf_path(arguments, "BF16")
        peers.append(systems.llama_server("llama.cpp", arguments.llama, gguf, 1, 256, *llama_options, slow=True))
    return peers


def uncache(arguments: argparse.Namespace) -> None:
    drop_from_page_cache(arguments.model, *([gguf_path(arguments, "BF16")] if arguments.gguf else []))


def measure(system: System, mib: int, arguments: argparse.Namespace) -> dict[str, float]:
    uncache(arguments)
    with running(system, arguments.model, arguments.limiter.format(mib=mib)) as server:
        server.seconds(fresh_prompts(server, 1, _PROMPT), 1)
        rates = {"Decode, 1": decode_rate(server, 1, _PROMPT, 13 if system.slow else _REPLY, 1)}
        if not system.slow:
            rates[f"Decode, {_CLIENTS}"] = decode_rate(server, _CLIENTS, _PROMPT, _REPLY, 1)
        return rates


def main() -> None:
    parser = systems.common_arguments(__doc__)
    limit_argument(parser)
    parser.add_argument("--mib", type=int, nargs="+", default=[1536, 2560])
    arguments = parser.parse_args()
    for mib in arguments.mib:
        contenders = [systems.tierserve(arguments.model, "--speculate", "off"), *paged_peers(arguments, mib)]
        print_table(
            f"{Path(arguments.model).name}, {mib} MiB", {s.name: measure(s, mib, arguments) for s in contenders}
        )


if __name__ == "__main__":
    main()

"""The GPU tiers beside transformers, through HTTP, on random weights of Llama-3-8B's shape. It needs no network."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import systems
from benchmarks.measure import decode_rate, prefill_rate, print_table
from benchmarks.random_checkpoint import write_checkpoint
from benchmarks.systems import Server, System

_VOCABULARY, _HIDDEN = 128256, 4096
_PROMPT, _LONG_PROMPT, _CLIENTS, _LIMIT_GIB = 128, 2000, 64, 10
_ONE, _MANY, _PREFILL = "Decode, 1", f"Decode, {_CLIENTS}", f"Prefill {_LONG_PROMPT}"


def _groups(model: str) -> dict[str, list[tuple[System, list[str]]]]:
    """For each table, the systems and what each is asked. Ours comes first."""

    def ours(tier: str, *options: str) -> System:
        return systems.tierserve(model, "--tier", tier, "--speculate", "off", *options)

    everything = [_ONE, _MANY, _PREFILL]
    return {
        "int8": [
            (ours("gpu-int8"), everything),
            (systems.transformers_on_gpu("transformers, bitsandbytes", model, "int8", slow=True), [_ONE, _PREFILL]),
        ],
        "fp16": [
            (ours("gpu-fp16"), everything),
            (systems.transformers_on_gpu("transformers, generate", model, "generate"), [_ONE, _PREFILL]),
            (systems.transformers_on_gpu("continuous batching", model, "batching"), [_MANY]),
            (systems.transformers_on_gpu("continuous batching, graphs", model, "graphs"), [_MANY]),
        ],
        "offload": [
            (ours("gpu-fp16", "--gpu-memory", f"{_LIMIT_GIB}GiB"), everything),
            (
                systems.transformers_on_gpu("accelerate offload", model, "gpu-offload", _LIMIT_GIB << 10, slow=True),
                [_ONE, _PREFILL],
            ),
        ],
    }


def _rates(server: Server, columns: list[str], *, offloaded: bool) -> dict[str, float]:
    reply = (5 if server.system.slow else 9) if offloaded else 24 if server.system.slow else 128
    measures = {
        _ONE: lambda: decode_rate(server, 1, _PROMPT, reply, 2),
        _MANY: lambda: decode_rate(server, _CLIENTS, _PROMPT, 25 if offloaded else reply, 1 if offloaded else 3),
        _PREFILL: lambda: prefill_rate(server, _LONG_PROMPT, 2),
    }
    return {column: measures[column]() for column in columns}


def _rated_bandwidth() -> float:
    card = torch.cuda.get_device_properties()
    return float(2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8)  # kHz and bits; two transfers a tick


def _upload_rate() -> float:
    source = torch.zeros(1 << 30, dtype=torch.uint8, pin_memory=True)
    target, seconds = source.cuda(), []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)
        seconds.append(time.perf_counter() - start)
    return len(source) / min(seconds)


def _print_share_of_limit(memory: dict[str, int], tokens_per_second: float) -> None:
    if streamed := memory["weight_bytes"] - memory["gpu_bytes"]:
        moved, limit, name = streamed, _upload_rate(), "the measured host-to-device rate"
    else:  # of the embedding table, a token reads one row
        moved, limit, name = memory["gpu_bytes"] - 2 * _VOCABULARY * _HIDDEN, _rated_bandwidth(), "rated bandwidth"
    share = moved * tokens_per_second / limit
    print(f"\nOne stream moves {moved / 1e9:.2f} GB a token: {share:.1%} of {name}, {limit / 1e9:.1f} GB/s", flush=True)


def _measure(system: System, model: str, columns: list[str], *, offloaded: bool) -> dict[str, float]:
    with systems.reporting_failure(system), systems.running(system, model) as server:
        start = {"Start, s": time.perf_counter() - server.started}
        rates = _rates(server, columns, offloaded=offloaded)
        if system.name == "tierserve":
            _print_share_of_limit(server.ask("/info")["memory"], rates[_ONE])
        return rates | start
    return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=list(_groups("")), choices=list(_groups("")))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--checkpoint", type=Path, help="a folder in which to keep the 16 GB model between runs")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; tokens a second")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.checkpoint or Path(scratch)
        if not (folder / "tokenizer.json").exists():
            folder.mkdir(exist_ok=True)
            write_checkpoint(folder, 32, _VOCABULARY)
        for table in arguments.tables:
            rows: dict[str, dict[str, float]] = {}
            for system, columns in _groups(str(folder))[table][: 1 if arguments.no_peers else None]:
                rows[system.name] = _measure(system, str(folder), columns, offloaded=table == "offload")
                print(system.name, rows[system.name], file=sys.stderr)
            print_table(table, rows, ("Start, s",))


if __name__ == "__main__":
    main()

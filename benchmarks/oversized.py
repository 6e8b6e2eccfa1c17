"""Streaming rate for a random-weight checkpoint larger than memory. The checkpoint is deleted afterwards."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import systems
from benchmarks.measure import fresh_prompts, print_table
from benchmarks.paging import limit_argument
from benchmarks.random_checkpoint import layer_bytes, write_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    limit_argument(parser)
    parser.add_argument("--gigabytes", type=float, default=31)
    parser.add_argument("--experts", action="store_true", help="a mixture of experts, limited to a third of its size")
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on the disk to use")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        layers = math.ceil(arguments.gigabytes * 1e9 / layer_bytes(experts=arguments.experts))
        write_checkpoint(Path(folder), layers, 49152, experts=arguments.experts)
        size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
        systems.drop_from_page_cache(folder)
        options = ["--speculate", "off", "--offload-folder", f"{folder}/cache"]
        limiter = arguments.limiter.format(mib=size // 3 >> 20) if arguments.experts else ""
        with systems.running(systems.tierserve(folder, *options), folder, limiter) as server:
            ready_seconds = time.perf_counter() - server.started
            prompt, reply = fresh_prompts(server, 1, 8), 64 if arguments.experts else 16

            def timed(tokens: int) -> tuple[float, int]:
                before = server.ask("/info")["memory"]["bytes_read"]
                return server.seconds(prompt, tokens), server.ask("/info")["memory"]["bytes_read"] - before

            timed(1)
            (short, few), (long, many) = timed(1), timed(reply)
        plan = [sys.executable, "-m", "server", "plan", folder, "--json", "--memory", "1GiB"]
        disk_rate = json.loads(subprocess.run(plan, capture_output=True, check=True).stdout)["disk_bytes_per_second"]
    rate = (many - few) / (long - short)
    figures = {"Checkpoint, GB": size / 1e9, "First start, s": ready_seconds, "Tokens/s": (reply - 1) / (long - short)}
    figures |= {"GB read a token": (many - few) / (reply - 1) / 1e9, "GB/s": rate / 1e9, "Disk, GB/s": disk_rate / 1e9}
    print_table("Random weights", {"mixture of experts" if arguments.experts else "dense": figures})


if __name__ == "__main__":
    main()

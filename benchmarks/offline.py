"""`tierserve batch` and `tierserve tune` under a real memory limit, and the memory of a job ten times as long."""

import argparse
import json
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.measure import print_table
from benchmarks.paging import limit_argument
from benchmarks.systems import drop_from_page_cache
from benchmarks.tuning import write_manual


def run(arguments: argparse.Namespace, mib: int, command: str, *options: object) -> tuple[str, float]:
    """The command's log, and its peak resident MiB. A limit of 0 is none."""
    if mib:
        drop_from_page_cache(arguments.model)
    limiter = shlex.split(arguments.limiter.format(mib=mib)) if mib else []
    words = [*limiter, sys.executable, "-m", "server", command, arguments.model, *map(str, options), *arguments.flags]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        log = process.stderr.read() if process.stderr else ""
        _, status, usage = os.wait4(process.pid, 0)
    print(*(line for line in log.splitlines() if line.strip() and "%|" not in line), sep="\n", file=sys.stderr)
    if status:
        raise SystemExit(f"tierserve {command} failed")
    return log, usage.ru_maxrss / 1024


def batch(arguments: argparse.Namespace, mib: int, rows: int, scratch: Path) -> dict[str, float]:
    """Each prompt is a few words from Python's own manual."""
    words, source, output = " ".join(topics.values()).split(), scratch / "in.jsonl", scratch / f"{mib}-{rows}.jsonl"
    starts = random.Random(0).choices(range(len(words) - arguments.words), k=rows)
    prompts = (" ".join(["Explain:", *words[start : start + arguments.words]]) for start in starts)
    source.write_text("".join(json.dumps({"inputs": prompt}) + "\n" for prompt in prompts))
    parameters = json.dumps({"max_new_tokens": arguments.reply, "temperature": 0})
    log, peak = run(arguments, mib, "batch", "--input", source, "--output", output, "--parameters", parameters)
    seconds = float(re.findall(r"rows in ([\d.]+) seconds", log)[0])
    tokens = sum(json.loads(line)["response"]["body"]["generated_tokens"] for line in output.read_bytes().splitlines())
    return {"Seconds": seconds, "Rows/s": rows / seconds, "Generated tokens/s": tokens / seconds, "Peak MiB": peak}


def tune(arguments: argparse.Namespace, mib: int, scratch: Path) -> dict[str, float]:
    files, output = write_manual(scratch), scratch / f"tuned-{mib}"
    _, peak = run(
        arguments, mib, "tune", "--data", *files["data"], "--held-out", *files["held_out"], "--output", output
    )
    report = json.loads((output / "tuning.json").read_bytes())
    return {
        "Active, millions": report["active_parameters"] / 1e6,
        "Groups changed, %": 100 * sum(g["moved"] > 0 for g in report["groups"].values()) / len(report["groups"]),
        "Loss before": report["losses"][0]["held_out"],
        "Loss after": report["losses"][-1]["held_out"],
        "Seconds a step": report["seconds_per_step"],
        "Peak MiB": peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the command.", allow_abbrev=False)
    parser.add_argument("command", choices=["batch", "tune"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--mib", type=int, nargs="+", default=[0], help="limits; 0 is none")
    parser.add_argument("--rows", type=int, nargs="+", default=[200])
    parser.add_argument("--words", type=int, default=12, help="in a prompt")
    parser.add_argument("--reply", type=int, default=32, help="most tokens")
    limit_argument(parser)
    arguments, flags = parser.parse_known_args()
    arguments.flags, table = flags, {}
    with tempfile.TemporaryDirectory() as scratch:
        for mib in arguments.mib:
            limit = f"{mib} MiB" if mib else "No limit"
            if arguments.command == "tune":
                table[limit] = tune(arguments, mib, Path(scratch))
            else:
                table |= {
                    f"{limit}, {rows} rows": batch(arguments, mib, rows, Path(scratch)) for rows in arguments.rows
                }
    print_table(Path(arguments.model).name, table, ratio=False)


if __name__ == "__main__":
    main()

"""The interfaces that need no server, each in a new process, beside the script that transformers' users would write."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.tasks import PROSE

_REPLY = 48
_HANDLER = """
from handler import EndpointHandler
handler = EndpointHandler(model)
def generate(texts):
    replies = handler({"inputs": texts, "parameters": {"max_new_tokens": reply, "temperature": 0}})
    return sum(one["generated_tokens"] for one in replies)
"""
_TRANSFORMERS = """
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
def generate(texts):
    chats = [[{"role": "user", "content": text}] for text in texts]
    given = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = network.generate(**given, max_new_tokens=reply, do_sample=False, repetition_penalty=1.05)
    return int((tokens[:, given["input_ids"].shape[1] :] != tokenizer.pad_token_id).sum())
"""
_TIMED = """
import json, sys, time
model, reply, calls = json.loads(sys.argv[1])
{}
for texts in calls:
    start = time.perf_counter()
    print(generate(texts) / (time.perf_counter() - start))
"""


def run(*arguments: object) -> tuple[float, list[str]]:
    """Seconds from start to end, and the lines of output."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True)
    return time.perf_counter() - start, done.stdout.splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=64)
    arguments = parser.parse_args()
    model, count = arguments.model, arguments.rows
    texts = [f"{number}. {PROSE[number % len(PROSE)]}" for number in range(count)]

    def script(source: str, *calls: list[str]) -> tuple[float, list[str]]:
        return run("-c", _TIMED.format(source), json.dumps([model, _REPLY, calls]))

    script(_HANDLER, PROSE[:1])  # compiles
    rows = {}
    for name, source in (("tierserve", _HANDLER), ("transformers", _TRANSFORMERS)):
        _, (_, alone, together) = script(source, PROSE[:1], PROSE[1:2], texts)
        rows[name] = {"Handler, 1": float(alone), f"Handler, {count}": float(together)}
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "in.jsonl")).write_text("".join(json.dumps({"inputs": text}) + "\n" for text in texts))
        options = "--output", Path(scratch, "out.jsonl"), "--parameters"
        parameters = json.dumps({"max_new_tokens": _REPLY, "temperature": 0})
        rows["tierserve"]["Batch, s"] = run("-m", "server", "batch", model, "--input", file, *options, parameters)[0]
    rows["transformers"]["Batch, s"] = script(_TRANSFORMERS, texts)[0]
    rows["tierserve"]["Plan, s"] = run("-m", "server", "plan", model)[0]
    print_table(Path(model).name, rows, ("Batch, s",))


if __name__ == "__main__":
    main()

"""Mean KL divergence from transformers' fp32, beside llama.cpp's quantisations on the same tokens."""

import argparse
import inspect
import re
import subprocess
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from benchmarks import systems
from benchmarks.logits import logits_of
from benchmarks.measure import print_table
from benchmarks.systems import GGUF_TYPES, gguf_path
from benchmarks.tasks import PROSE
from configs.settings import load_settings
from engine.assembly import assemble
from engine.engine import Engine
from engine.request import Request

_WINDOW, _WINDOWS = 512, 3  # for each kind of text; as in llama.cpp, each window's second half is scored


def corpus(model: str) -> list[list[int]]:
    """Windows of prose, of code, and of chat with the model's own replies."""
    engine = Engine(load_settings(model=model, tier="cpu-fp32"))
    questions = [
        f"{task} {wish}" for task in PROSE for wish in ("Be brief.", "Be thorough.", "Use simple words.", "Be funny.")
    ]
    prompts = [engine.prompts.from_messages([{"role": "user", "content": question}]) for question in questions]
    replies = engine.generate([Request(prompt=prompt, max_tokens=110) for prompt in prompts])
    chat = "".join(f"User: {q}\nAssistant: {reply.text}\n\n" for q, reply in zip(questions, replies, strict=True))
    texts = [" ".join(topics["execmodel"].split() + topics["types"].split()[:1500]), inspect.getsource(textwrap), chat]
    tokens = [token for text in texts for token in engine.prompts.from_text(text)[: _WINDOW * _WINDOWS]]
    engine.close()
    return [tokens[at : at + _WINDOW] for at in range(0, len(tokens) - _WINDOW + 1, _WINDOW)]


def scored(logits: torch.Tensor) -> torch.Tensor:
    return logits[_WINDOW // 2 : -1].double().log_softmax(1)


def llama_divergences(arguments: argparse.Namespace, text: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)

        def run(kind: str, *options: str) -> str:
            command = [arguments.llama / "llama-perplexity", "-m", gguf_path(arguments, kind), "-c", str(_WINDOW)]
            command += ["--kl-divergence-base", f"{folder}/base", "--no-escape", *options]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        run("F32", "-f", f"{folder}/text")
        outputs = {tier: run(GGUF_TYPES[tier], "--kl-divergence") for tier in ("cpu-int8", "cpu-int4")}
    return {tier: float(re.findall(r"Mean\s+KLD:\s+(\S+)", output)[0]) for tier, output in outputs.items()}


@torch.no_grad()
def main() -> None:
    parser = systems.common_arguments(__doc__)
    parser.add_argument("--tier", nargs="+", default=GGUF_TYPES, choices=GGUF_TYPES)
    arguments = parser.parse_args()
    windows = corpus(arguments.model)
    reference = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    expected = [scored(reference(torch.tensor([window])).logits[0]) for window in windows]
    del reference
    ours = {}
    for tier in arguments.tier:
        parts = assemble(load_settings(model=arguments.model, tier=tier))
        found = (scored(logits_of(parts, [window])[0]) for window in windows)
        ours[tier] = float(torch.cat([(p.exp() * (p - q)).sum(1) for p, q in zip(expected, found, strict=True)]).mean())
    rows = {"tierserve": ours}
    if arguments.llama:
        text = parts.model.tokenizer.decode([token for window in windows for token in window])
        rows["llama.cpp Q8_0, Q4_K_M"] = llama_divergences(arguments, f"{text}\n\nThe end.")
    print_table(f"KL over {sum(map(len, expected))} of {len(windows) * _WINDOW} tokens", rows, tuple(ours))


if __name__ == "__main__":
    main()

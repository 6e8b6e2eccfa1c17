"""Rotation beside full fine-tuning with transformers and torch's AdamW, on the same batches in the same order."""

import argparse
import json
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.measure import print_table
from configs.settings import load_settings
from loaders.shards import Shards
from loaders.source import Source
from training.examples import Batch, Cursor, Encoder, Examples, as_batch
from training.job import tune
from training.options import TuneOptions
from training.schedule import rate_factor


def write_manual(folder: Path) -> dict[str, list[str]]:
    """Python's own manual. Its topics repeat passages, so each paragraph is used once. Whole passages are held out."""
    paragraphs = list(dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")))
    passages = ["\n\n".join(paragraphs[start : start + 24]) for start in range(0, len(paragraphs), 24)]
    random.Random(0).shuffle(passages)
    for name, texts in (("held_out", passages[::8]), ("data", [p for n, p in enumerate(passages) if n % 8])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {name: [str(folder / f"{name}.jsonl")] for name in ("data", "held_out")}


def row(rate: float, before: float, after: float, seconds: float) -> dict[str, float]:
    return {"Rate": rate, "Loss before": before, "Loss after": after, "Drop": before - after, "Seconds a step": seconds}


def by_rotation(model: str, options: TuneOptions) -> dict[str, float]:
    report = tune(load_settings(model=model), options)
    before, *_, after = (entry["held_out"] for entry in report["losses"])
    return row(report["learning_rate"], before, after, report["seconds_per_step"])


def in_full(name: str, options: TuneOptions, rate: float) -> dict[str, float]:
    """Every parameter trains, the embeddings and norms too."""
    folder, device = (
        Source(load_settings(model=name)).folder,
        torch.device("cuda" if options.device == "cuda" else "cpu"),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    encoder = Encoder(
        transformers.AutoTokenizer.from_pretrained(folder), model.config.vocab_size, options.sequence_length
    )
    examples = Examples(Shards(options.data), Shards(options.held_out), options.held_out_size, encoder, options.seed)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    tokens, steps = options.batch_size * options.sequence_length, options.steps or 1

    def loss_of(batch: Batch) -> float:
        total = 0.0
        for inputs, targets in batch.parts:
            with torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bf16"):
                logits = model(input_ids=inputs, use_cache=False).logits.flatten(0, 1).float()
            loss = cross_entropy(logits, targets.flatten(), reduction="sum") / batch.tokens
            if loss.requires_grad:
                torch.autograd.backward(loss)
            total += loss.item()
        return total

    held_out_loss = torch.no_grad()(lambda: loss_of(as_batch(examples.held_out, tokens, device)))
    before, started = held_out_loss(), time.perf_counter()
    with closing(examples.batches(Cursor(), options.batch_size, tokens, device)) as batches:
        for step in range(steps):
            loss_of(next(batches))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.param_groups[0]["lr"] = rate * rate_factor(step, steps)
            optimiser.step()
            optimiser.zero_grad()
    seconds = (time.perf_counter() - started) / steps
    return row(rate, before, held_out_loss(), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="fp32", choices=["bf16", "fp32"])
    parser.add_argument("--active-parameters", default="27M")
    parser.add_argument("--rotate-every", type=int)
    parser.add_argument("--train-embeddings", action="store_true")
    parser.add_argument("--train-norms", action="store_true")
    parser.add_argument("--rotate-fraction", type=float, default=0.25)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--sequence-length", type=int, default=128)
    parser.add_argument("--held-out-size", type=int, default=32)
    for method in ("full", "rotation", "quantized"):
        parser.add_argument(f"--{method}", type=float, nargs="*", default=[], help="rates to try; 0 is tune's default")
    given = vars(parser.parse_args())
    model, rates = given.pop("model"), {method: given.pop(method) for method in ("rotation", "quantized", "full")}
    rows = {}
    for method, rate in ((name, tried) for name in rates for tried in rates[name]):
        with tempfile.TemporaryDirectory() as scratch:
            given |= write_manual(Path(scratch)) | {"output": Path(scratch, "tuned"), "learning_rate": rate or None}
            options = TuneOptions(quantize=method == "quantized", **given)
            figures = in_full(model, options, rate) if method == "full" else by_rotation(model, options)
            rows[f"{method}, {rate or 'default'}"] = figures
            print(method, rate, figures, flush=True)
    print_table(f"{Path(model).name}, {given['steps']} steps in {given['precision']}", rows, ratio=False)


if __name__ == "__main__":
    main()

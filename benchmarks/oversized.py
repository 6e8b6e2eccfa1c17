"""Streaming rate for a random-weight checkpoint larger than memory. The checkpoint is deleted afterwards."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks import systems
from benchmarks.measure import fresh_prompts, print_table
from benchmarks.paging import limit_argument

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_checkpoint(folder: Path, gigabytes: float, *, experts: bool) -> None:
    """Llama-3-8B's layers, or those of a model that routes each token to 2 of 16 experts."""
    hidden, inner, shared = (2048, 2048, 512) if experts else (4096, 14336, 1024)
    layer: dict[str, tuple[int, ...]] = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{name}_proj": (hidden if name in "qo" else shared, hidden) for name in "qkvo"}
    mlp = [(inner, hidden), (hidden, inner), (inner, hidden)]
    if experts:
        layer["block_sparse_moe.gate"] = (16, hidden)
        layer |= {f"block_sparse_moe.experts.{e}.w{n + 1}": shape for e in range(16) for n, shape in enumerate(mlp)}
    else:
        layer |= {f"mlp.{name}_proj": shape for name, shape in zip(("gate", "down", "up"), mlp, strict=True)}
    count = math.ceil(gigabytes * 1e9 / sum(2 * math.prod(shape) for shape in layer.values()))
    shards = [{f"model.layers.{index}.{name}": shape for name, shape in layer.items()} for index in range(count)]
    shards.append({"model.embed_tokens": (49152, hidden), "lm_head": (49152, hidden), "model.norm": (hidden,)})

    noise = (torch.randn(1 << 28) * 0.02).bfloat16()
    places: dict[str, str] = {}
    for number, shapes in enumerate(shards):
        tensors = {}
        for name, shape in shapes.items():
            start = int(torch.randint(len(noise) - math.prod(shape), ()))
            numbers = noise[start : start + math.prod(shape)].view(shape)
            tensors[f"{name}.weight"] = (
                numbers * 25 if "embed" in name else numbers + 1 if len(shape) == 1 else numbers.clone()
            )
        save_file(tensors, folder / f"{number}.safetensors")
        places |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": count, "vocab_size": 49152}
    sizes |= {"num_attention_heads": hidden // 128, "num_key_value_heads": shared // 128}
    config = transformers.MixtralConfig(num_local_experts=16, **sizes) if experts else transformers.LlamaConfig(**sizes)
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    limit_argument(parser)
    parser.add_argument("--gigabytes", type=float, default=31)
    parser.add_argument("--experts", action="store_true", help="a mixture of experts, limited to a third of its size")
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on the disk to use")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        write_checkpoint(Path(folder), arguments.gigabytes, experts=arguments.experts)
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

"""Checkpoints of real shapes with random weights, made quickly and with no network."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

Shapes = dict[str, tuple[int, ...]]


def _sizes(experts: bool) -> tuple[int, int, int]:
    return (2048, 2048, 512) if experts else (4096, 14336, 1024)


def _layer(experts: bool) -> Shapes:
    hidden, inner, shared = _sizes(experts)
    layer: Shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{name}_proj": (hidden if name in "qo" else shared, hidden) for name in "qkvo"}
    mlp = [(inner, hidden), (hidden, inner), (inner, hidden)]
    if not experts:
        return layer | {f"mlp.{name}_proj": shape for name, shape in zip(("gate", "down", "up"), mlp, strict=True)}
    layer["block_sparse_moe.gate"] = (16, hidden)
    return layer | {f"block_sparse_moe.experts.{e}.w{n + 1}": shape for e in range(16) for n, shape in enumerate(mlp)}


def layer_bytes(*, experts: bool) -> int:
    return sum(2 * math.prod(shape) for shape in _layer(experts).values())


def write_checkpoint(folder: Path, layers: int, vocabulary: int, *, experts: bool = False) -> None:
    """Llama-3-8B's layers in bf16, or those of a model that routes each token to 2 of 16 experts."""
    (hidden, inner, shared), layer = _sizes(experts), _layer(experts)
    shards = [{f"model.layers.{index}.{name}": shape for name, shape in layer.items()} for index in range(layers)]
    shards.append(
        {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden), "model.norm": (hidden,)}
    )
    period = (1 << 26) + 1  # odd, so that no two rows are alike
    noise = (torch.randn(period) * 0.02).bfloat16().repeat(max(vocabulary, inner) * hidden // period + 2)

    def tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        numbers = noise[int(torch.randint(period, ())) :][: math.prod(shape)].view(shape)
        return numbers * 25 if "embed" in name else numbers + 1 if len(shape) == 1 else numbers.clone()

    def write(number: int, shapes: Shapes) -> None:
        tensors = {f"{name}.weight": tensor(name, shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{number}.safetensors")

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(write, range(len(shards)), shards))
    places = {f"{name}.weight": f"{number}.safetensors" for number, shapes in enumerate(shards) for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": hidden // 128, "num_key_value_heads": shared // 128}
    sizes |= {"max_position_embeddings": 8192}
    config = transformers.MixtralConfig(num_local_experts=16, **sizes) if experts else transformers.LlamaConfig(**sizes)
    config.save_pretrained(folder)
    _tokenizer(vocabulary).save_pretrained(folder)


def _tokenizer(vocabulary: int) -> transformers.TokenizersBackend:
    """Text is read a byte at a time. The other ids stand for strings of letters."""
    words = map("".join, product("abcdefghijklmnopqrstuvwxyz", repeat=4))
    pieces = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += islice(words, vocabulary - len(pieces))
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.TokenizersBackend(tokenizer_object=core, bos_token="<s>", eos_token="</s>")

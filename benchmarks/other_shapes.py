"""Saves random-weight models of shapes that no small public model has, and a LoRA adapter, for the other benchmarks."""

import argparse
from pathlib import Path

import peft
import torch
import transformers

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHARED = {"vocab_size": 49152, "hidden_size": 1024, "num_hidden_layers": 12, "tie_word_embeddings": True}
_CONFIGS = {
    # Qwen3-30B-A3B, with every size halved and a quarter of the layers.
    "experts": transformers.Qwen3MoeConfig(
        num_attention_heads=16, num_key_value_heads=2, head_dim=128, moe_intermediate_size=384, num_experts=64,
        num_experts_per_tok=8, norm_topk_prob=True, **_SHARED,
    ),
    # Qwen3.5-0.8B with half its layers: three of gated delta rule to each one of attention.
    "hybrid": transformers.Qwen3_5TextConfig(
        num_attention_heads=8, num_key_value_heads=2, intermediate_size=3584, linear_num_value_heads=16, **_SHARED
    ),
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    for name, config in _CONFIGS.items():
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(folder / name)
    # It starts as no change, and costs what a trained one does.
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(_TOKENIZER), lora)
    adapted.save_pretrained(str(folder / "adapter"))


if __name__ == "__main__":
    main()

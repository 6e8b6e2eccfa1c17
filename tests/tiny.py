"""Tiny random checkpoints of any architecture, with a byte-level tokenizer."""

import tokenizers
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

VOCABULARY, WINDOW = 272, 12  # the tokenizer has 260 tokens, so the head has surplus rows
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# Each small size, and the settings that take it.
_SMALL = {
    VOCABULARY: "unpadded_vocab_size vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    128: "intermediate_size ffn_dim n_inner ffn_hidden_size dff d_inner decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size mamba_d_ssm",
    64: "hidden_size n_embd d_model emb_dim word_embed_proj_dim embedding_size lru_width "
    "attention_hidden_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size embedding_dim",
    32: "index_n_heads q_lora_rank kv_lora_rank",
    16: "linear_head_dim head_dim d_head v_head_dim kv_channels dim_head global_head_dim linear_key_head_dim "
    "linear_value_head_dim mamba_d_head mamba_head_dim mamba_headdim hidden_size_per_layer_input "
    "index_head_dim swa_head_dim",
    WINDOW: "sliding_window window_size attention_chunk_size attention_window_size sliding_window_size index_topk",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads n_mamba_heads "
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size laurel_rank",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads "
    "n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads zero_expert_num "
    "swa_num_attention_heads",
    2: "num_experts_per_token num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts "
    "linear_num_key_heads sliding_window_pattern full_attention_interval attn_layer_period "
    "swa_num_key_value_heads no_rope_layer_interval",
    1: "n_shared_experts num_expert_group index_num_heads n_group topk_group first_k_dense_replace "
    "mamba_n_groups n_groups attn_layer_offset num_dense_layers bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_LATENT = {"num_key_value_heads": 4}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32}
_MAMBA2 = {"num_heads": 8, "head_dim": 16}
# What the sizes above do not settle.
_OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": _MAMBA2,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "youtu": {"pad_token_id": None},  # transformers clears the padding row again after loading it
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"num_hidden_layers": 6, **_ZAMBA},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, **_ZAMBA},
    "bailing_hybrid": {"layer_group_size": 2},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"num_hidden_layers": 10, "index_topk": 2048},
    "dots3_note_text": {"per_layer_config": None, "swa_head_dim": 256},
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "hidden_size": 64},
    },
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "bamba": {"attn_layer_indices": [1, 3]},
}


def small_settings(config_class, **overrides):
    default = config_class()
    values = vars(default)
    known = {name for name, value in values.items() if not isinstance(value, (list, tuple, dict))}
    settings = {name: size for size, names in _SMALL.items() for name in names.split() if name in known}
    if values.get("kv_lora_rank"):
        settings |= _LATENT | ({"head_dim": 8} if "head_dim" in known else {})
    settings |= {name: value for name, value in {"eos_token_id": 2, "is_decoder": True}.items() if name in values}
    for name in config_class.sub_configs:
        if isinstance(part := values.get(name), transformers.PreTrainedConfig):
            settings[name] = small_settings(type(part)) | ({"model_type": part.model_type} if part.model_type else {})
    return settings | _OWN.get(config_class.model_type, {}) | overrides


def tiny_config(model_type, **overrides):
    return CONFIG_MAPPING[model_type](**small_settings(CONFIG_MAPPING[model_type], **overrides))


def byte_tokenizer():
    specials = ["<pad>", "<s>", "<|end|>", "<|turn|>"]
    pieces = specials + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(specials)
    return transformers.TokenizersBackend(
        tokenizer_object=core, bos_token="<s>", eos_token="<|end|>", chat_template=TEMPLATE
    )


@torch.no_grad()
def save_tiny(folder, config, dtype=torch.bfloat16, **options):
    """Saves a model in which every weight matters: the usual initialisation leaves norms at 1 and biases at 0."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.1 if weight.ndim == 1 else 0.7 * max(weight.shape[-1:] or [1]) ** -0.5)
    model.to(dtype).save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def random_prompts(*lengths):
    return [torch.randint(4, 260, (length,)).tolist() for length in lengths]

from dataclasses import replace

import pytest
import torch

from benchmarks.logits import logits_of
from engine.request import Request
from loaders.routed_experts import RoutedExperts
from tests.architectures import check_against_transformers
from tests.test_adapters import assert_follows
from tests.tiny import random_prompts, reference_model, save_tiny, tiny_config

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
CASES = [
    ("llama", {"attention_bias": True, "mlp_bias": True}, "fused"),
    ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "fused"),
    ("llama", {"hidden_size": 72, "intermediate_size": 100, "head_dim": 18}, "fused"),
    ("mistral", {}, "fused"),
    ("qwen2", {"use_sliding_window": True, "max_window_layers": 2}, "fused"),
    ("qwen3", {}, "fused"),
    ("phi3", {"partial_rotary_factor": 0.5}, "fused"),
    ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}, "fused"),
    ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9}, "fused"),
    ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 2}, "fused"),
    ("smollm3", {}, "fused"),
    ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 5.0}, "fused"),
    ("olmo2", {}, "fused"),
    ("gpt2", {}, "fused"),
    ("mixtral", {}, "fused"),
    ("qwen2_moe", {"use_sliding_window": True, "max_window_layers": 4}, "fused"),
    ("gpt_oss", {}, "fused"),
    ("cohere", {}, "packed"),
    ("deepseek_v3", {}, "packed"),
    ("diffllama", {}, "packed"),
    ("gpt_neox", {}, "packed"),
    ("llama4_text", {}, "general"),
    ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "general"),
    ("granitemoehybrid", {}, "general"),
    ("gemma3n_text", {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}, "packed"),
    ("gemma3", {}, "fused"),
    ("mamba", {}, "general"),
    ("bloom", {}, "general"),
]


@pytest.mark.parametrize(("model_type", "overrides", "runner"), CASES, ids=[case[0] for case in CASES])
def test_architecture_matches_transformers(tmp_path, model_type, overrides, runner):
    parts = check_against_transformers(save_tiny(tmp_path, tiny_config(model_type, **overrides)))
    assert parts.runner.name == runner, parts.findings.passed_over


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_any_float_checkpoint_in_shards_that_split_layers(tmp_path, dtype):
    save_tiny(tmp_path, tiny_config("llama"), dtype, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 4
    check_against_transformers(tmp_path)


def test_concurrent_requests_to_a_state_space_model_share_each_read(tmp_path):
    parts = check_against_transformers(save_tiny(tmp_path, tiny_config("mamba")))
    reads = []
    for prompts in ([[5]], [[5]], [[5], [6], [7], [8]]):
        logits_of(parts, prompts)
        reads.append(parts.model.cpu.pager.figures()["bytes_read"])
    assert reads[2] - reads[1] == reads[1] - reads[0] > 0


@pytest.mark.parametrize(
    ("model_type", "compiled"), [("qwen3_moe", True), ("deepseek_v3", True), ("gpt_oss", False), ("deepseek_v4", False)]
)
def test_experts_are_compiled_unless_they_have_a_bias_or_a_limit(tmp_path, model_type, compiled):
    parts = check_against_transformers(save_tiny(tmp_path, tiny_config(model_type, num_hidden_layers=2)))
    used = [part.forward for part in parts.model.module.modules() if isinstance(part.forward, RoutedExperts)]
    assert bool(used) == compiled


@pytest.mark.parametrize(
    ("model_type", "overrides", "compiled"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "num_local_experts": 19, "num_experts_per_tok": 5}, True),
        ("olmoe", {"norm_topk_prob": False}, True),
        ("qwen2_moe", {}, True),
        ("glm4_moe", {}, False),
        ("minimax_m2", {}, False),
    ],
)
def test_softmax_routers_are_compiled_and_give_the_same_bits_in_any_batch(tmp_path, model_type, overrides, compiled):
    parts = check_against_transformers(save_tiny(tmp_path, tiny_config(model_type, num_hidden_layers=2, **overrides)))
    assert (parts.runner.name, parts.runner.invariant) == ("fused", compiled)
    prompts = random_prompts(9, 30)
    assert not compiled or logits_of(parts, prompts)[0].equal(logits_of(parts, prompts[:1])[0])


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [("qwen3_5_text", {"linear_key_head_dim": 12, "linear_value_head_dim": 35}), ("qwen3_5_moe_text", {})],
)
def test_gated_delta_layers_are_compiled(tmp_path, model_type, sizes):
    parts = check_against_transformers(save_tiny(tmp_path, tiny_config(model_type, **sizes)))
    assert parts.runner.name == "fused", parts.findings.passed_over


def test_a_recurrent_state_is_never_taken_from_the_prefix_cache_and_follows_beams(tmp_path, start):
    folder, [prompt] = save_tiny(tmp_path, tiny_config("qwen3_5_text")), random_prompts(40)
    engine, request = start(folder), Request(prompt=prompt, max_tokens=20, ignore_eos=True)
    [alone] = engine.generate([request])
    assert engine.generate([request, replace(request, prompt=prompt[:35]), request])[::2] == [alone, alone]
    [beams] = engine.generate([Request(prompt=prompt, max_tokens=12, beams=3)])
    assert_follows(reference_model(folder), beams, prompt)

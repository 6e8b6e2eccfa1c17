import json
from dataclasses import replace

import peft
import pytest
import torch

from engine.request import Request, RequestError
from loaders.errors import CheckpointError
from tests.servers import running_server
from tests.tiny import byte_tokenizer, reference_model, save_tiny, tiny_config

REQUEST = Request(prompt=list(range(10, 50)), max_tokens=6, score_prompt=True, ignore_eos=True)


def save_adapter(base, folder, tokens=None, **options):
    """Returns the adapted model too."""
    model = reference_model(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight += torch.randn_like(weight) * 0.1
    model.save_pretrained(folder)
    return folder, model.eval()


def assert_follows(model, reply, prompt, tolerance=1e-3):
    tokens = [*prompt, *(token.id for token in reply.tokens)]
    expected = model(input_ids=torch.tensor([tokens])).logits[0, :-1].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    found = [token.logprob for token in (*reply.prompt[1:], *reply.tokens)]
    assert found == pytest.approx(expected[-len(found) :].tolist(), abs=tolerance)


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gpt2", "cohere", "bloom"])
def test_several_adapters_and_the_base_share_a_batch(tmp_path, start, model_type):
    base = save_tiny(tmp_path / "base", tiny_config(model_type))
    one, first = save_adapter(base, tmp_path / "one", lora_alpha=16)
    two, second = save_adapter(base, tmp_path / "two", use_rslora=True, alpha_pattern={r"0\.mlp\.\w+": 3}, r=6)
    engine, models = (
        start(base, adapters=f"one={one},two={two}"),
        {"one": first, None: reference_model(base), "two": second},
    )
    for request in (REQUEST, replace(REQUEST, score_prompt=False)):  # the second meets the first's cached blocks
        replies = engine.generate([replace(request, adapter=name) for name in models])
        for model, reply in zip(models.values(), replies, strict=True):
            assert_follows(model, reply, request.prompt)
    with pytest.raises(RequestError, match="there are: one, two"):
        engine.generate([replace(REQUEST, adapter="three")])


def test_an_adapter_reaches_the_gate_of_a_shared_expert(tmp_path, start):
    base = save_tiny(tmp_path / "base", tiny_config("qwen2_moe", num_hidden_layers=2))
    folder, model = save_adapter(base, tmp_path / "adapter", target_modules=["shared_expert_gate"])
    assert_follows(model, start(folder).generate([REQUEST])[0], REQUEST.prompt)


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    ],
)
def test_an_adapter_alone_finds_its_base_and_brings_its_tokens(llama, tmp_path, start, options):
    folder, model = save_adapter(llama, tmp_path / "adapter", tokens=300, **options)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"new{number}" for number in range(40)])
    tokenizer.save_pretrained(folder)
    engine = start(folder)
    prompt = engine.prompts.from_text("a new39 b")
    assert 299 in prompt
    assert_follows(model, engine.generate([replace(REQUEST, prompt=prompt)])[0], prompt)
    with pytest.raises(CheckpointError, match="serve it by itself"):
        start(llama, adapters=f"x={folder}")


def test_what_cannot_be_honoured_is_refused_by_name(llama, tmp_path, start):
    with pytest.raises(CheckpointError, match=r"use_dora.*merge_and_unload"):
        start(save_adapter(llama, tmp_path / "dora", use_dora=True)[0])
    folder, _ = save_adapter(llama, tmp_path / "moved")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "/gone/for/good"}))
    with pytest.raises(CheckpointError, match="--base-model"):
        start(folder)
    with pytest.raises(CheckpointError, match="another base model"):
        start(folder, base_model=str(save_tiny(tmp_path / "wider", tiny_config("llama", intermediate_size=192))))


def test_clients_choose_an_adapter_by_model_or_adapter_id(llama, tmp_path):
    with running_server(llama, "--adapters", f"tuned={save_adapter(llama, tmp_path / 'a')[0]}") as server:
        replies = {m: server.ok("/v1/completions", prompt="abc", model=m, temperature=0) for m in ("tuned", "other")}
        texts = [reply["choices"][0]["text"] for reply in replies.values()]
        by_id = server.ok("/generate", inputs="abc", parameters={"adapter_id": "tuned", "max_new_tokens": 16})
        assert by_id["generated_text"] == texts[0] != texts[1]
        assert [model["id"] for model in server.get("/v1/models").json()["data"]] == [
            r["model"] for r in replies.values()
        ][::-1]

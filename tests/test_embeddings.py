import json

import openai
import pytest
import torch

from engine.request import Request, RequestError
from tests.servers import SMOL
from tests.tiny import random_prompts, reference_model, save_tiny, tiny_config


def test_the_sdk_gets_the_last_token_s_state_at_unit_length(server):
    client, prompts = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused"), [[504, 3575, 282], [314] * 20]
    reply, reference = client.embeddings.create(model="x", input=prompts), reference_model(SMOL).model
    for prompt, item in zip(prompts, reply.data, strict=True):
        state = reference(torch.tensor([prompt])).last_hidden_state[0, -1]
        assert item.embedding == pytest.approx((state / state.norm()).tolist(), abs=1e-5)
    [short] = client.embeddings.create(model="x", input="text", dimensions=8, encoding_format="float").data
    assert (len(short.embedding), sum(number**2 for number in short.embedding)) == (8, pytest.approx(1))


def describe_pooling(folder, flag, *more):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | dict.fromkeys(more, "2")
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": False, flag: True}))


@pytest.mark.parametrize(
    ("model_type", "flag", "pool"),
    [
        ("llama", "pooling_mode_mean_tokens", lambda states: states.mean(0)),
        ("cohere", "pooling_mode_max_tokens", lambda states: states.amax(0)),
        ("mamba", "pooling_mode_lasttoken", lambda states: states[-1]),
    ],
)
def test_a_pooling_config_is_followed_on_every_runner(tmp_path, start, model_type, flag, pool):
    describe_pooling(save_tiny(tmp_path, tiny_config(model_type)), flag)
    prompts, reference = random_prompts(200, 3, 150), reference_model(tmp_path).base_model
    replies = start(tmp_path).generate([Request(prompt=prompt, max_tokens=0, embed=True) for prompt in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.embedding == pytest.approx(pool(reference(torch.tensor([prompt]))[0][0]).tolist(), abs=1e-3)


def test_a_recipe_that_we_cannot_follow_is_refused(llama, start):
    describe_pooling(llama, "pooling_mode_mean_tokens", "Dense")
    with pytest.raises(RequestError, match="Dense"):
        start(llama).generate([Request(prompt=[5], max_tokens=0, embed=True)])

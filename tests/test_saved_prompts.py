import shutil
from dataclasses import replace

import pytest

from engine.request import Request
from tests.tiny import save_tiny, tiny_config

REQUEST = Request(prompt=list(range(10, 80)), max_tokens=8, top_logprobs=2, ignore_eos=True)


@pytest.fixture
def after_restart(llama, tmp_path, start):
    def ask(request=REQUEST, **flags):
        engine = start(llama, **{"offload_folder": tmp_path / "cache", "prefix_cache_disk": "10MiB"} | flags)
        [reply] = engine.generate([request])
        engine.close()
        return reply.finish.cached_tokens, reply.tokens

    return ask


def test_prompts_outlive_a_restart_and_a_damaged_entry_is_a_miss(after_restart, tmp_path):
    cached, tokens = after_restart()
    assert (cached, after_restart()) == (0, (64, tokens))
    for number, path in enumerate(tmp_path.glob("cache/prompts/*")):
        content = path.read_bytes()
        path.write_bytes(content[:100] if number % 2 else content[:99] + bytes([content[99] ^ 1]) + content[100:])
    assert after_restart() == (0, tokens)


def test_another_owner_precision_or_checkpoint_misses(after_restart, llama, tmp_path):
    after_restart()
    assert after_restart(replace(REQUEST, owner="another"))[0] == 0
    assert after_restart(tier="cpu-int8")[0] == 0
    shutil.copy(save_tiny(tmp_path / "other", tiny_config("llama")) / "model.safetensors", llama)
    assert after_restart()[0] == 0


def test_the_folder_keeps_to_its_size_and_is_off_by_default(after_restart, tmp_path):
    after_restart(prefix_cache_disk=None)
    assert not (tmp_path / "cache/prompts").exists()
    after_restart(prefix_cache_disk=50_000)
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("cache/prompts/*")) <= 50_000

"""The rotation, the placement and the data, without training. The devices here are only described."""

import json
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from configs.settings import load_settings
from loaders.errors import CapacityError
from loaders.shards import ShardError, Shards
from tests.gpu.cards import card
from tests.servers import SMOL
from tests.tiny import byte_tokenizer, tiny_config
from tests.tuning import options_for
from training import examples as examples_module
from training.examples import IGNORED, Cursor, Encoder, Examples
from training.layout import find_devices, measure_work
from training.placement import Block, Device, Work, place
from training.rotation import Rotation

GIB = 1 << 30
# An 8B model: 32 layers, and an embedding and head outside them.
BLOCKS = [Block("", 2 * GIB, {}, 0)]
BLOCKS += [
    Block(f"{n}", 436 * 10**6, {f"{n}.attention": 42 * 10**6, f"{n}.mlp": 176 * 10**6}, 59 * 10**6) for n in range(32)
]
WORK = Work(340 << 20, 16 << 20, 1500 << 20, sequences=8, frozen_bytes=2, autocast=True)


@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(0, 300), st.floats(0.01, 1), st.integers(0, 9)
)
def test_every_group_gets_its_turns_within_the_limit(counts, spare, fraction, seed):
    sizes, limit = {f"g{n}": count for n, count in enumerate(counts)}, max(counts) + spare
    rotation, twin = (Rotation(sizes, limit, fraction, seed) for _ in range(2))
    seen = [set(rotation.active)]
    for _ in range(6 * len(sizes)):
        before = list(rotation.active)
        rotation.rotate()
        twin.rotate()
        stayed = [name for name in before if name in rotation.active]
        assert rotation.active == twin.active
        assert 0 < sum(sizes[name] for name in rotation.active) <= limit
        assert stayed == before[len(before) - len(stayed) :]  # the longest active went
        assert limit >= sum(counts) or len(stayed) <= (1 - fraction) * len(before) + 1e-9
        seen.append(set(rotation.active))
    assert set().union(*seen[: len(sizes)]) == set().union(*seen[-2 * len(sizes) :]) == set(sizes)


def test_the_seed_decides_the_order_and_turns_are_even():
    sizes = {f"g{n}": 1 + n % 2 * 2 for n in range(40)}
    rotation, steps = Rotation(sizes, 20, 0.25, 0), Counter()
    assert rotation.active != Rotation(sizes, 20, 0.25, 1).active
    for _ in range(400):
        steps.update(rotation.active)
        rotation.rotate()
    assert max(steps.values()) < 1.3 * min(steps.values())


@pytest.mark.parametrize("active", [None, 1200 * 10**6])
def test_layers_are_spread_by_free_memory_and_active_groups_are_balanced(active):
    devices = [Device("cuda:0", 12 * GIB), Device("cuda:1", 36 * GIB), Device("cuda:2", 24 * GIB), Device("cuda:3", 0)]
    shares = place(BLOCKS, devices, WORK, active, None).shares
    assert [share.device for share in shares] == ["cuda:1", "cuda:2", "cuda:0"]
    assert [name for share in shares for name in share.blocks] == [block.name for block in BLOCKS]
    held = [sum(block.held_bytes for block in BLOCKS if block.name in share.blocks) for share in shares]
    assert [size / sum(held) for size in held] == pytest.approx([3 / 6, 2 / 6, 1 / 6], abs=0.03)
    fractions = [share.active_limit / sum(share.groups.values()) for share in shares]
    assert fractions == pytest.approx([fractions[0]] * 3)
    assert all(share.spare_bytes >= 0 for share in shares)
    assert active is None or sum(share.active_limit for share in shares) == pytest.approx(active)


def test_less_memory_means_fewer_active_then_checkpointing_then_a_refusal():
    rich, middling, poor = (place(BLOCKS, [Device("cuda:0", n * GIB)], WORK, None, None) for n in (300, 80, 24))
    assert [p.checkpointing for p in (rich, middling, poor)] == [False, False, True]
    assert (
        32 * 218 * 10**6 == rich.shares[0].active_limit > middling.shares[0].active_limit > poor.shares[0].active_limit
    )
    assert rich.micro_batch == 8
    with pytest.raises(CapacityError, match="more memory on cuda:0"):
        place(BLOCKS, [Device("cuda:0", 18 * GIB)], WORK, None, None)
    with pytest.raises(CapacityError, match="largest group's 176,000,000"):
        place(BLOCKS, [Device("cuda:0", 80 * GIB)], WORK, 10**6, None)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {"intermediate_size": 224}),
        ("mixtral", {"intermediate_size": 224}),
        ("olmoe", {"intermediate_size": 32, "num_experts": 16, "num_experts_per_tok": 8}),
        ("qwen2_moe", {"moe_intermediate_size": 32, "num_experts": 16, "num_experts_per_tok": 4}),
    ],
)
def test_the_estimate_for_a_layer_is_a_little_over_what_autograd_keeps(tmp_path, kind, sizes):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(kind, **sizes), experts_implementation="eager")
    kept = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        model.model(torch.randint(200, (1, 32)), use_cache=False)
    own = {t.untyped_storage() for t in kept} - {weight.untyped_storage() for weight in model.parameters()}
    layer_bytes = sum(storage.nbytes() for storage in own) / model.config.num_hidden_layers
    work = measure_work(model, 32, options_for(tmp_path), autocast=False, on_cpu=True)
    assert layer_bytes < work.layer_bytes < 1.6 * layer_bytes


def shards_of(tmp_path, *lines):
    (path := tmp_path / "data.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Shards([path])


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]}


def learned(tokenizer, shards, length=200):
    encoder = Encoder(tokenizer, len(tokenizer), length)
    examples = [example for row in shards.rows() for example in encoder.examples(row)]
    return [tokenizer.decode(example.targets[example.targets != IGNORED]) for example in examples], encoder


def test_only_the_assistants_turns_are_learned(tmp_path):
    shards = shards_of(tmp_path, chat("Hi<|im_end|>", "Hello", "And?", "Bye", "Thanks"))
    assert learned(byte_tokenizer(), shards)[0] == ["Hello<|end|>Bye<|end|>"]
    assert learned(transformers.AutoTokenizer.from_pretrained(SMOL), shards)[0] == ["Hello<|im_end|>\nBye<|im_end|>\n"]

    thinking = byte_tokenizer()  # it writes reasoning into the last reply only
    thinking.chat_template = thinking.chat_template.replace(
        "{{ m.c", "{{ '<think/>' * (loop.last and loop.index0 % 2) }}{{ m.c"
    )
    assert learned(thinking, shards_of(tmp_path, chat("a", "b", "c", "d")))[0] == [
        "<think/>b<|end|>",
        "<think/>d<|end|>",
    ]
    skipping = chat("a", "b", "c", "d")
    skipping["messages"][1]["weight"] = 0
    assert learned(byte_tokenizer(), shards_of(tmp_path, skipping))[0] == ["d<|end|>"]


def test_tool_calls_are_learned_as_the_server_writes_them_where_the_template_has_no_tools(tmp_path):
    call = {"type": "function", "function": {"name": "now", "arguments": "{}"}}
    line = chat("Time?", None, "noon", "It is noon") | {"tools": [{"type": "function", "function": {"name": "now"}}]}
    line["messages"][1]["tool_calls"], line["messages"][2]["role"] = [call], "tool"
    [text], _ = learned(byte_tokenizer(), shards_of(tmp_path, line), length=600)
    assert text == '<tool_call>{"name": "now", "arguments": {}}</tool_call><|end|>It is noon<|end|>'


def test_a_template_that_ends_the_whole_conversation_or_moves_the_system_message(tmp_path):
    closing_once, moving = byte_tokenizer(), byte_tokenizer()
    closing_once.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|turn|>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt else eos_token }}"
    )
    assert learned(closing_once, shards_of(tmp_path, chat("a", "b", "c", "d")))[0] == ["b<|turn|>d<|turn|><|end|>"]

    moving.chat_template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}({{ messages[0].content * loop.last }}{{ m.content }})>>"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    line = {"messages": [{"role": "system", "content": "S"}, *chat("a", "b", "c", "d")["messages"]]}
    texts, encoder = learned(moving, shards := shards_of(tmp_path, line))
    seen = [moving.decode(example.inputs) for row in shards.rows() for example in encoder.examples(row)]
    assert (texts, seen) == (["b<|end|>", "d<|end|>"], ["(Sa)>>b", "(a)>>b<|end|>(Sc)>>d"])


@pytest.mark.parametrize(("pad", "expected"), [("<pad>", "#$"), ("<|end|>", '"#$<|end|>')])
def test_a_tokenizers_padding_is_not_learned(tmp_path, pad, expected):
    (tokenizer := byte_tokenizer()).pad_token = pad
    np.save(tmp_path / "a.npy", [[tokenizer.pad_token_id] * 3 + [5, 6, 7] + [tokenizer.pad_token_id] * 9])
    assert learned(tokenizer, Shards([tmp_path / "a.npy"]))[0] == [expected]


def test_a_long_text_is_all_learned_and_a_long_conversation_is_counted(tmp_path):
    texts, encoder = learned(
        byte_tokenizer(), shards_of(tmp_path, {"text": "x" * 50}, chat("a", "b", "c" * 40, "d")), 24
    )
    assert texts == ["x" * 24, "x" * 24, "xx<|end|>", "b<|end|>"]
    assert len(encoder.cut) == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"txt": "a"}, "neither"),
        ({"text": 1}, "text"),
        ([1], "object"),
        (chat("a"), "assistant"),
        ({"messages": [*chat("a", "b", "c")["messages"], {"role": "Assistant", "content": "d"}]}, "lower case"),
        ("\ud800", "surrogate"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, cause):
    with pytest.raises(ShardError, match=rf"data\.jsonl, row 2: .*{cause}"):
        learned(byte_tokenizer(), shards_of(tmp_path, "fine", line))


def test_each_epoch_has_every_example_once_but_none_held_out_and_resumes_anywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(examples_module, "_POOL_TOKENS", 45)
    np.save(tmp_path / "a.npy", np.arange(100).repeat(2).reshape(-1, 2))
    examples = Examples(Shards([tmp_path / "a.npy"]), None, 32, Encoder(byte_tokenizer(), 100, 8), 0)

    def read(start, count):
        with closing(examples.batches(start, 1, 8, torch.device("cpu"))) as batches:
            return [(batch.parts[0][0].item(), batch.after) for batch in islice(batches, count)]

    held, stream = [int(example.inputs[0]) for example in examples.held_out], read(Cursor(), 200)
    first, second = ([number for number, _ in stream[start : start + 96]] for start in (0, 96))
    assert (len(held), examples.count()) == (4, 96)
    assert sorted(first + held) == sorted(second + held) == list(range(100))
    assert sorted(first) != first != second
    assert all(read(stream[n][1], 3) == stream[n + 1 : n + 4] for n in range(0, 190, 5))
    with pytest.raises(ShardError, match="row 100: Token ids must be from 0 to 98"):
        Examples(Shards([tmp_path / "a.npy"]), None, 0, Encoder(byte_tokenizer(), 99, 8), 0).count()


def test_a_full_card_that_is_passed_over_does_not_renumber_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("training.layout.find_gpus", lambda limit: [card(device=torch.device("cuda", 1))])
    devices, _ = find_devices(load_settings(), options_for(tmp_path, device="cuda"))
    assert [device.name for device in devices] == ["cuda:1"]

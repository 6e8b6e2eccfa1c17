import json
import logging
import shutil
import subprocess

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.request import GenerationError, Request, Sampling
from loaders.checkpoint import DTYPES, Checkpoint
from loaders.errors import CheckpointError
from tests.architectures import check_against_transformers
from tests.servers import SMOL, TIERSERVE
from tests.tiny import save_tiny, tiny_config


def write_raw(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def edit_json(path, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def test_every_dtype_reads_as_tensor_rows_and_bytes(tmp_path):
    raw = torch.randint(2, (6, 16), dtype=torch.uint8)
    save_file({name: raw.clone().view(dtype) for name, dtype in DTYPES.items()}, tmp_path / "all.safetensors")
    for name, entry in Checkpoint([tmp_path / "all.safetensors"]).entries.items():
        assert (entry.dtype, entry.size) == (DTYPES[name], 96)
        assert entry.tensor().data_ptr() == entry.extent.bytes.data_ptr()
        assert entry.tensor().view(torch.uint8).equal(raw)
        assert entry.row(4).read().view(torch.uint8).equal(raw[4])
        assert entry.read_rows([5, 0]).view(torch.uint8).equal(raw[[5, 0]])
        with pytest.raises(IndexError):
            entry.read_rows([6])


def test_offsets_decide_and_header_order_does_not(tmp_path):
    header = {
        "a": {"dtype": "F32", "shape": [1], "data_offsets": [1, 5]},
        "b": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
    }
    entries = Checkpoint([write_raw(tmp_path / "x.safetensors", header, b"\x07\x00\x00\x80\x3f")]).entries
    assert (entries["a"].tensor().item(), entries["b"].tensor().item()) == (1.0, 7)


def test_a_file_larger_than_memory_opens(tmp_path):
    rows = 2 * psutil.virtual_memory().total >> 20
    path = write_raw(
        tmp_path / "x.safetensors", {"a": {"dtype": "U8", "shape": [rows, 1 << 20], "data_offsets": [0, rows << 20]}}
    )
    with path.open("r+b") as file:
        file.seek((rows << 20) - 1, 2)
        file.write(b"\x09")
    assert Checkpoint([path]).entries["a"].tensor()[-1, -2:].tolist() == [0, 9]
    path.unlink()


@pytest.mark.parametrize(
    "header",
    [
        {"a": {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}},
        {"a": {"dtype": "Q4", "shape": [4], "data_offsets": [0, 4]}},
        {
            "a": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]},
            "b": {"dtype": "U8", "shape": [1], "data_offsets": [3, 4]},
        },
        {name: {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} for name in "ab"},
        [],
    ],
)
def test_bad_headers_are_refused(tmp_path, header):
    with pytest.raises(CheckpointError, match=r"x\.safetensors|F6_E2M3"):
        Checkpoint([write_raw(tmp_path / "x.safetensors", header, b"1234")])


def index_naming(shard):
    def damage(folder):
        (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))

    return damage


DAMAGE = {
    "git lfs pull": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n"),
    "model.safetensors .*download it again": lambda f: (f / "model.safetensors").open("r+b").truncate(50_000),
    "absent.safetensors is missing": index_naming("absent.safetensors"),
    "'../outside.safetensors', which is outside": index_naming("../outside.safetensors"),
    "'/outside.safetensors', which is outside": index_naming("/outside.safetensors"),
    "no model.safetensors": lambda f: (f / "model.safetensors").unlink(),
    "no config.json": lambda f: (f / "config.json").unlink(),
    "Cannot read .*config.json": lambda f: (f / "config.json").write_text("{"),
    "no tokenizer": lambda f: [path.unlink() for path in f.glob("tokenizer*")],
    "lacks the weight model.norm.weight": lambda f: edit_weights(f, lambda t: t.pop("model.norm.weight")),
    "lacks the weight lm_head.weight": lambda f: edit_weights(f, lambda t: t.pop("lm_head.weight")),
    r"config.json implies \[64, 96\]": lambda f: edit_json(f / "config.json", intermediate_size=96),
    r"already quantised \(gptq\)": lambda f: edit_json(f / "config.json", quantization_config={"quant_method": "gptq"}),
    "t5 model, not a decoder-only": lambda f: (f / "config.json").write_text('{"model_type": "t5"}'),
    "generation_config.json is wrong at top_p": lambda f: edit_json(f / "generation_config.json", top_p=7),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_broken_checkpoint_stops_at_once_with_one_line(llama, start, message):
    DAMAGE[message](llama)
    with pytest.raises(CheckpointError, match=message) as caught:
        start(llama, tier="cpu-fp32,cpu-int8")
    assert "\n" not in str(caught.value)


def test_the_command_says_one_line_and_fails(tmp_path):
    result = subprocess.run([*TIERSERVE, "serve", tmp_path / "nothing", "--port", "0"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[1:] == [f"tierserve: There is no folder {tmp_path / 'nothing'}"]


def test_pickles_and_remote_code_need_an_opt_in(llama, start):
    request = Request(prompt=[5, 6, 7], max_tokens=5)
    [expected] = start(llama).generate([request])
    torch.save(load_file(llama / "model.safetensors"), llama / "pytorch_model.bin")
    (llama / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="--allow-pickle"):
        start(llama)
    assert start(llama, allow_pickle=True).generate([request]) == [expected]

    marker = llama / "ran"
    (llama / "own.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w')\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_json(
        llama / "config.json",
        model_type="own",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    )
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        start(llama, allow_pickle=True)
    assert not marker.exists()
    assert start(llama, allow_pickle=True, trust_remote_code=True).generate([request])[0].text == expected.text


def test_a_tied_head_that_differs_is_kept(llama, caplog):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    with caplog.at_level(logging.WARNING, "tierserve"):
        check_against_transformers(llama)
    assert "using both" in caplog.text


def test_the_older_spelling_of_rope_settings_is_honoured(llama):
    edit_json(llama / "config.json", rope_parameters=None, rope_theta=50.0)
    assert check_against_transformers(llama).model.module.config.rope_parameters["rope_theta"] == 50


def test_a_subfolder_may_leave_the_tokenizer_to_its_parent(tmp_path, start):
    inner = save_tiny(tmp_path / "checkpoint-500", tiny_config("llama"))
    for path in [*inner.glob("tokenizer*"), inner / "chat_template.jinja"]:
        shutil.move(path, tmp_path)
    assert start(tmp_path, subfolder="checkpoint-500").prompts.has_template


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_windows_editors_read_as_clean_ones_do(llama, start, encoding):
    def reply():
        engine = start(llama)
        prompt = engine.prompts.from_messages([{"role": "user", "content": "Grüße"}])
        return prompt, engine.generate([Request(prompt=prompt, max_tokens=3)])

    clean = reply()
    for path in (*llama.glob("*.json"), llama / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert reply() == clean


def test_offline_uses_what_is_downloaded_and_nothing_else(start):
    commit = start(SMOL).parts.model.source.commit
    assert start(SMOL, offline=True, revision=commit).parts.model.source.commit == commit
    with pytest.raises(CheckpointError, match="nobody/nothing is no folder"):
        start("nobody/nothing", offline=True)


def test_non_finite_logits_fail_that_request_alone(llama, start):
    edit_weights(llama, lambda tensors: tensors["model.embed_tokens.weight"][259].fill_(torch.inf))
    engine = start(llama)
    with pytest.raises(GenerationError, match="not finite"):
        engine.generate([Request(prompt=[5, 259], max_tokens=3)])
    assert engine.generate([Request(prompt=[5, 6], max_tokens=1)])[0].tokens


def test_every_stated_eos_ends_a_reply_and_surplus_rows_are_never_drawn(llama, start):
    edit_json(llama / "generation_config.json", eos_token_id=[30, 31])
    edit_json(llama / "config.json", eos_token_id=32)
    engine = start(llama)
    for token in (2, 30, 31, 32):
        [reply] = engine.generate([Request(prompt=[5], max_tokens=9, sampling=Sampling(logit_bias={token: 100}))])
        assert (reply.finish.reason, reply.text, len(reply.tokens)) == ("eos", "", 1)
    [reply] = engine.generate([Request(prompt=[5], sampling=Sampling(temperature=50), ignore_eos=True)])
    assert len(reply.tokens) == 255
    assert max(token.id for token in reply.tokens) < 260

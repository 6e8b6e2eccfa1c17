import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from configs.settings import SettingsError, load_settings
from engine.stepper import Stepper
from loaders.errors import CheckpointError
from loaders.jobs import JobError
from loaders.shards import ShardError
from server.batch import run_batch
from server.batch_output import Output
from server.service import Service
from tests.servers import SMOL, TIERSERVE, wait_for
from tests.tiny import save_tiny, tiny_config

_SHORT = '{"max_new_tokens": 4, "temperature": 0}'


def write_lines(path, lines):
    path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def batch(model, inputs, output, parameters=_SHORT, **flags):
    run_batch(load_settings(model=str(model), **flags), list(map(str, inputs)), output, parameters)
    return read_lines(output)


def numbered(path, count):
    return write_lines(path, [{"id": n, "inputs": f"row {n}"} for n in range(count)])


def steady(body):
    """Without what differs between any two requests."""
    if isinstance(body, dict):
        return {key: steady(value) for key, value in body.items() if key not in ("id", "created", "cached_tokens")}
    return body


def test_results_equal_the_servers(server, tmp_path):
    messages, seeded = [{"role": "user", "content": "Name a colour."}], {"max_tokens": 8, "seed": 1}
    asked = [
        ("/", {"inputs": "What is 2 + 2?", "parameters": {"max_new_tokens": 8, "seed": 3, "temperature": 1.0}}),
        ("/", {"messages": messages, "parameters": {"max_new_tokens": 5, "num_beams": 2}}),
        ("/", {"inputs": ["Hi", "Café?"], "parameters": {"max_new_tokens": 4, "temperature": 0, "details": True}}),
        ("/v1/chat/completions", {"model": "m", "messages": messages, "n": 2, "logprobs": True, **seeded}),
        ("/v1/completions", {"model": "m", "prompt": "Once upon", **seeded}),
        ("/v1/embeddings", {"model": "m", "input": "A sentence"}),
        ("/v1/completions", {"model": "m", "prompt": "a", "temperature": -1}),
    ]
    lines = [
        body if url == "/" else {"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in asked
    ]
    # Neither a key nor the limits of a server's queue stand in a job's way.
    limits = {"api_key": "secret", "max_queue": 1, "max_body": 10, "pure_tgi": True}
    rows = batch(SMOL, [write_lines(tmp_path / "in.jsonl", lines)], tmp_path / "out.jsonl", "{}", **limits)
    for (url, body), row in zip(asked, rows, strict=True):
        served = server.post(url, json=body)
        assert row["response"]["status_code"] == served.status_code
        assert steady(row["response"]["body"]) == steady(served.json())
        assert row["custom_id"] == (None if url == "/" else url)
    assert [row["error"] is None for row in rows] == [True] * 6 + [False]


def test_token_shards_and_texts_get_what_the_handler_gives_their_text(llama, tmp_path, start):
    tokens = start(llama).prompts.from_messages([{"role": "user", "content": "Hello"}])
    np.save(tmp_path / "a.npy", np.array([[*tokens, -1], [9999] * (len(tokens) + 1), [-1] * (len(tokens) + 1)]))
    torch.save(["Hello"], tmp_path / "b.pt")
    write_lines(tmp_path / "c.jsonl", [{"inputs": "Hello", "parameters": {"temperature": None}}])
    first, outside, empty, *others = batch(llama, [tmp_path], tmp_path / "out" / "out.jsonl")
    assert [row["response"]["body"] for row in others] == [first["response"]["body"]] * 2
    assert first["response"]["body"]["generated_tokens"] == 4
    assert "a.npy, row 2: inputs: Token ids" in outside["error"]["message"]
    assert "empty" in empty["error"]["message"]


def test_a_bad_row_becomes_an_error_row(llama, tmp_path):
    bad = {
        '{"inputs": ': "JSON",
        "[1]": "neither",
        "{}": "Give `inputs`",
        '{"inputs": "a", "parameters": 3}': "parameters",
        '{"inputs": "a", "parameters": {"temperature": NaN}}': "",
        '{"inputs": "a", "stream": true}': "stream",
        '{"inputs": "\\ud800", "id": "\\ud800"}': "surrogate",
        json.dumps({"inputs": "a" * 999}): "context",
        '{"url": "/v1/nothing", "body": {}}': "Not Found",
        '{"url": "/v1/completions/", "body": {}}': "",
        '{"url": "/v1/completions"}': "`body`",
        '{"url": "/v1/completions", "body": {"prompt": "a", "stream": true}}': "stream",
    }
    source = write_lines(tmp_path / "in.jsonl", ["\ufeff\r", *bad, '{"inputs": "fine", "url": "its source"}\r'])
    *errors, fine = batch(llama, [source], tmp_path / "out.jsonl")
    for number, (row, cause) in enumerate(zip(errors, bad.values(), strict=True), 2):
        assert row["source"] == {"file": str(source), "row": number}
        assert row["error"]["message"].startswith(f"{source}, row {number}: ")
        assert (row["error"]["code"], cause in row["error"]["message"]) == ("invalid_request", True)
    assert (fine["error"], fine["response"]["status_code"]) == (None, 200)


def test_the_command_resumes_after_a_kill_with_no_row_lost_or_repeated(llama, tmp_path):
    inputs, output = [numbered(tmp_path / f"{name}.jsonl", 300) for name in "ab"], tmp_path / "out.jsonl"
    command = [*TIERSERVE, "batch", "--input", *inputs, llama, "--output", output, "--parameters", _SHORT]
    with subprocess.Popen([*command, "--max-batch", "1", "--threads", "1"], stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: output.exists() and output.stat().st_size > 3000)
        process.kill()
    kept = output.read_bytes()
    assert kept.count(b"\n") < 600
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "600/600" in log
    assert output.read_bytes().startswith(kept)
    assert [row["custom_id"] for row in read_lines(output)] == [*range(300)] * 2
    assert read_lines(output) == batch(llama, inputs, tmp_path / "whole.jsonl")


def test_an_output_that_is_cut_at_any_byte_keeps_its_whole_lines(tmp_path):
    with closing(Output(path := tmp_path / "out.jsonl", "job")) as output:
        output.write({"custom_id": "a"}, 200, b'{"error":null}', None)
        output.write({"custom_id": "b"}, None, b"", {"message": "bad"})
    whole = path.read_bytes()
    for cut, zeros in ((cut, zeros) for cut in range(1, len(whole) + 1) for zeros in (b"", bytes(99))):
        path.write_bytes(whole[:cut] + zeros)
        with closing(Output(path, "job")) as output:
            assert (output.rows, output.errors) == (whole[:cut].count(b"\n"), cut == len(whole))
        assert path.read_bytes() == whole[: whole.rfind(b"\n", 0, cut) + 1]


def test_nothing_of_anothers_is_overwritten(llama, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl"
    rows = batch(llama, [source], output)
    assert batch(llama, [source], output, max_batch=2) == rows
    other_model = save_tiny(tmp_path / "other", tiny_config("llama"))
    for model, inputs, given in (
        (llama, [numbered(tmp_path / "more.jsonl", 4)], {}),
        (other_model, [source], {}),
        (llama, [source], {"tier": "cpu-int8"}),
        (llama, [source], {"parameters": "{}"}),
    ):
        with pytest.raises(JobError, match="a job with another"):
            batch(model, inputs, output, **given)
    assert read_lines(output) == rows

    whole = output.read_bytes()
    for content, cause in ((b"notes", "something else"), (bytes(99), "something else"), (whole + b"mine", "line 4")):
        output.write_bytes(content)
        with pytest.raises(JobError, match=cause):
            batch(llama, [source], output)
        assert output.read_bytes() == content
    for name, to in (
        (source, source),
        (tmp_path, tmp_path / "new.jsonl"),
        (tmp_path / "i*.jsonl", tmp_path / "i.jsonl"),
    ):
        with pytest.raises(JobError, match="among the input"):
            batch(llama, [name], to)
    with closing(Output(tmp_path / "busy.jsonl", "job")), pytest.raises(JobError, match="Another job"):
        batch(llama, [source], tmp_path / "busy.jsonl")
    with pytest.raises(SettingsError, match="--parameters: max_tokens"):
        batch(llama, [source], output, '{"max_tokens": 3}')


def test_an_input_that_changes_stops_the_job(llama, tmp_path, monkeypatch):
    source, load = numbered(tmp_path / "in.jsonl", 40), Service.load
    monkeypatch.setattr(Service, "load", lambda service: numbered(source, 5) and load(service))
    with pytest.raises(ShardError, match="was changed"):
        batch(llama, [source], tmp_path / "out.jsonl")
    assert read_lines(tmp_path / "out.jsonl") == []


@pytest.mark.parametrize("method", ["step", "_run"])
def test_rows_that_a_dying_engine_or_a_failed_step_took_are_tried_again(llama, tmp_path, monkeypatch, method):
    source, output, step = numbered(tmp_path / "in.jsonl", 40), tmp_path / "out.jsonl", getattr(Stepper, method)

    def failing(*given):
        if output.stat().st_size:
            raise CheckpointError("The disk is gone")
        step(*given)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, method, failing)
        with pytest.raises(JobError, match="The disk is gone"):
            batch(llama, [source], output, max_batch=1)
    assert [(row["custom_id"], row["error"]) for row in batch(llama, [source], output)] == [
        (n, None) for n in range(40)
    ]


def test_rows_share_steps_beyond_the_servers_batch_and_few_wait_in_memory(llama, tmp_path, monkeypatch):
    sizes, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda stepper: sizes.append(len(stepper.generations)) or step(stepper))
    source = numbered(tmp_path / "in.jsonl", 150)
    batch(llama, [source], tmp_path / "wide.jsonl", '{"max_new_tokens": 60, "temperature": 0}')
    assert max(sizes) > 100
    sizes.clear()
    batch(llama, [source], tmp_path / "narrow.jsonl", max_batch=8)
    assert max(sizes) <= 16


def test_finished_rows_do_not_pile_up_in_the_prefix_cache(llama, tmp_path, monkeypatch):
    held, step = [], Stepper.step

    def watched(stepper):
        held.append(stepper._parts.scheduler.pool.held * stepper._parts.block_bytes)
        step(stepper)

    monkeypatch.setattr(Stepper, "step", watched)
    monkeypatch.setattr("server.batch._PREFIX_CACHE", 1 << 20)
    monkeypatch.setattr("engine.memory._WARM_BLOCKS", 0)
    source = write_lines(tmp_path / "in.jsonl", [{"inputs": f"{n} " * 40} for n in range(100, 200)])
    batch(llama, [source], tmp_path / "out.jsonl", max_batch=2)
    assert 1 << 20 <= max(held) < 2 << 20


def imported_by(*words):
    log = subprocess.run([sys.executable, "-X", "importtime", *TIERSERVE[1:], *words], capture_output=True, text=True)
    return {line.rpartition("|")[2].strip() for line in log.stderr.splitlines()}


def test_help_imports_nothing_heavy_and_a_server_nothing_of_the_offline_commands(tmp_path):
    for_help = imported_by("--help")
    assert "training.options" in for_help
    assert not for_help & {"torch", "numpy", "fastapi"}
    for_serving = imported_by("serve", tmp_path, "--host", "127.0.0.1", "--port", "0")  # it ends at the empty folder
    assert "engine.engine" in for_serving
    assert not for_serving & {"training", "loaders.shards", "loaders.jobs", "server.batch"}

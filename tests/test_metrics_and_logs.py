import json
import logging
import re

from server.logs import _Json
from tests.servers import send_and_hold, server_in_a_thread, slow_down, spread_over_gpu_ram_and_disk, wait_for
from tests.test_paging import squeeze


def test_counters_agree_with_what_clients_were_told(llama):
    with server_in_a_thread(llama, speculate="ngram") as server:
        body = {"prompt": "ab" * 20, "max_tokens": 150, "temperature": 0, "ignore_eos": True}
        usages = [server.ok("/v1/completions", **body)["usage"] for _ in range(3)]
        server.get("/a/path/of/the/client's")
        metrics, info = server.metrics(), server.get("/info").json()
        assert server.get("/metrics").headers["content-type"].startswith("text/plain; version=0.0.4")
    for name, expected in {
        "prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
        "cached_prompt_tokens_total": 64,
        "generated_tokens_total": 450,
        "time_to_first_token_seconds_count": 3,
        "queue_seconds_count": 3,
        "http_requests_total /v1/completions 200": 3,
        "http_requests_total other 404": 1,
        "draft_tokens_total": info["drafts"]["guessed"],
        "accepted_draft_tokens_total": info["drafts"]["accepted"],
        "weight_bytes ram": info["memory"]["weight_bytes"],
        "weight_bytes gpu": 0,
        "ready": 1,
    }.items():
        assert metrics[f"tierserve_{name}"] == expected, name
    assert info["drafts"]["accepted"] > 0
    assert metrics["tierserve_time_per_token_seconds_count"] == 450 - 3 - info["drafts"]["accepted"]


def test_gauges_for_gateways_follow_the_queue_and_times_follow_the_steps(llama, monkeypatch):
    with server_in_a_thread(llama, max_batch=2, speculate="off") as server:
        slow_down(monkeypatch, server.engine, 0.03)
        with send_and_hold(server, {"prompt": "Hi", "n": 5, "max_tokens": 200, "ignore_eos": True}):
            wait_for(lambda: server.metrics()["tierserve_time_per_token_seconds_count"])
            busy, blocks = server.metrics(), server.get("/info").json()["kv_blocks"]
        assert (busy["vllm:num_requests_running"], busy["vllm:num_requests_waiting"]) == (2, 3)
        assert (busy["tgi_batch_current_size"], busy["tgi_queue_size"]) == (2, 3)
        assert 0 < busy["vllm:kv_cache_usage_perc"] < 1
        assert any(name.startswith(f"vllm:cache_config_info {blocks['tokens_each']} ") for name in busy)
        for name in ("time_per_token", "time_to_first_token"):  # no step was quicker than its sleep
            assert busy[f"tierserve_{name}_seconds_bucket 0.025"] == 0 < busy[f"tierserve_{name}_seconds_bucket 60.0"]
        wait_for(lambda: not server.requests())
        idle = server.metrics()
        assert idle["vllm:num_requests_running"] == idle["vllm:kv_cache_usage_perc"] == 0


def test_paged_weights_show_as_on_disk_and_read(llama, monkeypatch):
    monkeypatch.setattr("loaders.stored.CHUNK_BYTES", 8192)
    with server_in_a_thread(llama) as server:
        squeeze(monkeypatch, server.engine, 0)
        on_disk = wait_for(lambda: not (now := server.metrics())["tierserve_weight_bytes ram"] and now)
        server.ok("/v1/completions", prompt="Hi", max_tokens=4, ignore_eos=True)
        read = server.metrics()["tierserve_paged_bytes_total"] - on_disk["tierserve_paged_bytes_total"]
    assert read >= on_disk["tierserve_weight_bytes disk"] > 0


def test_on_a_gpu_tier_weights_show_in_three_places_and_uploads_are_counted(llama, monkeypatch):
    with spread_over_gpu_ram_and_disk(llama, monkeypatch) as server:
        before = server.metrics()
        server.ok("/v1/completions", prompt="Hi", max_tokens=4, ignore_eos=True)
        after, info = server.metrics(), server.get("/info").json()
    places, memory = info["placement"], info["memory"]
    assert places == {place: after[f"tierserve_weight_bytes {place}"] for place in ("gpu", "ram", "disk")}
    assert (places["gpu"], places["ram"]) == (memory["gpu_bytes"], memory["resident_bytes"])
    assert (min(places.values()) > 0, sum(places.values())) == (True, memory["weight_bytes"])
    for name, size in {"uploaded": places["ram"] + places["disk"], "paged": places["disk"]}.items():
        counter = f"tierserve_{name}_bytes_total"
        assert (after[counter] - before[counter]) // size == 4  # once a pass, and a little that is read ahead


def test_a_request_s_id_is_kept_or_made_and_finds_its_line(server):
    body = {"prompt": "a b c", "max_tokens": 2, "ignore_eos": True}
    assert server.post("/v1/completions", json=body, headers={"x-request-id": "id-1"}).headers["x-request-id"] == "id-1"
    line = wait_for(lambda: re.search("request_id=id-1 .*", server.log.read_text()), seconds=10)[0]
    assert "route=/v1/completions prompt_tokens=3 cached_tokens=0 generated_tokens=2 status=200 seconds=" in line
    refused = server.get("/info", headers={"x-request-id": "a status=200", "host": "example.com"})
    made = refused.headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", made)
    wait_for(lambda: f"request_id={made} method=GET route=/info status=403" in server.log.read_text(), seconds=10)


def test_a_json_line_stays_one_line():
    fields = {"msg": "two\nlines: %d", "args": (2,), "levelname": "ERROR", "fields": {"status": 500}}
    [line] = _Json().format(logging.makeLogRecord(fields | {"exc_info": (KeyError, KeyError(), None)})).splitlines()
    expected = {"level": "ERROR", "message": "two\nlines: 2", "status": 500, "traceback": "KeyError"}
    assert json.loads(line).items() > expected.items()

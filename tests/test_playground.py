"""The playground in headless Chromium. SCREENSHOT=FILE.png keeps a picture of it."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import (
    SMOL,
    fail_with,
    send_and_hold,
    server_in_a_thread,
    slow_down,
    spread_over_gpu_ram_and_disk,
    wait_for,
)

CHROMIUM = shutil.which("chromium")
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b></div><script>document.title=1</script>'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH; .ci/run installs it")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@contextmanager
def playground(browser, server, **options):
    """Fails if the page's script does, or if it asks any other server for anything."""
    with browser.new_context(viewport={"width": 1180, "height": 700}, **options) as context:
        page, faults, addresses = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(server.url)
        yield page
        assert (faults, [address for address in addresses if not address.startswith(server.url)]) == ([], [])


def send(page, message, **settings):
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")


def test_a_conversation_is_the_api_s_and_its_speed_and_the_model_s_place_show(browser, server):
    with playground(browser, server) as page:
        expect(page.locator("#model")).to_have_text(SMOL)
        turns = []
        for count, question in enumerate(
            ["Why is the sky blue?", "Write a Python function that reverses a string."], 1
        ):
            send(page, question, temperature=0, max_tokens=120)
            expect(page.locator(".note:not(:empty)")).to_have_count(count)
            turns.append({"role": "user", "content": question})
            reply = server.ok("/v1/chat/completions", messages=turns, temperature=0, max_tokens=120)
            turns.append(reply["choices"][0]["message"])
            assert page.locator(".content").last.text_content() == turns[-1]["content"]
            written = reply["usage"]["completion_tokens"] - (reply["choices"][0]["finish_reason"] == "stop")
            assert page.locator(".note").last.text_content().startswith(f"{written} tokens")
        assert float(page.text_content("#rate")) > 0
        assert re.fullmatch(r"\d+ m?s", page.text_content("#first-token"))
        expect(page.locator("#places .ram")).to_have_count(100)
        expect(page.locator("#gpu")).to_have_text("0 KiB")
        if path := os.environ.get("SCREENSHOT"):
            page.screenshot(path=path)


def test_with_a_key_stop_cancels_errors_show_and_model_text_stays_text(browser, llama, monkeypatch):
    login = {"http_credentials": {"username": "", "password": "key"}}
    with server_in_a_thread(llama, api_key="key") as server, playground(browser, server, **login) as page:
        server.headers["x-api-key"] = "key"
        monkeypatch.setattr("engine.text.Detokeniser.add", lambda *_: MARKUP)
        with monkeypatch.context() as slowly:
            slow_down(slowly, server.engine, 0.2)
            send(page, MARKUP, temperature=0)
            expect(page.locator(".content")).to_contain_text(MARKUP)
            page.click("#stop")
            expect(page.locator(".note")).to_contain_text("stopped")
            wait_for(lambda: "tierserve_http_requests_total /v1/chat/completions 499" in server.metrics(), seconds=10)
        assert (page.title(), page.locator("#conversation :not(div)").count()) == ("tierserve", 0)

        page.click("#clear")
        send(page, "Hi", max_tokens=9999)
        expect(page.locator(".error")).to_contain_text("the context holds")
        slow_down(monkeypatch, server.engine, 0, fail_with(MemoryError()))
        send(page, "Hi", max_tokens=5)
        expect(page.locator(".error").last).to_contain_text("MemoryError")


def test_a_model_that_overflows_its_gpu_is_drawn_in_three_places_and_its_traffic_shows(browser, llama, monkeypatch):
    with spread_over_gpu_ram_and_disk(llama, monkeypatch) as server, playground(browser, server) as page:
        places = server.get("/info").json()["placement"]
        for place, size in places.items():
            expect(page.locator(f"#{place}")).to_have_text(f"{size / 1024:.0f} KiB")
            assert abs(page.locator(f"#places .{place}").count() - 100 * size / sum(places.values())) <= 1
        traffic = page.locator("#reading, #uploading")
        expect(traffic).to_have_text(["0 KiB/s"] * 2)
        slow_down(monkeypatch, server.engine, 0.1)
        with send_and_hold(server, {"prompt": "Hi", "max_tokens": 200, "ignore_eos": True}):
            expect(traffic).to_have_text([re.compile(r"[1-9]\d* [KM]iB/s")] * 2)

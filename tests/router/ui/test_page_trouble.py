"""The page behind keys and proxies, and when the server loads, is full, loses a worker or goes."""

import os
import signal

import httpx
import pytest
from playwright.sync_api import expect

from instep_router.access.config import read_access
from tests.support import server as real
from tests.support.fake_worker import END_TOKEN, FakeWorker, serve, wait_until
from tests.support.models import save_random_model
from tests.support.scripted import serve_scripted

pytestmark = pytest.mark.browser

ANSWER = "One two three four five."


def test_it_asks_for_a_key_until_one_is_right(visit):
    with serve_scripted(access=read_access(api_key="sk-ann")) as (served, script):
        script.say(ANSWER)
        tab = visit(served.url, "Locked")
        dialog = tab.page.get_by_role("dialog")
        expect(dialog.get_by_label("API key")).to_be_focused()
        tab.page.keyboard.type("sk-wrong\n")
        expect(dialog).to_contain_text("That key is not one of this server's.")
        tab.page.keyboard.type("sk-ann\n")
        expect(dialog).to_be_hidden()

        tab.page.reload()
        expect(tab.state).to_have_text("Ready")
        tab.ask("Hi")
        expect(tab.text).to_have_text(ANSWER)


def test_under_a_name_it_works_once_that_is_listed_and_else_says_what_to_list(visit):
    for hosts in (["llm.test"], []):
        access = read_access(api_key="ann", allowed_hosts=hosts)
        with serve_scripted(access=access) as (served, script):
            script.say(ANSWER)
            tab = visit(served.url.replace("127.0.0.1", "llm.test"), "Locked")
            tab.page.keyboard.type("ann\n")
            expect(tab.state).to_have_text("Ready")
            tab.send("Hi")
            if hosts:
                expect(tab.text).to_have_text(ANSWER)
            else:
                expect(tab.refusal).to_contain_text("--allowed-origins")


@pytest.mark.parametrize("path", ["/team/llm", "/team/llm/"])
def test_it_works_behind_a_path_prefix(scripted, visit, path):
    url = scripted.served.url
    scripted.say(ANSWER)
    tab = visit(url)

    def strip_prefix(route):
        rest = route.request.url.removeprefix(f"{url}/team/llm").lstrip("/")
        route.fulfill(response=route.fetch(url=f"{url}/{rest}"))

    tab.page.route(f"{url}/team/llm**", strip_prefix)
    tab.page.route(f"{url}/team/llm/**", strip_prefix)
    tab.page.goto(url + path)
    tab.requests.clear()
    tab.ask("Hi")
    expect(tab.text).to_have_text(ANSWER)
    assert {each.url for each in tab.requests if each.method == "POST"} == {
        f"{url}/team/llm/v1/chat/completions"
    }
    tab.page.unroute_all(behavior="ignoreErrors")


def test_a_message_waits_for_the_model_to_load(visit):
    with serve() as served:
        tab = visit(served.url, "Not ready")
        expect(tab.trouble).to_contain_text("loading")
        tab.option("Max tokens").fill("3")
        tab.send("Hi")
        expect(tab.answer).to_contain_text("No worker is ready")
        served.attach("w0", FakeWorker())
        tab.finished()
        expect(tab.fact("tokens")).to_have_text("3")
        expect(tab.trouble).to_be_empty()


def test_a_message_waits_for_room_in_the_queue(visit):
    with serve_scripted(max_jobs_per_worker=1) as (served, script):
        script.say("Another caller's.", ANSWER)
        script.worker.hold_after = 1
        tab = visit(served.url)
        body = {"prompt": "Hi", "stream": True}
        with httpx.stream("POST", f"{served.url}/v1/completions", json=body, trust_env=False):
            wait_until(lambda: script.jobs)
            tab.send("Hi")
            expect(tab.answer).to_contain_text("overloaded")
        script.worker.hold_after = None
        expect(tab.text).to_have_text(ANSWER)


def test_an_answer_is_finished_by_the_server_that_comes_back(visit):
    with serve_scripted() as (served, script):
        script.say(ANSWER)
        script.worker.hold_after = 2
        tab = visit(served.url)
        tab.send("Hi")
        expect(tab.text).to_have_text("One two")
    expect(tab.trouble).to_contain_text("cannot be reached")
    expect(tab.answer).to_contain_text("Retrying")

    seed = script.jobs[0].sampling.seed
    worker = FakeWorker([*script.tokenizer.encode(ANSWER, add_special_tokens=False), END_TOKEN])
    with serve(worker, http_port=httpx.URL(served.url).port):
        tab.finished()
        expect(tab.state).to_have_text("Ready")
    assert tab.text.text_content() == ANSWER
    assert worker.jobs[0].sampling.seed == seed


def test_a_worker_killed_in_an_answer_changes_no_bit(visit, tmp_path):
    model = save_random_model(tmp_path, max_position_embeddings=32768)
    with real.serve(model, "--workers", 2, "--threads", 1, "--cache-tokens", 32768) as server:
        tab = visit(server.url)
        tab.option("Seed").fill("7")
        tab.send("Hi")
        expect(tab.text).not_to_be_empty()
        [busy] = real.eventually(lambda: [w for w in server.workers() if w["running"]], 60)
        os.kill(busy["pid"], signal.SIGKILL)
        real.eventually(
            lambda: any(w["running"] and w["pid"] != busy["pid"] for w in server.workers()), 60
        )
        moved = tab.text.locator(".token").count()
        expect(tab.text.locator(".token").nth(moved + 20)).to_be_attached()
        tab.prompt.press("Escape")
        expect(tab.answer.locator(".note")).to_have_text("Stopped.")
        assert len(tab.chats()) == 1  # The stream went on, and the page did not start it again.

        tab.button("Replay").click()
        expect(tab.verdict).to_have_text(f"Bits match: {tab.fact('tokens').text_content()} tokens")

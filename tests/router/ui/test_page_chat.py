"""Chatting on the page, in headless Chromium, with a scripted model."""

import re

import pytest
from playwright.sync_api import expect

from instep_core.gpu_messages import GpuLoad
from instep_core.kv_messages import SourceLoad
from instep_core.messages import Logprob
from tests.support.answers import thought
from tests.support.fake_worker import FakeWorker, fake_score, serve, wait_until
from tests.support.pictures import noise, saved
from tests.support.vision import save_vision_model

pytestmark = pytest.mark.browser

LONG = "One two three four five six seven eight nine ten."


def test_a_chat_sends_its_options_and_history_and_shows_its_facts(scripted, visit):
    scripted.say(thought("think 想") + "Héllo 🙂 world", "Again.")
    scripted.worker.cached_tokens, scripted.worker.step_seconds = 5, 0.01
    tab = visit(scripted.served.url)
    seed = 2**63 + 1  # No JavaScript number holds it.
    for label, value in {"Seed": seed, "Temperature": 0, "System prompt": "Be brief."}.items():
        tab.option(label).fill(str(value))
    tab.ask("Hi")

    assert tab.text.text_content() == "Héllo 🙂 world"
    assert "".join(tab.text.locator(".token").all_text_contents()) == "Héllo 🙂 world"
    expect(tab.answer.locator("details .text")).to_have_text("think 想")
    sampling = scripted.jobs[0].sampling
    assert (sampling.seed % 2**64, sampling.temperature) == (seed, 0)
    expect(tab.fact("seed")).to_have_text(str(seed))
    expect(tab.fact("fingerprint")).to_have_text(scripted.served.fingerprint())
    expect(tab.fact("cached")).to_have_text(f"5 of {len(scripted.jobs[0].prompt)}")
    expect(tab.fact("speed")).to_contain_text("tok/s")
    expect(tab.page.locator("#announcer")).to_have_text("Answer: Héllo 🙂 world")

    tab.send("More")
    expect(tab.text).to_have_text("Again.")
    turns = re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", scripted.prompts[1])
    said = ["Be brief.", "Hi", "Héllo 🙂 world", "More"]
    assert turns == list(zip(["system", "user", "assistant", "user"], said, strict=True))
    assert all(request.url.startswith(scripted.served.url) for request in tab.requests)


def test_tokens_are_coloured_and_read_out_by_probability(scripted, visit):
    scripted.say("sure unsure")
    likely = scripted.tokenizer.encode("sure", add_special_tokens=False)

    def score(token, _):
        logprob = -0.01 if token in likely else -4.0
        return Logprob(logprob, ((token, logprob),))

    scripted.worker.score = score
    tab = visit(scripted.served.url)
    tab.ask("Hi")
    assert "".join(tab.text.locator(".p0").all_text_contents()) == " unsure"
    tab.text.press("End")
    expect(tab.page.locator("#inspector .chosen")).to_contain_text("1.8%")
    tab.text.press("Home")
    expect(tab.page.locator("#announcer")).to_contain_text("99.0%")


def test_stop_cancels_the_job_and_the_part_can_be_replayed(scripted, visit):
    scripted.say(LONG, LONG)
    scripted.worker.hold_after = 3
    tab = visit(scripted.served.url)
    tab.send("Count")
    expect(tab.text).to_have_text("One two three")
    tab.button("Stop").click()
    expect(tab.answer).to_contain_text("Stopped.")
    wait_until(lambda: scripted.worker.cancelled == [scripted.jobs[0].id])

    scripted.worker.hold_after = None
    tab.button("Replay").click()
    expect(tab.verdict).to_have_text("Bits match: 3 tokens")


def test_a_replay_notices_one_changed_bit_and_another_fingerprint(scripted, visit):
    scripted.say(*[LONG] * 3)
    tab = visit(scripted.served.url)
    tab.ask("Count")
    tab.button("Replay").click()
    expect(tab.verdict).to_have_text("Bits match: 12 tokens")
    assert scripted.jobs[0].sampling == scripted.jobs[1].sampling

    [four] = scripted.tokenizer.encode(" four", add_special_tokens=False)

    def nudged(token, alternatives):
        score = fake_score(token, alternatives)
        return Logprob(score.logprob * (1 + 2**-23 * (token == four)), score.alternatives)

    scripted.worker.score = nudged
    tab.button("Replay").click()
    expect(tab.verdict).to_have_text("Bits differ at token 4")

    scripted.served.call(scripted.served.server.router.pool.detach, "w0")
    scripted.served.attach("w1", FakeWorker(engine_id="other"))
    tab.button("Replay").click()
    expect(tab.verdict).to_contain_text(re.compile("Not replayed.*fingerprint"))


def test_markup_stays_text(scripted, visit):
    markup = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'> &amp; **a**"
    scripted.say(thought(markup) + markup)
    scripted.served.attach("<img src=x>", FakeWorker(prefill_only=True))
    tab = visit(scripted.served.url)
    tab.ask(markup)
    assert tab.page.locator("#turns .text").all_text_contents() == [markup] * 3
    expect(tab.page.locator("#workers")).to_contain_text("<img src=x>")
    assert tab.page.locator("#turns script, img").count() == 0
    assert tab.page.evaluate("window.ran") is None


def test_a_refused_message_comes_back_with_its_image(scripted, visit, tmp_path):
    picture = {"name": "a.png", "mimeType": "image/png", "buffer": saved(noise())}
    notes = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"x"}

    def ask_about_it(tab):
        tab.page.locator("#files").set_input_files([notes, picture])
        expect(tab.button("Remove a.png")).to_be_visible()
        expect(tab.refusal).to_have_text("notes.txt is not an image.")
        tab.send("What is it?")

    tab = visit(scripted.served.url)
    ask_about_it(tab)
    expect(tab.refusal).to_contain_text("reads only text")
    expect(tab.prompt).to_have_value("What is it?")
    expect(tab.button("Remove a.png")).to_be_visible()

    worker = FakeWorker(vocab_size=49280, max_context=2048)
    with serve(worker, model=str(save_vision_model(tmp_path, "gemma4", tokenizer=True))) as served:
        tab = visit(served.url)
        tab.option("Max tokens").fill("2")
        ask_about_it(tab)
        tab.finished()
    assert len(worker.jobs[0].images) == 1


def test_the_chosen_model_answers(visit):
    with serve(FakeWorker(), served_model_name="one", others=["two"]) as served:
        tab = visit(served.url)
        tab.page.get_by_label("Model").select_option("two")
        expect(tab.state).to_have_text("Not ready")
        second = FakeWorker()
        served.call(served.server.catalog.routers[1].pool.attach, "b0", second.info, second)
        tab.option("Max tokens").fill("2")
        tab.ask("Hi")
    assert len(second.jobs) == 1


def test_a_phone_shows_the_cluster_in_a_panel_of_its_own(scripted, visit):
    tab = visit(scripted.served.url, viewport={"width": 360, "height": 700})
    scripted.say("x" * 300)
    tab.ask("y" * 300)
    assert tab.page.locator("html, #scroller").evaluate_all(
        "nodes => nodes.every((node) => node.scrollWidth <= 360)"
    )
    scripted.worker.totals = {
        "proposed_drafts_total": (60, 40),
        "accepted_drafts_total": (50, 25),
        "gpus": (GpuLoad(rank=0, host="a", memory_used_bytes=2**30, memory_capacity_bytes=2**33),),
        "sources": (SourceLoad(source="disk", used_bytes=2**29, capacity_bytes=2**31),),
    }
    scripted.worker.hold_after = 0
    tab.send("Wait")
    tab.button("Cluster").click()
    for shown in ("0 running, 1 waiting", "75% of 100", "512 MiB of 2 GiB", "1 GiB of 8 GiB"):
        expect(tab.page.get_by_text(shown)).to_be_visible()
    expect(tab.prompt).to_be_hidden()

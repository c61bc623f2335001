"""The page at `/` in headless Chromium, driven by its roles and labels as a user would."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    # The tests' names lead to loopback, and no other name leads anywhere.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MILLISECONDS = 60_000


@contextlib.contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=FLAGS)
        with contextlib.closing(browser):
            yield browser


class Tab:
    """`faults` are the page's exceptions, and what its content security policy had to stop."""

    def __init__(self, browser, url, **context):
        self.page = page = browser.new_page(
            **{"viewport": {"width": 1280, "height": 800}} | context
        )
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        self.faults, self.requests = [], []
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda line: "Security" in line.text and self.faults.append(line.text))
        page.on("request", lambda request: self.requests.append(request))
        page.goto(url)
        self.prompt = page.get_by_role("textbox", name="Message")
        self.answer = page.locator(".answer").last
        self.text = self.answer.get_by_role("group", name="Answer", exact=True)
        self.verdict = self.answer.locator(".verdict")
        self.state, self.trouble = page.locator("#state"), page.locator("#trouble")
        self.refusal = page.locator("#refusal")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def option(self, label):
        return self.page.locator("#sampling").get_by_label(label)

    def send(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")

    def ask(self, text):
        self.send(text)
        self.finished()

    def finished(self):
        expect(self.answer.get_by_role("button", name="Replay")).to_be_visible()

    def fact(self, term):
        return self.answer.locator(f'dt:text-is("{term}") + dd')

    def chats(self):
        return [each.post_data_json for each in self.requests if each.method == "POST"]

import pytest

from tests.support.scripted import serve_scripted


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a URL, and waits for the page to show `state`."""
    from tests.support.browser import Tab, expect

    tabs = []

    def visit(url, state="Ready", **context):
        tabs.append(tab := Tab(browser, url, **context))
        expect(tab.state).to_have_text(state)
        return tab

    yield visit
    for tab in tabs:
        tab.page.close()
    assert [fault for tab in tabs for fault in tab.faults] == []


@pytest.fixture
def scripted():
    with serve_scripted(served_model_name="small") as (served, script):
        script.served = served
        yield script

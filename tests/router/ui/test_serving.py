"""How the page is served. What it does is tested in a browser, beside this file."""

import httpx
import pytest
import typer

from instep._cli.flags import parse_texts
from instep_core.settings import Switch
from instep_router.access.config import read_access
from tests.support.fake_worker import serve


def get(served, path, **headers):
    return httpx.get(served.url + path, headers=headers, trust_env=False)


def test_the_page_needs_no_key_but_a_known_host_and_names_no_other_file():
    with serve(access=read_access(api_key="ann", allowed_hosts=["llm.test"])) as served:
        page = get(served, "/")
        assert get(served, "/", host="other.test").status_code == 403
        assert get(served, "/", origin="http://other.test").status_code == 403
    assert (page.status_code, page.headers["content-type"]) == (200, "text/html; charset=utf-8")
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy
    assert " src=" not in page.text
    assert page.text.count("href=") == page.text.count('href="data:') == 1


@pytest.mark.parametrize(("key", "status"), [(None, 404), ("ann", 401)])
def test_no_ui_leaves_no_route(key, status):
    with serve(no_ui=True, access=read_access(api_key=key)) as served:
        assert get(served, "/").status_code == status
        assert "/" not in get(served, "/openapi.json", authorization="Bearer ann").json()["paths"]


def test_a_config_file_gives_a_switch_as_true_or_false():
    assert [parse_texts(Switch(), [text]) for text in ("true", "False")] == [True, False]
    with pytest.raises(typer.BadParameter, match="neither true nor false"):
        parse_texts(Switch(), ["maybe"])

"""`helm test` must read a Secret as the routers do."""

import io
import runpy

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_sends_a_key_that_the_routers_know(tmp_path, monkeypatch, encoding):
    (tmp_path / ".hidden").write_text("no-key")
    (tmp_path / "team").write_text("# Ours\nsk-one\n", encoding, newline="\r\n")
    monkeypatch.setenv("URL", "http://instep.test")
    monkeypatch.setenv("API_KEYS", str(tmp_path))
    monkeypatch.setattr(
        "urllib.request.urlopen",
        lambda request, **_: io.StringIO(f'"{request.get_header("Authorization")}"'),
    )
    ask = runpy.run_path(str(ROOT / "helm/smoke_test.py"))["ask"]
    assert ask("/v1/models") == "Bearer sk-one"

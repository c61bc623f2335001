"""`helm test` asks each kind of model what it can answer."""

import runpy

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_it_gets_numbers_from_a_model_that_cannot_chat(request, monkeypatch, capsys, kind):
    monkeypatch.setenv("URL", str(request.getfixturevalue(kind).base_url).rstrip("/"))
    runpy.run_path(str(ROOT / "helm/smoke_test.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("small answered [")

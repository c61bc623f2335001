"""The Python client and the commands, against a server with keys and TLS."""

import asyncio

import pytest
import typer
from typer.testing import CliRunner

import instep
from instep._cli.client.admin import drain, scale
from instep._cli.client.chat import chat
from instep._cli.client.connection import connect, raise_for_error
from instep._cli.client.status import status
from tests.support.tls import issue_certificates


def test_the_python_client_sends_its_keys(guarded):
    target, keys, ca = guarded.served.grpc_target, guarded.keys, guarded.files.ca
    with instep.Client(target, tls_ca=ca) as client, pytest.raises(instep.AuthenticationError):
        client.info()
    with instep.Client(target, tls_ca=ca, api_key=keys["ann"]) as client:
        assert client.generate("Hi", max_tokens=2, priority=9).choices[0].token_ids == (100, 101)
        assert guarded.worker.jobs[0].priority == 9
        with pytest.raises(instep.PermissionDeniedError):
            client.reset()

    async def main():
        settings = {"tls_ca": ca, "api_key": keys["ann"], "admin_key": keys["admin"]}
        async with instep.AsyncClient(target, **settings) as client:
            await client.reset()
            return [chunk async for chunk in client.stream_generate("Hi", max_tokens=2)]

    assert asyncio.run(main())[-1].usage.completion_tokens == 2
    assert len(guarded.worker.questions) == 1
    assert len({job.cache_salt for job in guarded.worker.jobs}) == 1  # Both ran under Ann's key.


def test_the_clients_read_the_variables(guarded, monkeypatch):
    monkeypatch.setenv("INSTEP_API_KEY", f"{guarded.keys['ann']},{guarded.keys['bob']}\n")
    monkeypatch.setenv("INSTEP_TLS_CA", str(guarded.files.ca))
    with instep.Client(guarded.served.grpc_target) as client:
        expected = client.chat([{"role": "user", "content": "Hi"}], max_tokens=3).text

    app = typer.Typer()
    app.command()(chat)
    flags = ["--url", guarded.url.removeprefix("https://"), "--max-tokens", "3"]
    result = CliRunner().invoke(app, flags, input="Hi\n", catch_exceptions=False)
    assert result.stdout == f"{expected}\n"


def test_an_operator_with_one_kind_of_key_is_not_asked_for_the_wrong_one(
    guarded, monkeypatch, capsys
):
    server = {"url": guarded.url, "tls_ca": guarded.files.ca}
    monkeypatch.setenv("INSTEP_API_KEY", guarded.keys["ann"])
    for order, argument in ((drain, "w0"), (scale, 2)):
        with pytest.raises(instep.InstepError, match="INSTEP_ADMIN_KEY"):
            order(argument, **server)

    monkeypatch.delenv("INSTEP_API_KEY")
    monkeypatch.setenv("INSTEP_ADMIN_KEY", guarded.keys["admin"])
    status(**server)
    assert "w0" in capsys.readouterr().out


def test_a_failure_of_tls_says_what_to_do(guarded, tmp_path):
    stranger = issue_certificates(tmp_path).ca
    for settings in ({}, {"tls": True}, {"tls_ca": stranger}):
        with (
            instep.Client(guarded.served.grpc_target, **settings) as client,
            pytest.raises(instep.UnavailableError, match="tls_ca"),
        ):
            client.info()
    for url, ca, hint in [
        (guarded.url, stranger, "--tls-ca"),
        (guarded.served.url, stranger, "https://"),
        (guarded.url, guarded.files.ca, "needs an API key"),
    ]:
        with pytest.raises(instep.InstepError, match=hint), connect(url, None, ca) as http:
            raise_for_error(http.get("/v1/models"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": []}, "list of them"),
        ({"target": ["127.0.0.1:1", 50051]}, "list of them"),
        ({"api_key": "secret\0word"}, "cannot be sent"),
        ({"admin_key": b"secret"}, "expected a string"),
        ({"tls": "ca.pem"}, "goes in tls_ca"),
        ({"tls": False, "tls_ca": "ca.pem"}, "Leave one"),
        ({"tls_ca": __file__}, "holds no certificate"),
        ({"resume_timeout": float("nan")}, "resume_timeout"),
        ({"timeout": "3"}, "timeout"),
    ],
)
def test_a_bad_setting_is_refused_at_once(settings, message):
    with pytest.raises(instep.ConfigError, match=message) as caught:
        instep.AsyncClient(**settings)
    assert "secret" not in str(caught.value)

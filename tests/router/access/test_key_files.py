import pickle

import pytest

from instep_core.errors import AuthenticationError, ConfigError, PermissionDeniedError
from instep_router.access.config import read_access
from instep_router.access.gate import identify, require_admin
from instep_router.access.request_context import RequestContext, serving
from tests.support.tls import issue_certificates


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    file = tmp_path / "keys"
    file.write_bytes(end.join(["# Ann, Bob", "one ", "", "two", ""]).encode(encoding))
    assert read_access(api_key_file=str(file)) == read_access(api_key="one,two")


def test_a_mounted_secret_gives_a_key_for_each_entry(tmp_path):
    for name, text in {"ann": "one", "bob": "two\n", "..data": "hidden"}.items():
        (tmp_path / name).write_text(text)
    keys = read_access(api_key_file=str(tmp_path)).api_keys
    assert list(keys) == list(read_access(api_key="one,two").api_keys)
    assert [terms.name for terms in keys.values()] == ["ann", "bob"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"api_key": ""}, "set but empty"),
        ({"admin_key": " , "}, "holds no key"),
        ({"api_key": "good,secret word"}, "Key 2 of --api-key"),
        ({"api_key": "secret-é"}, "ASCII"),
        ({"api_key_file": "secret"}, "Cannot read --api-key-file"),
        ({"api_key": "a,secret", "admin_key": "secret"}, "a key of its own"),
        ({"tls_cert": "cert.pem"}, "without --tls-key"),
    ],
)
def test_a_mistake_is_refused_without_quoting_a_key(flags, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read_access(**flags)
    assert "secret" not in str(caught.value)


def test_an_empty_variable_does_not_leave_a_server_open(monkeypatch):
    monkeypatch.setenv("INSTEP_API_KEY", "")
    with pytest.raises(ConfigError, match="INSTEP_API_KEY"):
        read_access()


def test_the_settings_that_travel_hold_no_key():
    assert b"secret" not in pickle.dumps(read_access(api_key="secret1", admin_key="secret2"))


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [
        ({}, "user user user"),
        ({"admin_key": "root"}, "user user admin"),
        ({"api_key": "ann"}, "refused user refused"),
        ({"api_key": "ann", "admin_key": "root"}, "refused user admin"),
    ],
)
def test_what_each_remote_caller_may_do(flags, outcomes):
    access = read_access(**flags)

    def outcome(header):
        try:
            with serving(RequestContext(request_id="", caller=identify(access, header))):
                require_admin(access)
        except AuthenticationError:
            return "refused"
        except PermissionDeniedError:
            return "user"
        return "admin"

    assert [outcome(h) for h in (None, "Bearer ann", "bearer  root")] == outcomes.split()


@pytest.mark.parametrize("flags", [{"api_key": "ann"}, {"admin_key": "root"}])
def test_a_key_of_any_kind_ends_the_trust_in_local_callers(flags):
    assert identify(read_access(), "Bearer ann", local=True).admin
    assert not identify(read_access(**flags), "Bearer ann", local=True).admin


@pytest.mark.parametrize("flags", [{}, {"api_key": "ann"}, {"admin_key": "root"}])
def test_a_call_that_no_front_identified_is_no_administrator(flags):
    with pytest.raises(PermissionDeniedError):
        require_admin(read_access(**flags))


def test_tls_files_are_checked(tmp_path_factory):
    files, other = (issue_certificates(tmp_path_factory.mktemp("tls")) for _ in range(2))

    def load(cert, key):
        return read_access(tls_cert=str(cert), tls_key=str(key)).tls.load()

    clean = load(files.cert, files.key)
    for file in (files.cert, files.key):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    saved = load(files.cert, files.key)
    assert (saved.chain, saved.key) == (clean.chain, clean.key)

    with pytest.raises(ConfigError, match="matching pair"):
        load(files.cert, other.key)
    with pytest.raises(ConfigError, match="holds no certificate"):
        load(files.key, files.cert)
    with pytest.raises(ConfigError, match="holds no private key"):
        load(files.cert, files.cert)

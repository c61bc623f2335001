"""`instep bench`, against the real router with a scripted worker, and against plainer servers."""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from instep._bench.endpoint import Endpoint, Response
from instep._bench.errors import RequestError
from instep._bench.prompts import synthetic_prompt
from instep._bench.replies import read_reply
from instep._bench.summary import Spread, spread
from instep._cli import app
from instep_core.checkpoint.model_files import resolve_model
from instep_core.tokenization.tokenizer import load_tokenizer
from tests.support.fake_worker import MODEL, FakeWorker, serve
from tests.support.server import INSTEP, environment, eventually

STREAM = 'data: {"choices": [{"text": "é"}]}\r\n\r\n' * 3 + "data: [DONE]\r\n\r\n"


@pytest.fixture(scope="module")
def router():
    with serve() as served:
        yield served


@pytest.fixture
def worker(router):
    router.attach("w0", worker := FakeWorker())
    yield worker
    router.call(router.server.router.pool.detach, "w0")


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], env={"INSTEP_API_KEY": None})


@contextlib.contextmanager
def other_server(answer):
    """`answer(path, body)` gives a status and a text."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, text = answer(self.path, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_each_level_gets_figures_and_a_plot(router, worker, tmp_path):
    flags = ("--requests", 6, "--prompt-tokens", 80, "--output-tokens", 5, "--concurrency", 1)
    flags += ("--concurrency", "3,2")
    result = bench(router.url, *flags, "--json", "-", "--plot", tmp_path / "a plot.png")

    assert result.exit_code == 0, result.output
    record = json.loads(result.stdout)
    assert (record["model"], record["notes"]) == (MODEL, [])
    assert [level["concurrency"] for level in record["levels"]] == [1, 3, 2]
    for level in record["levels"]:
        assert (level["completed"], level["prompt_tokens"], level["output_tokens"]) == (6, 480, 30)
        assert level["output_tokens_per_second"] == 30 / level["seconds"]
    assert len({job.prompt for job in worker.jobs}) == 19
    assert "Time to first token" in result.stderr
    assert (tmp_path / "a plot.png").read_bytes().startswith(b"\x89PNG")


def test_made_up_prompts_have_one_length_whatever_their_words():
    tokenizer = load_tokenizer(resolve_model(MODEL))
    texts = {synthetic_prompt(1)[0]["content"] for _ in range(5000)}
    assert len({len(tokenizer.encode(text)) for text in texts}) == 1


def test_prompts_come_from_a_file_as_people_save_it(router, worker, tmp_path):
    (prompts := tmp_path / "p.txt").write_bytes('\ufeffHi\r\n\r\n{"prompt": "Hi"}\r\n'.encode())
    result = bench(router.url, "--prompts", prompts, "--rate", 100, "--output-tokens", 2)
    assert "100 a second: 2 completed and 0 failed" in result.stdout
    assert worker.jobs[1].prompt == worker.jobs[2].prompt


def test_ctrl_c_keeps_the_figures_so_far(router, worker, tmp_path):
    flags = ["--requests=999999", "--concurrency=1", "--output-tokens=2", "--json", tmp_path / "a"]
    with subprocess.Popen([*INSTEP, "bench", router.url, *flags], env=environment()) as process:
        try:
            eventually(lambda: len(worker.jobs) > 4)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert json.loads((tmp_path / "a").read_text())["levels"][0]["completed"] >= 3


def test_it_gives_up_what_a_server_refuses_and_says_so():
    def answer(path, body):
        if unknown := body.keys() & {"ignore_eos", "stream_options"}:
            return 400, json.dumps({"error": {"message": f"Unknown field {min(unknown)}"}})
        return (200, STREAM) if path == "/v1/completions" else (404, "")

    with other_server(answer) as url:
        record = json.loads(bench(url, "--model", "m", "--requests", 2, "--json", "-").stdout)
    assert len(record["notes"]) == 3
    assert record["levels"][0]["output_tokens"] == 6


def test_failures_are_counted_by_kind_and_fail_the_run():
    cut, error = STREAM.partition("data: [DONE]")[0], 'data: {"error": {"message": "\\u001b[2J"}}'
    answers = iter(
        [(200, STREAM), (429, "full"), (200, cut), (200, error), (429, ""), (200, "<p>")]
    )
    with other_server(lambda *request: next(answers)) as url:
        result = bench(url, "--model", "m", "--requests", 5, "--concurrency", 1, "--json", "-")
    errors = json.loads(result.stdout)["levels"][0]["errors"]
    assert result.exit_code == 1
    counts = {"http_429": 2, "cut_off": 1, "stream_error": 1, "bad_reply": 1}
    assert {error["kind"]: error["count"] for error in errors} == counts
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize(
    "keys", ["sk-secret", "sk-secret, sk-other", "\ufeffsk-secret\r\nsk-other"]
)
def test_the_first_key_is_used_and_never_shown(keys):
    with other_server(lambda *request: (401, "Bad key sk-secret")) as url:
        result = bench(url, "--model", "m", "--api-key", keys)
    assert "Bad key ***. Pass the server's key" in str(result.exception)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "Cannot reach"),
        (("--concurrency", "1,x"), "--concurrency"),
        (("--rate", "nan"), "--rate"),
        (("--rate", "1", "--concurrency", "1"), "not both"),
        (("--plot", "a.txt"), ".png"),
        (("--json", "missing/a.json"), "Cannot write --json"),
        (("--prompts", "a", "--json", "a"), "same file"),
        (("--prompts", "missing"), "Cannot read the prompts"),
    ],
)
def test_a_mistake_is_named(arguments, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        result = bench(f"127.0.0.1:{silent.getsockname()[1]}", *arguments)
    assert result.exit_code != 0
    assert said in result.output + str(result.exception)


def test_a_stream_may_be_cut_at_any_byte():
    pieces = [(float(at), bytes([byte])) for at, byte in enumerate(STREAM.encode())]
    reply = read_reply(Response(0, 200, pieces))
    assert (reply.text, reply.first_token_seconds, reply.gaps) == ("ééé", 35, [39, 39])


def test_percentiles_are_values_that_occurred():
    assert spread(range(200, 0, -1)) == Spread(100.5, 100, 180, 198, 200)
    assert spread([]) is None


@pytest.mark.parametrize(
    ("second", "kind"),
    [
        (b"", None),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", "cut_off"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "bad_reply"),
        (b"HTTP/1.1 307 Moved\r\nLocation: /v2\r\nContent-Length: 0\r\n\r\n", 307),
    ],
    ids=["closed while idle", "cut off", "not HTTP", "redirected"],
)
def test_only_a_request_that_got_no_answer_on_a_reused_connection_is_repeated(second, kind):
    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            for response in (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", second):
                await reader.readuntil(b"{}")
                writer.write(response)

    async def scenario():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            endpoint = Endpoint(f"127.0.0.1:{server.sockets[0].getsockname()[1]}?key=secret")
            try:
                for _ in range(2):
                    assert (await endpoint.send("completions", {})).body == b"ok"
            except RequestError as error:
                assert "secret" not in str(error)
                return error.kind
            finally:
                await endpoint.close()

    assert asyncio.run(scenario()) == kind

"""`instep run`."""

import fcntl
import io
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from instep._cli import app, main
from instep._cli.batch import batch_answers
from instep._cli.batch.batch_file import CHAT, COMPLETION, dump, read_lines
from instep._cli.batch.resume import Earlier, skip_answered
from instep._local.settings import Settings
from instep_core.errors import InstepError
from instep_core.settings import flag_of
from tests.support.server import INSTEP, environment, eventually

EXAMPLE = Path(__file__).parents[2] / "examples/requests.jsonl"
CLEAN = '{"prompt": "café \u2028 🙂"}\n{"messages": []}\n'


@pytest.fixture
def run(model, monkeypatch, capfd):
    def run(*arguments, model=model):
        command = ["instep", "run", model, "--threads=1", "--cache-tokens=256", *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, command)))
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capfd.readouterr()

    for name in [name for name in os.environ if name.startswith("INSTEP_")]:
        monkeypatch.delenv(name)
    return run


def read(data, limit=1000):
    return list(read_lines(io.BufferedReader(io.BytesIO(data)), limit))


def test_the_example_is_answered_as_llm_answers_it(run, llm):
    status, stdout, stderr = run("--input", EXAMPLE, "--draft=ngram", "--snapshot-memory=1MiB")
    results = [json.loads(line) for line in stdout.split("\n")[:-1]]
    first, second, third = (result["response"]["body"]["choices"][0] for result in results)

    assert status == 0
    assert [(r["line"], r["custom_id"]) for r in results] == [(1, None), (2, None), (3, "third")]
    assert second["text"] == llm.generate("The café by the river", seed=2).text
    for choice, seed, question in ((first, 1, "Name a fruit."), (third, 3, "Name a colour.")):
        expected = llm.chat([{"role": "user", "content": question}], seed=seed, max_tokens=16)
        assert choice["message"]["content"] == expected.text
    assert "3/3" in stderr


def test_every_api_and_its_options_give_the_answer_of_llm(run, llm, tmp_path):
    messages = [{"role": "user", "content": "Name a fruit."}]
    plain = llm.chat(messages, seed=1, max_tokens=8)
    options = {"min_tokens": 8, "bad_words": [llm.detokenize(plain.choices[0].token_ids[:1])]}
    steered = llm.chat(messages, seed=1, max_tokens=8, **options)
    bodies = {
        CHAT: {"messages": messages, "n_predict": 8, **options},
        "/v1/responses": {"input": messages, "max_output_tokens": 8, "stream": True},
        "/v1/messages": {"messages": messages, "max_tokens": 8},
    }
    lines = [{"url": url, "body": body | {"seed": 1}} for url, body in bodies.items()]
    lines.append({"url": "/v1/messages", "body": {"messages": messages}})
    (tmp_path / "in").write_text(json.dumps(lines))
    _, stdout, stderr = run("--input", tmp_path / "in")
    chat, response, message, _ = (
        json.loads(line)["response"]["body"] for line in stdout.split("\n")[:-1]
    )

    assert chat["choices"][0]["message"]["content"] == steered.text != plain.text
    assert (response["output"][0]["content"][0]["text"], response["store"]) == (plain.text, False)
    assert message["content"][0]["text"] == plain.text
    assert "Line 4: max_tokens is required." in stderr


def test_bad_lines_are_reported_by_number_and_the_rest_come_in_order(run, tmp_path, monkeypatch):
    lines = [
        json.dumps({"prompt": f"n{n}", "echo": True, "max_tokens": 1 if n else 40, "stream": True})
        for n in range(150)
    ]
    bad = {
        3: ('{"prompt": "a"', "not valid JSON at column 15"),
        40: ('{"prompt": "a", "temprature": 1}', "Did you mean 'temperature'"),
        41: ('{"custom_id": "x", "url": "/v1/moderations", "body": {}}', "'/v1/moderations'"),
        99: (json.dumps({"prompt": [5] * 300}), "300 tokens"),
        150: ('{"prompt": "\\ud800", "custom_id": "\\ud800"}', "surrogate"),
    }
    for number, (line, _) in bad.items():
        lines[number - 1] = line
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines))
    target.write_text("older results\n")
    monkeypatch.setattr(batch_answers, "MAX_LINES_AHEAD", 64)

    status, stdout, stderr = run("--input", source, "--output", target)
    results = [json.loads(line) for line in target.read_bytes().splitlines()]

    assert (status, stdout) == (1, "")
    assert [result["line"] for result in results] == list(range(1, 151))
    assert results[40]["custom_id"] == "x"
    for number, result in enumerate(results, 1):
        if number in bad:
            assert result["response"]["status_code"] == 400
            assert bad[number][1] in result["error"]["message"]
            assert f"Line {number}: {result['error']['message']}" in stderr
        else:
            assert result["response"]["body"]["choices"][0]["text"].startswith(f"n{number - 1}")
    assert stderr.endswith("145 answered, 5 failed.\n")


def test_ctrl_c_keeps_the_results_so_far(model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    endless = json.dumps({"prompt": "a", "max_tokens": 8000, "ignore_eos": True})
    source.write_text("\n".join(['{"prompt": "a", "max_tokens": 1}', *[endless] * 20]))
    with source.open("rb") as stdin:
        process = subprocess.Popen(
            [*INSTEP, "run", model, "--threads=1", "--input=-", "--output", target],
            stdin=stdin,
            stderr=subprocess.PIPE,
            text=True,
            env=environment(),
            # A shell starts a background job with this signal ignored.
        )
    try:
        eventually(lambda: target.exists() and target.read_bytes(), 240)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert (process.returncode, "Traceback" in stderr) == (130, False), stderr
    assert json.loads(target.read_bytes())["line"] == 1


def test_a_cut_off_output_is_resumed_with_each_request_answered_once(run, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [json.dumps({"custom_id": f"é{n}", "prompt": "a", "seed": n}) for n in range(4)]
    source.write_text("\n".join([lines[0], "", "bad", *lines[1:]]))
    arguments = ("--input", source, "--output", target, "--resume")

    def answers():
        results = map(json.loads, target.read_bytes().splitlines())
        return [(r["line"], r["custom_id"], r["response"]["body"].get("choices")) for r in results]

    run(*arguments)  # The output does not exist yet.
    whole, written = answers(), target.read_bytes().splitlines(keepends=True)
    kept = b"".join(written[:3])
    target.write_bytes(kept + written[3][:40])
    status, _, stderr = run(*arguments)

    assert [line for line, _, _ in whole] == [1, 3, 4, 5, 6]
    assert answers() == whole
    assert target.read_bytes().startswith(kept)  # An answer made again would have another id.
    assert (status, stderr.endswith("4 answered, 1 failed.\n")) == (1, True)


def result_line(number, custom_id=None, status=200):
    result = {"line": number, "custom_id": custom_id, "response": {"status_code": status}}
    return dump(result).decode() + "\n"


def test_an_output_may_end_at_any_byte_or_in_server_errors(tmp_path):
    first, second = result_line(1), result_line(2)
    cuts = [second[:length] for length in range(len(second))]
    for tail in [*cuts, "\0" * 9, result_line(2, status=503)]:
        (tmp_path / "out").write_text(first + tail)
        lines = iter(read(CLEAN.encode()))
        assert skip_answered(tmp_path / "out", lines) == Earlier(1, 0, len(first))
        assert [line.number for line in lines] == [2]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\n \r\n"])
@pytest.mark.parametrize("tail", ["", "\n", "\x1a", '{"line":3,"cu'])
def test_an_output_that_an_editor_saved_is_resumed(tmp_path, mark, ending, tail):
    saved = mark + (result_line(1) + result_line(2)).replace("\n", ending)
    (tmp_path / "out").write_bytes((saved + tail).encode())
    kept = saved.removesuffix(" \r\n").encode()
    assert skip_answered(tmp_path / "out", iter(read(CLEAN.encode()))) == Earlier(2, 0, len(kept))


@pytest.mark.parametrize(
    ("ending", "encoding", "words"),
    [("\r", "utf-8", "CR alone"), ("\r\n", "utf-16", "UTF-8"), ("\n", "utf-16-le", "UTF-8")],
)
def test_an_output_that_cannot_be_added_to_is_refused(tmp_path, ending, encoding, words):
    saved = (result_line(1) + result_line(2)).replace("\n", ending)
    (tmp_path / "out").write_bytes(saved.encode(encoding))
    with pytest.raises(InstepError, match=words):
        skip_answered(tmp_path / "out", iter(read(CLEAN.encode())))


@pytest.mark.parametrize(
    ("older", "words"),
    [
        ("my notes", "its line 1 is not a result"),
        ('{"line":1,"cus\n', "its line 1 is not a result"),
        (result_line(1, "x"), "answers line 1 with custom_id 'x'"),
        ("".join(map(result_line, (1, 2, 3))), "more results"),
    ],
    ids=["text", "damaged", "other ids", "longer"],
)
def test_another_file_is_not_resumed_and_stays_as_it_is(run, tmp_path, older, words):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(CLEAN, "utf-8")
    target.write_text(older)
    status, _, stderr = run("--input", source, "--output", target, "--resume")
    assert (status, words in stderr, target.read_text()) == (1, True, older)


def test_resuming_needs_a_file_that_no_other_run_writes(run, tmp_path):
    assert "--resume needs --output" in run("--input", EXAMPLE, "--resume")[2]
    with (tmp_path / "out").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in run("--input", EXAMPLE, "--output", held.name, "--resume")[2]


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_the_input_is_never_overwritten(run, tmp_path, link):
    source, alias = tmp_path / "in.jsonl", tmp_path / "alias.jsonl"
    source.write_text(CLEAN, "utf-8")
    link(alias, source)
    status, _, stderr = run("--input", source, "--output", alias)
    assert (status, source.read_text("utf-8")) == (1, CLEAN)
    assert "The output is the input file" in stderr


def test_it_takes_every_setting_but_those_of_contexts():
    flags = {
        flag for each in typer.main.get_command(app).commands["run"].params for flag in each.opts
    }
    left = {name for name in Settings.__annotations__ if flag_of(name) not in flags}
    assert left == {"max_contexts", "context_memory", "context_idle_timeout"}


def test_a_run_that_cannot_start_keeps_older_results(run, tmp_path):
    target = tmp_path / "out.jsonl"
    target.write_text("older results\n")
    (tmp_path / "blank").write_text("\n\n")
    failures = {
        "is empty": run("--input", tmp_path / "blank", "--output", target),
        "Cannot read --input": run("--input", tmp_path / "missing", "--output", target),
        "Cannot write --output": run("--input", EXAMPLE, "--output", tmp_path),
        "config.json": run("--input", EXAMPLE, "--output", target, model=tmp_path),
    }
    for words, (status, _, stderr) in failures.items():
        (line,) = stderr.splitlines()
        assert status == 1
        assert words in line
    assert target.read_text() == "older results\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \t\n\n \n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_as_people_save_them_read_like_clean_ones(encoding, mark, ending):
    lines = read((mark + CLEAN.replace("\n", ending)).encode(encoding))
    assert [(line.route, json.loads(line.body)) for line in lines] == [
        (COMPLETION, {"prompt": "café \u2028 🙂"}),
        (CHAT, {"messages": []}),
    ]
    assert [line.number for line in lines] == [1, 1 + max(ending.count("\n"), 1)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"prompt": "caf\xe9"}', "Column 16 is not valid Unicode"),
        (b'[{"prompt": "a"}]', "not a JSON object"),
        (b'{"prompt": "a", "messages": []}', "has both"),
        (b'{"body": {"prompt": "a"}, "seed": 1}', "'seed' beside its body"),
        (b'{"body": "a"}', "expected an object"),
        (b'{"method": "GET", "body": {"prompt": "a"}}', "expected POST"),
        (b'{"custom_id": [], "prompt": "a"}', "custom_id"),
        (b"[" * 50_000, "nested too deeply"),
        (b"9" * 5000, "thousands of digits"),
        (b"x" * 250_000, "limit of 100000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_spares_the_next(line, words):
    _, bad, good = read(b'{"prompt": "a"}\n' + line + b'\n{"prompt": "a"}', limit=100_000)
    assert words in str(bad.error)
    assert (good.number, good.body) == (3, b'{"prompt":"a"}')


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_json_array_reads_like_its_lines(encoding, indent):
    items = [json.loads(line) for line in CLEAN.split("\n")[:-1]]
    text = "\r\n " + json.dumps(items, indent=indent, ensure_ascii=False)
    assert read(text.encode(encoding), limit=40) == read(CLEAN.encode())


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'\n[\n{"prompt": "a"}\n{"prompt": "b"}]', "not one JSON array: .* line 4 column 1"),
        (b'[\n{"prompt": "caf\xe9"}]', "Line 2 is not valid Unicode"),
        (b"[" * 50_000, "too deep"),
    ],
    ids=["comma", "encoding", "depth"],
)
def test_a_broken_array_is_refused_whole(data, words):
    with pytest.raises(InstepError, match=words):
        read(data)


def test_a_data_frames_rows_are_answered_like_clean_lines(run, tmp_path):
    clean = [
        {"custom_id": 7, "prompt": "Once", "max_tokens": 4, "seed": 1},
        {"body": {"prompt": "Twice", "max_tokens": 2, "seed": 2}},
    ]
    gaps = {"custom_id": math.nan, "prompt": None, "max_tokens": math.nan, "seed": None}
    rows = [
        {"custom_id": 7.0, "prompt": "Once", "max_tokens": 4.0, "seed": 1.0, "body": None},
        gaps | clean[1],
    ]
    (tmp_path / "in.json").write_text(json.dumps(clean + rows))
    status, stdout, stderr = run("--input", tmp_path / "in.json")
    assert status == 0, stderr
    results = [json.loads(line) for line in stdout.split("\n")[:-1]]
    answers = [(repr(r["custom_id"]), r["response"]["body"]["choices"]) for r in results]
    assert answers[:2] == answers[2:]
    assert [custom_id for custom_id, _ in answers] == ["7", "None"] * 2

import json
import sys

import pytest

from instep._cli import main
from instep._cli.prompt_file import MAX_LINE_BYTES, read_prompts
from instep_core.errors import ConfigError
from tests.support.models import save_random_model

LINES = [
    "Why is the café shut?",
    "{x} is a set",
    '{"prompt": "Two\\nlines", "id": 7}',
    '{"messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"},'
    ' {"role": "assistant", "content": "Not this model\'s answer"}]}',
]
CHATS = [
    b"user: Why is the caf\xc3\xa9 shut?",
    b"user: {x} is a set",
    b"user: Two\nlines",
    b"system: Be brief|user: Hi",
]


def read(tmp_path, content, name="prompts"):
    def render(messages):
        return tuple("|".join(f"{m.role}: {m.text}" for m in messages).encode())

    (tmp_path / name).write_bytes(content)
    return [bytes(tokens) for tokens in read_prompts(tmp_path / name, render, 100)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r\n \t\r\n\r\n", "\n\ufeff"])
def test_files_as_people_save_them_read_alike(tmp_path, encoding, between):
    assert read(tmp_path, between.join(LINES).encode(encoding)) == CHATS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_list_reads_like_its_lines(tmp_path, encoding, indent):
    items = [*LINES[:2], *map(json.loads, LINES[2:])]
    assert read(tmp_path, json.dumps(items, indent=indent).encode(encoding)) == CHATS


def test_a_batch_files_lines_and_content_parts_are_prompts(tmp_path):
    message = {"role": "user", "content": [{"type": "text", "text": "Hi"}], "id": "m1"}
    line = json.dumps({"custom_id": "a", "body": {"messages": [message]}})
    assert read(tmp_path, line.encode()) == [b"user: Hi"]


def test_text_may_start_with_a_bracket(tmp_path):
    assert read(tmp_path, b"[1] Hi\n[2]") == [b"user: [1] Hi", b"user: [2]"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b'```jsonl\n{"prompt": "Hi"}', "Line 1: it is not a whole JSON object"),
        (b'{"prompt": "Hi"}\n// A note', "Line 2: it is not a whole JSON object"),
        (b'[\n{"prompt": "Hi"}', "Line 1: it is not a whole JSON object"),
        (b'["Hi", 7]', 'Item 2: expected "prompt"'),
    ],
)
def test_stray_text_in_a_json_file_is_no_prompt(tmp_path, content, problem):
    with pytest.raises(ConfigError, match=problem):
        read(tmp_path, content, "prompts.JSONL")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "cut', "it is not valid JSON"),
        (b'{"text": "Hi"}', 'expected "prompt"'),
        (b'{"prompt": 3}', 'expected "prompt"'),
        (b'{"messages": []}', 'expected "prompt"'),
        (b'{"messages": ["Hi"]}', "expected each message"),
        (b'{"messages": [{"role": "assistant", "content": "Hi"}]}', "all its messages"),
        (b'{"a":' * 12_000, "its JSON is nested too deeply"),
        (b"caf\xe9", "it is not UTF-8"),
        (b"x" * 95, "it has 101 tokens; expected at most 100"),
        (b"x" * (MAX_LINE_BYTES + 1), "it has 65,537 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_lines_are_named_by_number(tmp_path, line, problem):
    with pytest.raises(ConfigError, match=rf"prompts\. Line 3: {problem}.* Line 5: {problem}"):
        read(tmp_path, b"\r\n".join([b"Fine", b"", line, b"Fine too", line]))


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=56)


@pytest.fixture
def command(chat_model, tmp_path, monkeypatch, capsys):
    def run(lines, *flags):
        (tmp_path / "prompts").write_text("\n".join(lines), encoding="utf-8")
        paths = ["--prompts", tmp_path / "prompts", "--output", "head"]
        arguments = ["instep", "train-drafter", chat_model, *paths, "--threads", 1, *flags]
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_the_command_saves_a_head_and_says_how_to_serve_it(command, tmp_path):
    status, out, err = command(LINES, "--minutes", 0.001, "--quantize", "q8_0")
    assert status == 0 and "Read 4 prompts." in err and "held out: " in err
    assert "tokens a step" in out
    assert out.endswith(f"--quantize q8_0 --draft {tmp_path / 'head'}\n")
    config = json.loads((tmp_path / "head" / "config.json").read_text())
    assert (config["speculators_model_type"], config["draft_vocab_size"]) == ("eagle3", 8192)


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (LINES, ["--minutes", "0"], "not a number of minutes"),
        (LINES, ["--minutes", "nan"], "not a number of minutes"),
        ([], [], "Found 0 distinct prompts"),
        (["Hi", '{"messages": [{"role": "usr", "content": "Hi"}]}'], [], "Line 2: "),
        (["Hi", "word " * 50], [], "expected at most 54"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(command, tmp_path, lines, flags, message):
    status, _, err = command(lines, *flags)
    assert status != 0 and message in err
    assert not (tmp_path / "head").exists()

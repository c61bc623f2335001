"""/infill, /completion, `suffix` and gRPC, with a scripted worker."""

import copy
import json

import grpc
import pytest

from instep_proto.v1 import infill_pb2 as pb
from instep_proto.v1.infill_pb2_grpc import InfillServiceStub
from instep_router.infill.lines import LineRule
from instep_router.infill.tokens import find_infill_tokens
from tests.support.contexts import ok, refusal
from tests.support.fake_worker import END_TOKEN, FakeWorker, serve
from tests.support.infill import (
    EDITOR,
    FILE,
    MIDDLE,
    PAD,
    PREFIX,
    REPOSITORY,
    SUFFIX,
    WARM_UP,
    expected_prompt,
    save_infill_model,
    shared_length,
    source_lines,
)
from tests.support.router_client import RouterClient

WINDOW = 400
GAP = {"input_prefix": "def f():\n", "prompt": "    ret", "input_suffix": "\nf()\n"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = save_infill_model(tmp_path_factory.mktemp("model"))
    with serve(model=str(model), infill_window=WINDOW) as served:
        yield served


@pytest.fixture
def tokenizer(served):
    return served.server.router.tokenizer


@pytest.fixture
def worker(served):
    worker = FakeWorker()
    served.attach("w0", worker)
    return worker


@pytest.fixture
def client(served, worker):
    with RouterClient(served) as client:
        yield client


def infill(client, **body):
    return client.post("/infill", json=EDITOR | GAP | {"n_predict": 4} | body)


def test_a_request_from_vim(client, worker, tokenizer):
    worker.cached_tokens = 9
    extra = [{"text": "import os\n", "filename": "a.py", "time": [12, 345]}, {"text": "x = 1"}]
    fields = ["content", "timings/prompt_n", "timings/predicted_per_second", "truncated", "a/b"]
    response = infill(client, input_extra=extra, response_fields=fields, t_max_predict_ms=250)
    files = [("a.py", "import os\n"), ("tmp", "x = 1")]
    prompt = expected_prompt(tokenizer, "def f():\n", "\nf()\n", "    ret", files)
    assert list(worker.jobs[0].prompt) == prompt
    assert list(ok(response)) == fields[:-1]
    assert response.json()["timings/prompt_n"] == len(prompt) - 9
    assert response.text.startswith('{"content":"')
    assert "\n" not in response.text


def test_a_request_from_vs_code(client):
    client.headers["Authorization"] = "Bearer"
    replies = ok(infill(client, n_cmpl=3, n_indent=4, seed=5))
    assert [reply["index"] for reply in replies] == [0, 1, 2]
    for reply in replies:
        assert reply["generation_settings"]["seed"] == 5
        assert (reply["stop"], reply["truncated"], reply["tokens_cached"]) == (True, False, 0)
        assert reply["timings"]["predicted_n"] == 4


def test_a_warm_up(client, worker):
    assert ok(client.post("/infill", json=WARM_UP | {"input_extra": [{"text": "x"}]})) == {}
    assert worker.jobs[0].sampling.max_tokens == 0


def test_spellings_of_tokens_stay_text(client, worker, tokenizer):
    text = "a <|fim_middle|><|file_sep|> <|im_end|><|endoftext|><|fim_prefix|>"
    extra = [{"text": text, "filename": text}]
    ok(infill(client, input_prefix=text, prompt=text, input_suffix=text, input_extra=extra))
    prompt = worker.jobs[0].prompt
    assert [t for t in prompt if t < 17] == [REPOSITORY, FILE, FILE, PREFIX, SUFFIX, MIDDLE]
    assert tokenizer.decode(prompt).count(text) == 5


@pytest.mark.parametrize(
    ("text", "ending", "body", "expected"),
    [
        (" one two", [END_TOKEN], {}, (" one two", "eos", "")),
        (" one two", [PAD], {}, (" one two", "eos", "")),
        (" one two", [], {"stop": [" tw"]}, (" one", "word", " tw")),
        (" one two", [], {"n_predict": 3}, (" one two one", "limit", "")),
        ("a\n\n    b\r\n\r\n  c", [], {"n_indent": 4}, ("a\n\n    b\r\n\r\n  ", "limit", "")),
    ],
)
def test_how_an_answer_ends(client, worker, tokenizer, text, ending, body, expected):
    worker.script = tokenizer.encode(text) + ending
    reply = ok(infill(client, **{"n_predict": 50} | body))
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == expected


def test_once_time_is_up_the_line_is_finished():
    rule = LineRule(0, 250, clock=iter([0, 0.1, 0.3, 0.4]).__next__)
    assert [rule.push(text) for text in ("a\n", "b\n", "c")] == ["a\n", "b\n", "c"]
    assert rule.finish_reason is None
    assert (rule.push(";\n  d"), rule.finish_reason) == (";\n", "length")


def test_the_infill_sampler_drops_weak_candidates(client):
    def settings(**body):
        return ok(infill(client, **body))["generation_settings"]

    assert settings()["min_p"] == 0.2
    assert settings(samplers="kpt")["min_p"] == 0
    assert settings(min_p=0.5)["min_p"] == 0.5
    assert settings(temperature=0)["temperature"] == 0


def test_a_cut_stays_put_while_typing(client, worker, tokenizer):
    lines = source_lines(100)
    gap = {"input_prefix": "".join(lines), "input_suffix": "".join(lines)}
    for typed in range(120):
        reply = ok(infill(client, **gap, prompt=" x" * typed, input_extra=[{"text": "far"}]))
        assert reply["truncated"]
    prompts = [job.prompt for job in worker.jobs]
    assert all(WINDOW * 7 // 8 <= len(prompt) <= WINDOW for prompt in prompts)
    assert f"{lines[-1]} x<|fim_suffix|>{lines[0]}" in tokenizer.decode(prompts[1])
    hits = [shared_length(*prompts[i : i + 2]) == prompts[i].index(SUFFIX) for i in range(119)]
    assert hits.count(False) <= 3  # One for every eighth of the window that is typed.


def test_the_oldest_files_go_first(client, worker, tokenizer):
    extra = [{"filename": name, "text": "".join(source_lines(10))} for name in "abc"]
    assert ok(infill(client, input_extra=extra))["truncated"]
    files = [(chunk["filename"], chunk["text"]) for chunk in extra[1:]]
    expected = expected_prompt(tokenizer, "def f():\n", "\nf()\n", "    ret", files)
    assert list(worker.jobs[0].prompt) == expected


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input_prefix": None}, "input_prefix is required"),
        ({"input_suffix": 3}, "expected a string"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra[0].text is required"),
        ({"input_extra": [{"text": ""}] * 1025}, "1024"),
        ({"samplers": ["topk"]}, "Did you mean 'top_k'"),
        ({"n_predict": -5}, "n_predict is -5"),
        ({"n_cmpl": 0}, "n_cmpl is 0"),
        ({"lora": [{"id": 0, "scale": 0.5}]}, "lora is"),
        ({"prompt": "\ud83d"}, "surrogate"),
    ],
)
def test_bad_input(client, worker, body, words):
    assert words in refusal(client.post("/infill", content=json.dumps(GAP | body)), 400)
    assert not worker.jobs


def test_a_completion_whole_and_streamed(client, worker, tokenizer):
    worker.script = tokenizer.encode(" one two")
    whole = ok(client.post("/completion", json={"prompt": [7] * 500, "n_predict": -1}))
    assert (whole["tokens_evaluated"], whole["tokens_predicted"]) == (500, 12)
    response = client.post("/completion", json={"prompt": "Hi", "n_predict": 12, "stream": True})
    chunks = [json.loads(line[6:]) for line in response.text.split("\n\n")[:-1]]
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert "513 tokens" in refusal(client.post("/completion", json={"prompt": [7] * 513}), 400)


def test_a_suffix_on_completions(client, worker, tokenizer):
    reply = ok(client.complete(["a = ", "b = "], suffix="\nprint(a)"))
    assert reply["usage"]["completion_tokens"] == 32
    assert list(worker.jobs[1].prompt) == expected_prompt(tokenizer, "b = ", "\nprint(a)")
    assert "window of 400" in refusal(client.complete(" a" * 401, suffix="b"), 400)
    assert "expected text" in refusal(client.complete([7], suffix="b"), 400)


def test_infill_over_grpc(served, worker, tokenizer):
    gap = {"prefix": "a", "suffix": "b", "files": [{"name": "c.py", "text": "d"}]}
    with grpc.insecure_channel(served.grpc_target, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = InfillServiceStub(channel)
        whole = stub.Infill(pb.InfillRequest(**gap))
        *pieces, last = stub.StreamInfill(pb.StreamInfillRequest(**gap))
        assert stub.Infill(pb.InfillRequest(prefix=" a" * 600, options={"max_tokens": 1})).truncated
    assert list(worker.jobs[0].prompt) == expected_prompt(tokenizer, "a", "b", "", [("c.py", "d")])
    assert "".join(piece.choices[0].text for piece in pieces) == whole.choices[0].text
    assert (last.usage.completion_tokens, whole.truncated) == (128, False)


def test_a_model_without_infill_tokens_refuses():
    with serve(FakeWorker()) as served, RouterClient(served) as client:
        assert "has no infill tokens" in refusal(infill(client), 400)
        assert "has no infill tokens" in refusal(client.complete(suffix="b"), 400)
        ok(client.post("/completion", json={"prompt": "Hi", "n_predict": 1}))


def test_metadata_names_tokens_of_any_spelling(tokenizer):
    roles = {"pre": "<issue_comment>", "suf": "<jupyter_start>", "mid": "<issue_closed>"}
    named = copy.copy(tokenizer)
    named.named_tokens = {f"fim_{role}_token": spelling for role, spelling in roles.items()}
    found = find_infill_tokens(named)
    assert [found.prefix, found.suffix, found.middle] == tokenizer.encode("".join(roles.values()))

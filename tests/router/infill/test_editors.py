"""What an editor sends while somebody types, on the real engine."""

import itertools
import random
import time

from tests.support.contexts import ok
from tests.support.fake_worker import wait_until
from tests.support.infill import (
    EDITOR,
    SUFFIX,
    WARM_UP,
    expected_prompt,
    save_infill_model,
    shared_length,
    source_lines,
)
from tests.support.local import serve_local
from tests.support.router_client import RouterClient

EXTRA = [{"filename": "scale.py", "text": "def scale(a, b):\n    return a * b\n", "time": [1, 2]}]
FILES = [(chunk["filename"], chunk["text"]) for chunk in EXTRA]


def request_at(lines, row, typed, seed):
    return EDITOR | {
        "input_prefix": "".join(lines[:row]),
        "prompt": typed,
        "input_suffix": "".join(lines[row : row + 2]),
        "input_extra": EXTRA,
        "n_predict": 6,
        "seed": seed,
        "return_tokens": True,
    }


def cold_run(client, body, salt):
    reply = ok(client.post("/infill", json=body | {"cache_salt": salt}))
    assert reply["tokens_cached"] == 0
    return reply["tokens"], reply["content"]


def test_thousands_of_keystrokes_most_of_them_cancelled(tmp_path):
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = save_infill_model(tmp_path, use_sliding_window=False, num_hidden_layers=2, **shape)
    lines, chance = source_lines(310), random.Random(5)
    row, typed, finished = 300, "", []
    with serve_local(model, engine={"cache_tokens": 65536}) as served:
        client, tokenizer = RouterClient(served), served.server.router.tokenizer

        def finish(body):
            reply = ok(client.post("/infill", json=body))
            finished.append((body, (reply["tokens"], reply["content"])))
            gap = (body[key] for key in ("input_prefix", "input_suffix", "prompt"))
            prompt = expected_prompt(tokenizer, *gap, FILES)
            assert reply["tokens_evaluated"] == len(prompt) > prompt.index(SUFFIX) > 5000
            assert not reply["truncated"]
            return prompt, reply["timings"]["prompt_n"]

        def cancel(body):
            midway = chance.random() < 0.5
            body |= {"n_predict": 2000, "ignore_eos": True, "stream": midway}
            with client.open_request("/infill", **body) as connection:
                if midway:
                    received = b""
                    while b"data: " not in received:
                        received += connection.recv(4096)
                        assert received.startswith(b"HTTP/1.1 200"), received
                else:
                    time.sleep(chance.random() * 0.005)

        for step in range(3000):
            if chance.random() < 0.04:
                row, typed = chance.randrange(285, 308), ""
            typed = typed[:-1] if chance.random() < 0.1 else typed + chance.choice("abc_ (1")
            if step % 75 == 0:
                before, _ = finish(request_at(lines, row, typed, step))
                typed += "x"
                after, computed = finish(request_at(lines, row, typed, step))
                assert computed <= len(after) - shared_length(before, after) < 60
            elif step % 25 == 0:
                assert ok(client.post("/infill", json=WARM_UP | {"input_extra": EXTRA})) == {}
            else:
                cancel(request_at(lines, row, typed, step))

        wait_until(lambda: ok(client.get("/v1/cluster"))["workers"][0]["pages_in_use"] == 0)
        assert client.metric("requests_finished_total", outcome="cancelled") > 1500
        assert client.metric("requests_finished_total", outcome="failed") == 0
        assert client.metric("requests_rejected_total", reason="unavailable") == 0
        assert len({content for _, (_, content) in finished}) > len(finished) // 2
        for index, (body, answer) in enumerate(finished):
            assert answer == cold_run(client, body, f"cold-{index}")


def test_moving_the_cursor_backwards_on_a_hybrid_model(tmp_path):
    lines, salts = source_lines(30), map(str, itertools.count())
    with serve_local(save_infill_model(tmp_path, "lfm2")) as served, RouterClient(served) as client:
        for row in (25, 24, 10, 25, 0):
            for typed in ("    to", "    t", ""):
                body = request_at(lines, row, typed, seed=row)
                reply = ok(client.post("/infill", json=body))
                assert (reply["tokens"], reply["content"]) == cold_run(client, body, next(salts))
                if typed != "    to":
                    assert reply["timings"]["prompt_n"] < 45  # Only the line and the suffix.

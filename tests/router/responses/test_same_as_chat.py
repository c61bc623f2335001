"""On a real engine, a response has the bits of the equal chat, images and stored turns included."""

import pytest

from tests.support.local import serve_local
from tests.support.pictures import asking, image_part, noise
from tests.support.responses import ResponsesClient, refused
from tests.support.vision import save_vision_model

SAMPLED = {"seed": 5, "temperature": 1.0, "top_logprobs": 2}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model = save_vision_model(tmp_path_factory.mktemp("model"), "idefics3", tokenizer=True)
    with serve_local(model) as served, ResponsesClient(served) as client:
        yield client


def showing(url):
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


def test_two_turns_about_an_image_have_the_chats_bits(client):
    url = image_part(noise())["image_url"]["url"]
    messages, given, previous = [asking(url, text="What?")], showing(url), None
    for _ in range(2):
        response = client.respond(
            given, previous_response_id=previous, max_output_tokens=6, **SAMPLED
        )
        [chat] = client.chat(messages, max_tokens=6, logprobs=True, **SAMPLED).json()["choices"]
        [part] = response["output"][0]["content"]
        assert part["text"] == chat["message"]["content"]
        assert part["logprobs"] == chat["logprobs"]["content"]
        assert len(part["logprobs"]) == 6
        given, previous = [{"role": "user", "content": "And?"}], response["id"]
        messages += [chat["message"], *given]


def test_a_bad_image_is_named_by_its_place_in_the_input(client):
    reply = client.ask(showing("data:image/png;base64,AAAA"), instructions="Look.")
    assert "input[0].content[0]" in refused(reply, 400, "input[0].content[0]")

"""Images from a client to the real engine."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, Idefics3Processor

from instep_core.checkpoint.model_files import resolve_model
from instep_router.frontends.http.completions.messages import ChatMessage
from instep_router.types.request import Chat
from tests.support.local import serve_local
from tests.support.pictures import asking, noise
from tests.support.router_client import RouterClient
from tests.support.vision import REAL_VISION_MODEL


@pytest.mark.parametrize("family", ["gemma4", "idefics3", "qwen3_vl"])
def test_cached_images_give_the_bits_of_a_cold_run(folders, family):
    first = [asking(noise(seed=1))]
    follow_up = [*first, {"role": "assistant", "content": "Sand."}, asking(noise(30, 50, 2))]
    another = [asking(noise(seed=3))]
    with serve_local(folders[family]) as served, RouterClient(served) as client:

        def ask(messages):
            reply = client.chat(messages, seed=5, max_tokens=8, logprobs=True, ignore_eos=True)
            assert reply.status_code == 200, reply.text
            usage = reply.json()["usage"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            return reply.json()["choices"], cached, usage["prompt_tokens"]

        def cold(messages):
            assert client.post("/v1/cache/reset").json() == {"workers": 1}
            answer, cached, _ = ask(messages)
            assert cached == 0
            return answer

        answer, _, length = ask(first)
        encoded = client.metric("images_encoded_total")
        assert ask(first) == (answer, length - 1, length)
        assert client.metric("images_encoded_total") == encoded > 0
        assert client.metric("encoder_cache_bytes") > 0
        router = served.server.router
        chat = Chat((ChatMessage.model_validate(first[0]).to_message(),))
        prompt = served.submit(router.codec.encode(chat)).result(30)
        assert served.submit(router.cached_tokens(prompt)).result(30) >= length - 1
        assert served.submit(router.cached_tokens(prompt, "tenant")).result(30) == 0
        later, later_cached, _ = ask(follow_up)
        other, other_cached, other_length = ask(another)

        assert later_cached >= length - 8
        assert other_length == length
        assert other_cached < 8
        assert other != answer
        assert (cold(first), cold(follow_up), cold(another)) == (answer, later, other)


@pytest.mark.peers
def test_smolvlm_describes_shapes_as_it_does_under_transformers(tmp_path):
    real = resolve_model(REAL_VISION_MODEL).folder
    for path in real.iterdir():
        (tmp_path / path.name).symlink_to(path)
    # One tile for each image, in place of seventeen.
    settings = tmp_path / "preprocessor_config.json"
    text = settings.read_text().replace("2048", "512")
    settings.unlink()
    settings.write_text(text)

    circle, square = (Image.new("RGB", (400, 400), "white") for _ in range(2))
    ImageDraw.Draw(circle).ellipse((80, 80, 320, 320), "red")
    ImageDraw.Draw(square).rectangle((80, 80, 320, 320), "blue")
    cases = [
        (circle, "Describe the shape and its color.", "circle"),
        (square, "What color is the shape?", "blue"),
    ]
    engine = {"dtype": "float32", "cache_tokens": 1024}
    with serve_local(tmp_path, engine=engine) as served, RouterClient(served) as client:
        client.timeout = 300
        options = {"temperature": 0, "max_tokens": 16, "return_token_ids": True}
        replies = [client.chat([asking(image, text=text)], **options) for image, text, _ in cases]

    processor = Idefics3Processor.from_pretrained(tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    for (image, text, word), reply in zip(cases, replies, strict=True):
        content = [{"type": "image"}, {"type": "text", "text": text}]
        prompt = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor([image], prompt, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0].tolist()
        (choice,) = reply.json()["choices"]
        assert reply.json()["prompt_token_ids"] + choice["token_ids"] == expected
        assert word in choice["message"]["content"].lower()

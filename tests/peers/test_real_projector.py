"""SmolVLM's published weights, converted by llama.cpp, read an image as their source does."""

import asyncio

import pytest
from PIL import Image, ImageDraw

from instep_core.checkpoint.model_files import resolve_model
from instep_router.config import RouterConfig
from instep_router.frontends.http.completions.messages import ChatMessage
from instep_router.router import Router
from instep_router.types.request import Chat
from tests.support import llama_cpp
from tests.support.local import serve_local
from tests.support.pictures import asking
from tests.support.router_client import RouterClient
from tests.support.vision import REAL_VISION_MODEL

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]


async def encode(message, model, mmproj=None):
    router = Router(RouterConfig(model=model), resolve_model(model, mmproj=mmproj))
    try:
        return await router.codec.encode(Chat((ChatMessage.model_validate(message).to_message(),)))
    finally:
        await router.close()


def test_a_converted_smolvlm_gets_the_same_prompt_and_names_a_shape(tmp_path):
    llama_cpp.folder("LLAMA_CPP_SOURCE")
    source = resolve_model(REAL_VISION_MODEL).folder
    model, mmproj = str(tmp_path / "model.gguf"), str(tmp_path / "mmproj.gguf")
    llama_cpp.convert(
        [source, "--outtype", "q8_0", "--outfile", model],
        [source, "--outtype", "f16", "--outfile", mmproj, "--mmproj"],
    )
    # A strip makes five tiles, where a square would make seventeen.
    image = Image.new("RGB", (256, 48), "white")
    ImageDraw.Draw(image).ellipse((108, 4, 148, 44), "red")
    message = asking(image, text="What shape and colour is this?")

    prompt = asyncio.run(encode(message, model, mmproj))
    assert len(prompt.images) == 5
    assert prompt == asyncio.run(encode(message, str(source)))

    with (
        serve_local(model, engine={"mmproj": mmproj}, mmproj=mmproj) as served,
        RouterClient(served) as client,
    ):
        client.timeout = 600
        reply = client.chat([message], temperature=0, max_tokens=10).json()
    assert "red circle" in reply["choices"][0]["message"]["content"]

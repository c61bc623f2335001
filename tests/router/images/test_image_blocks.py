"""Images in Anthropic's content blocks."""

import base64

from tests.support.anthropic_api import MESSAGES
from tests.support.pictures import asking, image_part, noise, saved


def block(file):
    data = base64.b64encode(file).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def send(frontend, *messages):
    body = {"system": "", "messages": messages, "max_tokens": 1}
    return frontend.client.post(MESSAGES, json=body)


def assert_same_job(frontend, messages, chat):
    send(frontend, *messages).raise_for_status()
    ours, theirs = frontend.worker.jobs[-1], frontend.job_for(*chat)
    assert ours.images
    assert (ours.prompt, ours.images) == (theirs.prompt, theirs.images)


def test_an_image_may_be_larger_than_the_limit_on_text(frontend):
    file = saved(noise(1100, 1000), "BMP")
    assert len(block(file)["source"]["data"]) > 4 * 2**20
    content = [block(file), {"type": "text", "text": "What is this?"}]
    assert_same_job(frontend, [{"role": "user", "content": content}], [asking(file)])


def test_a_tool_may_return_an_image(frontend):
    file = saved(noise())
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(file)]}
    call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    assert_same_job(
        frontend,
        [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}],
        [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": [image_part(file)]},
        ],
    )


def test_a_broken_image_is_named_by_its_block(frontend):
    result = {"type": "tool_result", "tool_use_id": "a"}
    reply = send(frontend, {"role": "user", "content": [result, block(b"not a picture")]})
    assert reply.json()["error"]["message"].startswith("The image in messages[0].content[1] ")

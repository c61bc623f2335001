"""Images over both fronts, up to the job that a worker gets."""

import base64
import io
import threading

import grpc
import pytest
from PIL import ExifTags, Image

from instep_core.prefixes import prefix_hashes
from instep_proto.v1 import inference_pb2 as pb
from instep_router.prompts.images import loader
from tests.support.fake_worker import MODEL, wait_until
from tests.support.pictures import asking, image_part, noise, saved
from tests.support.router_client import CHAT


def over_grpc(*files):
    parts = [*({"image": file} for file in files), {"text": "What is this?"}]
    return pb.ChatRequest(messages=[{"role": "user", "parts": parts}], options={"max_tokens": 1})


def seen(job):
    return job.prompt, job.images


@pytest.fixture
def decodes(monkeypatch):
    """The name of the thread on which each file was decoded."""
    threads, decode = [], loader.decode

    def counted(data):
        threads.append(threading.current_thread().name)
        return decode(data)

    monkeypatch.setattr(loader, "decode", counted)
    return threads


def test_a_turned_jpeg_equals_its_upright_pixels(frontend):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    jpeg = saved(noise(90, 30), "JPEG", exif=exif)
    upright = Image.open(io.BytesIO(jpeg)).rotate(-90, expand=True)

    job = frontend.job_for(asking(jpeg))
    assert job.images[0].height > job.images[0].width
    assert seen(job) == seen(frontend.job_for(asking(upright)))


def test_a_large_image_passes_both_fronts_and_a_larger_message_neither(frontend):
    file = saved(noise(1500, 1400), "BMP")
    assert len(file) > 6 * 2**20
    by_http = frontend.job_for(asking(file))
    frontend.stub.Chat(over_grpc(file))
    assert frontend.worker.jobs[-1].id != by_http.id
    assert seen(frontend.worker.jobs[-1]) == seen(by_http)

    too_large = bytes(32 * 2**20)
    assert (
        frontend.stub.Chat.future(over_grpc(too_large)).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    )
    assert frontend.client.post(CHAT, content=too_large + b" ").status_code == 413
    assert frontend.stub.Chat(over_grpc(saved(noise()))).usage.completion_tokens == 1


def test_only_images_may_fill_a_large_request(frontend):
    reply = frontend.client.chat([asking(noise(), text="a" * 2**22)])
    assert reply.status_code == 413
    assert "apart from its images; the limit is 4194304" in reply.text

    nested = {"url": "data:" + "A" * 2**22, "more": [{"url": 'data:"'}, *[[]] * 2**16]}
    assert "arrays and objects; the limit" in frontend.client.post(CHAT, json=nested).text

    for request in (over_grpc(saved(noise())), pb.ChatRequest()):
        request.messages.add(role="user", content="a" * 2**22)
        assert "apart from its images" in frontend.stub.Chat.future(request).details()


def test_later_turns_decode_only_new_images_and_never_on_the_event_loop(frontend, decodes):
    turns = [asking(noise(seed=11)), {"role": "assistant", "content": "No"}, asking(noise(seed=12))]
    first, second = frontend.job_for(turns[0]), frontend.job_for(*turns)

    assert [name.startswith("instep-images") for name in decodes] == [True, True]
    assert second.images[0] == first.images[0]
    assert second.images[1].digest != first.images[0].digest


def test_kept_and_queued_pixels_are_bounded(frontend, folders, make_frontend, decodes):
    size = len(frontend.job_for(asking(noise())).images[0].pixels)
    decodes.clear()
    limits = {"prepared_image_bytes": 2 * size, "max_queued_image_bytes": size}
    with make_frontend(folders["gemma4"], **limits) as small:
        counts = []
        for seed in (0, 1, 0, 2, 0, 1):
            small.job_for(asking(noise(seed=seed)))
            counts.append(len(decodes))
        assert counts == [1, 2, 2, 3, 3, 4]

        small.worker.hold_after = 0
        with small.client.open_request(CHAT, messages=[asking(noise())]):
            wait_until(lambda: small.worker.live)
            assert "bytes of pixels" in small.client.chat([asking(noise())]).text
        wait_until(lambda: not small.worker.live)
        small.worker.hold_after = None
        small.job_for(asking(noise()))


def test_routing_tells_images_and_salts_apart(frontend):
    text = {"role": "system", "content": "Be brief. " * 12}
    one, other = (frontend.job_for(text, asking(noise(seed=seed))) for seed in (0, 1))
    names = set(prefix_hashes(one.prompt, one.images, ""))
    before = {(end, name) for end, name in names if end <= one.images[0].start}

    assert one.prompt == other.prompt
    assert set() < before < names
    assert names & set(prefix_hashes(other.prompt, other.images, "")) == before
    assert names.isdisjoint(prefix_hashes(one.prompt, one.images, "tenant"))


def test_data_urls_as_clients_write_them(frontend):
    file = saved(noise())
    plain = base64.b64encode(file).decode()
    expected = seen(frontend.job_for(asking(file)))
    for url in (
        "DATA:image/jpeg;BASE64," + plain,
        "data:;base64," + base64.encodebytes(file).decode().replace("\n", "\r\n"),
        "data:image/png;charset=utf-8;base64," + plain.replace("+", "%2B"),
        "data:image/png;base64," + base64.urlsafe_b64encode(file).decode().rstrip("="),
    ):
        assert seen(frontend.job_for(asking(url))) == expected
    for value in ({"url": image_part(file)["image_url"]["url"], "detail": "auto"}, url):
        message = asking(file)
        message["content"][0]["image_url"] = value
        assert seen(frontend.job_for(message)) == expected


def test_the_spelling_of_the_image_token_stays_text(frontend):
    job = frontend.job_for(asking(noise(), text="<|image|>"))
    (span,) = job.images
    assert job.prompt.count(job.prompt[span.start]) == span.length


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"", "has 0 bytes"),
        (b"<html>", "begin with b'<html>'"),
        (saved(noise())[:900], "damaged or cut off"),
        (saved(Image.new("1", (40000, 1))), "40000x1 pixels; the limit is"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png,abc", "expected data:image/png;base64"),
        ("picture.png", "expected a URL that begins with data:"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_named_with_its_fault(frontend, source, reason):
    error = frontend.refusal({"role": "system", "content": "Hi"}, asking(noise(), source))
    assert error["param"] == "messages[1].content[1]"
    assert "messages[1].content[1]" in error["message"]
    assert reason in error["message"]


def test_grpc_names_the_part(frontend):
    call = frontend.stub.Chat.future(over_grpc(saved(noise()), b"junk"))
    assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "The image in messages[0].parts[1] has 4 bytes" in call.details()

    for message, words in (
        ({"parts": [{}]}, "is empty"),
        ({"content": "a", "parts": [{}]}, "both"),
    ):
        assert words in frontend.stub.Chat.future(pb.ChatRequest(messages=[message])).details()


def test_too_many_images_are_refused_early(frontend, decodes):
    assert "33 images; the limit is 32" in frontend.refusal(asking(*[b"junk"] * 33))["message"]
    assert decodes == []
    error = frontend.refusal(asking(*[noise(70, 1)] * 31, b"never read"))
    assert error["code"] == "context_length_exceeded"


def test_a_text_model_refuses_an_image(make_frontend):
    with make_frontend(MODEL) as frontend:
        error = frontend.refusal(asking(noise()))
    assert error["param"] == "messages[0].content[0]"
    assert "reads only text" in error["message"]


def test_an_image_that_the_template_drops_is_refused(folders, make_frontend, tmp_path):
    for path in folders["gemma4"].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes().replace(b"'<|image|>' if", b"'' if"))
    with make_frontend(tmp_path) as frontend:
        assert "does not support images" in frontend.refusal(asking(noise()))["message"]


def test_pixels_of_requests_still_being_read_are_bounded(folders, make_frontend, monkeypatch):
    entered, release, decode = threading.Event(), threading.Event(), loader.decode
    slow = saved(noise(seed=1))

    def held(data):
        if data == slow:
            entered.set()
            release.wait(30)
        return decode(data)

    monkeypatch.setattr(loader, "decode", held)
    with make_frontend(folders["gemma4"], max_queued_image_bytes=1) as small:
        first = small.stub.Chat.future(over_grpc(slow))
        assert entered.wait(30)
        refused = small.client.chat([asking(noise())])
        release.set()
        assert (refused.status_code, "being read" in refused.text) == (429, True)
        assert first.code() == grpc.StatusCode.OK

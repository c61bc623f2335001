import grpc
import pytest
from google.rpc import error_details_pb2
from grpc import StatusCode
from grpc_status import rpc_status

from instep_core.errors import EngineError
from instep_proto.v1 import inference_pb2 as pb
from instep_router.config import MAX_MESSAGES
from tests.support.fake_worker import wait_until

HI = {"role": "user", "content": "Hi"}
FIELD_999 = b"\xb8\x3e\x01"


def refusal(call, request):
    """The status of a call that must fail, and its details by the name of their type."""
    with pytest.raises(grpc.RpcError) as caught:
        list(call(request))
    details = {}
    for packed in rpc_status.from_call(caught.value).details:
        name = packed.TypeName().removeprefix("google.rpc.")
        details[name] = getattr(error_details_pb2, name).FromString(packed.value)
    return caught.value.code(), caught.value.details(), details


def blamed(details):
    [violation] = details["BadRequest"].field_violations
    return violation.field


@pytest.mark.parametrize("call", ["Generate", "StreamGenerate"])
@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": "Hi", "prompt_token_ids": [5]}, "prompt_token_ids"),
        ({"prompt_token_ids": [49152]}, "prompt_token_ids"),
        ({"prompt_token_ids": [-1]}, "prompt_token_ids"),
        ({"prompt_token_ids": [5] * 513}, "prompt_token_ids"),
        ({"prompt": "Hi", "options": {"temperature": float("nan")}}, "options.temperature"),
        ({"prompt": "Hi", "options": {"top_p": 1.5}}, "options.top_p"),
        ({"prompt": "Hi", "options": {"n": 0}}, "options.n"),
        ({"prompt": "Hi", "options": {"logit_bias": {99999: 1}}}, "options.logit_bias"),
    ],
)
def test_bad_input_names_its_field(frontend, call, fields, field):
    request = getattr(pb, f"{call}Request")(**fields)
    code, _, details = refusal(getattr(frontend.stub, call), request)

    assert code == StatusCode.INVALID_ARGUMENT
    assert blamed(details).split("[")[0] == field
    assert set(details) == {"ErrorInfo", "BadRequest"}
    assert not frontend.worker.jobs


def test_a_misspelt_role_gets_a_suggestion(frontend):
    request = pb.ChatRequest(messages=[HI, {"role": "assisstent", "content": "Hello"}])
    code, message, details = refusal(frontend.stub.Chat, request)
    assert code == StatusCode.INVALID_ARGUMENT
    assert "assistant" in message
    assert blamed(details).startswith("messages")


def test_too_many_messages_are_refused_with_the_limit(frontend):
    request = pb.ChatRequest(messages=[HI] * (MAX_MESSAGES + 1))
    code, message, details = refusal(frontend.stub.Chat, request)
    assert (code, blamed(details)) == (StatusCode.INVALID_ARGUMENT, "messages")
    assert str(MAX_MESSAGES) in message


@pytest.mark.parametrize("name", ["gpt-4", "🙂\n" * 50_000], ids=["short", "long"])
def test_an_unknown_model_is_not_found(frontend, name):
    code, _, details = refusal(frontend.stub.Chat, pb.ChatRequest(model=name, messages=[HI]))
    assert code == StatusCode.NOT_FOUND
    assert (details["ErrorInfo"].reason, details["ErrorInfo"].domain) == (
        "MODEL_NOT_FOUND",
        "instep",
    )


@pytest.mark.parametrize("call", ["Chat", "StreamChat"])
@pytest.mark.parametrize("place", ["the request", "options", "messages[1]"])
def test_a_field_from_a_newer_client_is_refused(frontend, call, place):
    request = getattr(pb, f"{call}Request")(messages=[HI, HI], options={"logit_bias": {5: 1}})
    holders = {"options": request.options, "messages[1]": request.messages[1]}
    holders.get(place, request).MergeFromString(FIELD_999)

    code, message, _ = refusal(getattr(frontend.stub, call), request)
    assert code == StatusCode.INVALID_ARGUMENT
    assert f"field 999 of {place}" in message
    assert not frontend.worker.jobs


@pytest.mark.parametrize("data", [b"\xff\xff\xff", b"\x12\x02\xc3\x28"], ids=["cut", "not UTF-8"])
def test_bytes_that_are_no_request_are_refused(frontend, data):
    call = frontend.channel.unary_unary("/instep.v1.InferenceService/Generate")
    code, message, _ = refusal(call, data)
    assert code == StatusCode.INVALID_ARGUMENT
    assert "protobuf" in message


def test_a_failure_in_mid_stream_is_the_status(frontend):
    frontend.worker.hold_after = 1
    stream = frontend.stub.StreamGenerate(pb.StreamGenerateRequest(prompt="Hi"))
    assert next(stream).choices[0].token_ids == [100]
    frontend.worker.error = EngineError("The step failed.")

    code, message, details = refusal(lambda _: stream, None)
    assert (code, message, set(details)) == (StatusCode.INTERNAL, "The step failed.", {"ErrorInfo"})


def test_only_passing_conditions_invite_a_retry(empty_front):
    frontend = empty_front(max_jobs_per_worker=1)
    request = pb.GenerateRequest(prompt="Hi")
    code, _, details = refusal(frontend.stub.Generate, request)
    assert code == StatusCode.UNAVAILABLE
    assert details["RetryInfo"].retry_delay.ToMilliseconds() > 0

    frontend.worker.hold_after = 0
    frontend.served.attach("w0", frontend.worker)
    held = frontend.stub.Generate.future(request)
    wait_until(lambda: frontend.worker.jobs)
    code, _, details = refusal(frontend.stub.Generate, request)
    held.cancel()
    assert code == StatusCode.RESOURCE_EXHAUSTED
    assert details["RetryInfo"].retry_delay.ToMilliseconds() > 0

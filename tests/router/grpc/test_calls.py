import dataclasses

import pytest

from instep_core.sampling import SAMPLING_OPTIONS
from instep_proto.v1 import cluster_pb2, generation_pb2
from instep_proto.v1 import inference_pb2 as pb
from instep_proto.v1.cluster_pb2_grpc import ClusterServiceStub
from instep_router.types.request import RequestOptions
from tests.support.fake_worker import END_TOKEN, MODEL, fake_score

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Café 🙂"}]
# None of these fractions fits a 32-bit float.
EVERY_OPTION = {
    "cache_salt": "tenant",
    "priority": -3,
    "max_tokens": 5,
    "temperature": 0.7,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.05,
    "presence_penalty": 0.1,
    "frequency_penalty": -0.2,
    "repetition_penalty": 1.1,
    "logit_bias": {900: 0.3, 7: -1.7, 4000: 2.1, 55: 9.9},
    "seed": -(2**62) - 1,
    "n": 2,
    "stop": ["never said"],
    "stop_token_ids": [9, 10],
    "ignore_eos": True,
    "logprobs": 3,
    "echo": True,
    "prompt_logprobs": 1,
    "min_tokens": 2,
    "thinking_budget": 4,
    "bad_words": ["never said"],
    "add_special_tokens": False,
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
}
ZEROS = {"max_tokens": 0, "temperature": 0, "top_k": 0, "seed": 0, "logprobs": 0, "echo": True}


def take_jobs(worker):
    jobs, worker.jobs = worker.jobs, []
    assert jobs
    return [dataclasses.replace(job, id="", request_id="") for job in jobs]


def test_the_protocol_has_every_option_of_the_router():
    names = {field.name for field in dataclasses.fields(RequestOptions)}
    names = names - {"sampling", "field_names", "fit_max_tokens"} | set(SAMPLING_OPTIONS)
    assert set(generation_pb2.Options.DESCRIPTOR.fields_by_name) == names
    # HTTP spells a structure in other ways, and a fingerprint depends on the worker.
    assert names == {*EVERY_OPTION, "structure", "system_fingerprint"}


@pytest.mark.parametrize(
    ("whole", "streamed"),
    [
        (pb.ChatRequest, pb.StreamChatRequest),
        (pb.GenerateRequest, pb.StreamGenerateRequest),
        (pb.ChatResponse, pb.StreamChatResponse),
        (pb.GenerateResponse, pb.StreamGenerateResponse),
    ],
)
def test_streamed_and_whole_calls_have_the_same_fields(whole, streamed):
    def fields(message):
        return [(f.name, f.number, f.type, f.has_presence) for f in message.DESCRIPTOR.fields]

    shared = [field for field in fields(streamed) if field[0] not in ("resume", "prompt_digest")]
    assert fields(whole) == shared


@pytest.mark.parametrize("options", [EVERY_OPTION, ZEROS, {"seed": 1, "max_tokens": 3}])
@pytest.mark.parametrize("prompt", ["Once <|im_end|> upon", [5, 6, 7]])
def test_generate_makes_the_same_jobs_and_answer_as_http(frontend, prompt, options):
    over_http = frontend.post("/v1/completions", {"prompt": prompt, **options})
    expected = take_jobs(frontend.worker)

    field = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    reply = frontend.stub.Generate(pb.GenerateRequest(**{field: prompt}, options=options))

    assert take_jobs(frontend.worker) == expected
    texts = [choice.prompt.text + choice.text for choice in reply.choices]
    assert texts == [choice["text"] for choice in over_http["choices"]]
    assert reply.usage.total_tokens == over_http["usage"]["total_tokens"]
    assert reply.seed == over_http["seed"] == options["seed"]


def test_chat_makes_the_same_jobs_and_answer_as_http(frontend):
    options = {k: v for k, v in EVERY_OPTION.items() if k not in ("logprobs", "echo")}
    over_http = frontend.post("/v1/chat/completions", {"messages": MESSAGES, **options})
    expected = take_jobs(frontend.worker)

    reply = frontend.stub.Chat(pb.ChatRequest(messages=MESSAGES, options=options))

    assert take_jobs(frontend.worker) == expected
    assert [c.text for c in reply.choices] == [
        c["message"]["content"] for c in over_http["choices"]
    ]


def test_a_reply_says_how_to_repeat_it_and_what_it_cost(frontend):
    frontend.worker.script = (100, 101, END_TOKEN)
    frontend.worker.cached_tokens = 2
    reply = frontend.stub.Generate(pb.GenerateRequest(prompt_token_ids=[5, 6, 7]))

    assert reply.seed == frontend.worker.jobs[0].sampling.seed
    assert (reply.model, reply.system_fingerprint) == (MODEL, frontend.served.fingerprint())
    assert reply.usage == generation_pb2.Usage(
        prompt_tokens=3, completion_tokens=3, total_tokens=6, cached_tokens=2
    )
    [choice] = reply.choices
    assert choice.token_ids == [100, 101, END_TOKEN]
    assert choice.finish_reason == generation_pb2.FINISH_REASON_STOP
    assert not choice.logprobs
    assert not choice.HasField("prompt")


@pytest.mark.parametrize("length", [1, 3, 300])
def test_log_probabilities_keep_every_bit(frontend, length):
    prompt = list(range(500, 500 + length))
    options = {"max_tokens": 2, "logprobs": 2, "echo": True}
    [choice] = frontend.stub.Generate(
        pb.GenerateRequest(prompt_token_ids=prompt, options=options)
    ).choices

    first, *scored = entries = [*choice.prompt.logprobs, *choice.logprobs]
    assert [entry.token_id for entry in entries] == [*prompt, 100, 101]
    assert b"".join(e.token_bytes for e in choice.prompt.logprobs).decode() == choice.prompt.text
    assert not first.HasField("logprob")
    for entry in scored:
        score = fake_score(entry.token_id, 2)
        assert entry.logprob == score.logprob
        assert tuple((a.token_id, a.logprob) for a in entry.alternatives) == score.alternatives


@pytest.mark.parametrize(
    ("call", "prompt"), [("Chat", {"messages": MESSAGES}), ("Generate", {"prompt": "Hi"})]
)
def test_a_stream_adds_up_to_the_whole_reply(frontend, call, prompt):
    frontend.worker.script = frontend.stub.Tokenize(pb.TokenizeRequest(prompt="café 🙂 red")).tokens
    frontend.worker.step_seconds = 0.01
    fields = prompt | {"options": EVERY_OPTION | {"max_tokens": 12}}
    whole = getattr(frontend.stub, call)(getattr(pb, f"{call}Request")(**fields))
    stream = getattr(frontend.stub, f"Stream{call}")(getattr(pb, f"Stream{call}Request")(**fields))
    *pieces, last = messages = list(stream)

    choices = [generation_pb2.Choice(), generation_pb2.Choice()]
    for part in (part for piece in pieces for part in piece.choices):
        text = choices[part.index].text + part.text
        choices[part.index].MergeFrom(part)
        choices[part.index].text = text
    assert len(pieces) > 1
    assert choices == list(whole.choices)
    assert choices[1].text.startswith("café 🙂 red")
    assert choices[1].finish_reason == generation_pb2.FINISH_REASON_LENGTH
    assert (last.usage, list(last.choices)) == (whole.usage, [])
    assert not any(piece.HasField("usage") for piece in pieces)
    assert {(m.seed, m.system_fingerprint) for m in messages} == {
        (whole.seed, frontend.served.fingerprint())
    }


def test_tokenize_gives_what_chat_reads(frontend):
    frontend.stub.Chat(pb.ChatRequest(messages=MESSAGES, options={"max_tokens": 1}))
    opened = frontend.stub.Tokenize(pb.TokenizeRequest(messages=MESSAGES)).tokens
    closed = frontend.stub.Tokenize(
        pb.TokenizeRequest(messages=MESSAGES, add_generation_prompt=False)
    ).tokens

    assert tuple(opened) == frontend.worker.jobs[0].prompt
    opening = frontend.stub.Detokenize(pb.DetokenizeRequest(tokens=opened[len(closed) :]))
    assert opening.text == "<|im_start|>assistant\n"


@pytest.mark.parametrize(("skip", "text"), [(None, "Café<|im_end|>"), (True, "Café")])
def test_detokenize_undoes_tokenize(frontend, skip, text):
    tokens = frontend.stub.Tokenize(pb.TokenizeRequest(prompt="Café<|im_end|>")).tokens
    request = pb.DetokenizeRequest(tokens=tokens, skip_special_tokens=skip)
    assert frontend.stub.Detokenize(request).text == text


def test_models_and_workers_are_listed(frontend):
    frontend.served.call(frontend.served.server.router.pool.expect, "w1")
    [model] = frontend.stub.ListModels(pb.ListModelsRequest()).models
    cluster = ClusterServiceStub(frontend.channel).GetCluster(cluster_pb2.GetClusterRequest())
    frontend.served.call(frontend.served.server.router.pool.detach, "w1")

    assert (model.id, model.max_context, model.system_fingerprint) == (
        MODEL,
        512,
        frontend.served.fingerprint(),
    )
    ready, starting = sorted(cluster.workers, key=lambda worker: worker.id)
    assert (ready.id, ready.state, ready.pid) == ("w0", cluster_pb2.WORKER_STATE_READY, 4242)
    assert starting.state == cluster_pb2.WORKER_STATE_STARTING
    assert not starting.HasField("pid")

import pytest
from transformers import GenerationConfig

import instep
from instep_core.errors import ConfigError, InvalidRequestError
from instep_core.sampling import SAMPLING_OPTIONS
from instep_kernels.sampling import SampleRequest
from instep_proto.v1 import generation_pb2
from instep_router.frontends.grpc.requests import read_options
from instep_router.frontends.http.completions.schemas import CompletionBody
from instep_router.frontends.http.llama.schemas import LlamaBody
from instep_router.requests.sampling import model_defaults, resolve_sampling
from instep_router.types.request import RequestOptions

TUNED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1}


def resolve(generation_config, logit_bias=None, **sampling):
    given = RequestOptions(sampling=sampling, logit_bias=logit_bias or {})
    return resolve_sampling(given, model_defaults(generation_config, frozenset()), 100)


def test_defaults_come_from_the_model():
    sampling = resolve(TUNED)
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (0.7, 20, 1.1)
    assert resolve({}).temperature == 1


def test_a_model_that_does_not_sample_is_greedy_unless_asked():
    assert resolve(TUNED | {"do_sample": False}).temperature == 0
    assert resolve(TUNED | {"do_sample": False}, temperature=0.5).temperature == 0.5


@pytest.mark.parametrize("off", [0, -1])
def test_zero_overrides_a_default(off):
    sampling = resolve(TUNED, temperature=0, top_k=off)
    assert (sampling.temperature, sampling.top_k) == (0, 0)


def test_a_temperature_that_would_overflow_is_greedy():
    assert resolve({}, temperature=1e-40).temperature == 0


@pytest.mark.parametrize("value", [-1, "hot"])
def test_a_damaged_generation_config_is_refused_at_start(value):
    with pytest.raises(ConfigError, match="generation_config"):
        model_defaults({"temperature": value}, frozenset())


def test_a_request_adds_to_the_biases_of_the_model():
    model = {"suppress_tokens": [3, 100], "sequence_bias": [[[4], 1.5]], "bad_words_ids": [[5]]}
    biases = dict(resolve(model, logit_bias={3: 100, 4: 1, 6: -2}).logit_bias)
    assert biases == {3: -1e30, 4: 2.5, 5: -1e30, 6: -2}


def test_an_end_token_is_never_a_bad_word():
    assert model_defaults({"bad_words_ids": [[2]]}, frozenset({2})).logit_bias == ()


@pytest.mark.parametrize(
    "setting",
    [
        {"no_repeat_ngram_size": 3},
        {"num_beams": 4},
        {"typical_p": 0.9},
        {"min_new_tokens": 5},
        {"stop_strings": ["User:"]},
        {"bad_words_ids": [[1, 2]]},
        {"bad_words_ids": [1]},
        {"suppress_tokens": ["a"]},
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        model_defaults(TUNED | setting, frozenset())


def test_the_defaults_that_older_saves_spell_out_are_accepted():
    spelled_out = GenerationConfig._get_default_generation_params()
    for do_sample in (False, True):
        assert resolve(spelled_out | {"do_sample": do_sample}).top_k == 50


@pytest.mark.parametrize("name", SAMPLING_OPTIONS)
def test_a_declared_option_reaches_the_proto_the_python_api_and_the_kernels(name):
    kind, _ = SAMPLING_OPTIONS[name]
    assert read_options(generation_pb2.Options(**{name: 1})).sampling == {name: 1}
    assert instep.Options.__annotations__[name] == kind | None
    assert SampleRequest.__annotations__[name] is kind


@pytest.mark.parametrize("name", SAMPLING_OPTIONS)
def test_a_declared_option_is_read_over_http_and_refused_as_the_caller_spelled_it(name):
    too_high = SAMPLING_OPTIONS[name][1].high + 1
    llama_name = LlamaBody.usual_names.get(name, name)
    for spelling, options in (
        (name, CompletionBody(prompt="Hi", **{name: too_high}).to_request().options),
        (llama_name, LlamaBody(**{llama_name: too_high}).options()),
    ):
        with pytest.raises(InvalidRequestError, match=f"^{spelling} is ") as refusal:
            resolve_sampling(options, model_defaults({}, frozenset()), 100)
        assert refusal.value.field == spelling

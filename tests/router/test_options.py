import pytest

from instep_core.errors import ConfigError
from instep_router.options import model_defaults, resolve_sampling
from instep_router.request import Options

TUNED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1}


def resolve(generation_config, **options):
    return resolve_sampling(Options(**options), model_defaults(generation_config, frozenset()), 100)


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

import pickle

import pytest

from instep_core.logprobs import PackedLogprobs
from instep_core.messages import Logprob, Started
from tests.support.fake_worker import fake_score


@pytest.mark.parametrize("alternatives", [0, 1, 20])
def test_packed_scores_read_like_a_tuple(alternatives):
    plain = tuple(fake_score(token, alternatives) for token in range(7))
    packed = pickle.loads(pickle.dumps(Started(0, 0.0, PackedLogprobs(plain)))).prompt_scores
    assert tuple(packed) == plain
    assert (len(packed), packed[2], packed[-1], packed[3:]) == (7, plain[2], plain[-1], plain[3:])
    with pytest.raises(IndexError):
        packed[7]


def test_another_number_of_alternatives_is_refused():
    with pytest.raises(ValueError, match="has 0 alternatives, not 1"):
        PackedLogprobs([fake_score(5, 1), Logprob(-1.0)])

"""The counts of large models' steps hold with the real Triton, as they do with its stub."""

from tests.support.plans import assert_llama_counts


def test_the_steps_of_llama_70b_on_eight_h100s_and_of_the_8b_on_one():
    assert_llama_counts()

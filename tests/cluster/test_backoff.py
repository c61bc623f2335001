from instep_cluster.supervision.backoff import STEADY_SECONDS, Backoff


def test_deaths_in_quick_succession_wait_longer_up_to_a_limit():
    backoff = Backoff()
    assert [backoff.after_death(lifetime=1) for _ in range(8)] == [0, 1, 2, 4, 8, 16, 30, 30]


def test_a_steady_life_starts_the_count_again():
    backoff = Backoff()
    for _ in range(5):
        backoff.after_death(lifetime=1)
    assert backoff.after_death(lifetime=STEADY_SECONDS) == 0
    assert backoff.after_death(lifetime=1) == 1

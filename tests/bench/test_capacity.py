from types import SimpleNamespace

import pytest

from headway.bench.trial import Search


def search_for(capacity, max_trials=12, precision=0.1):
    search = Search(first_rate=1, min_rate=0.1, precision=precision, max_trials=max_trials)
    while (rate := search.next_rate()) is not None:
        search.trials.append(SimpleNamespace(rate=rate, passed=rate <= capacity))
    return search


@pytest.mark.parametrize("precision", [0.02, 0.1])
@pytest.mark.parametrize("capacity", [0.11, 0.3, 1, 1.9, 30])
def test_search_brackets_the_capacity_to_the_precision(capacity, precision):
    search = search_for(capacity, precision=precision)
    assert search.is_precise
    assert search.best.rate <= capacity < search.lowest_failed_rate <= search.best.rate * (1 + precision)


def test_search_that_never_fails_ends_at_the_trial_limit():
    search = search_for(1000, max_trials=4)
    assert [trial.rate for trial in search.trials] == [1, 2, 4, 8]
    assert not search.is_precise


def test_search_that_never_passes_ends_at_the_lowest_rate():
    search = search_for(0)
    assert [trial.rate for trial in search.trials] == [1, 0.5, 0.25, 0.125, 0.1]
    assert search.best is None

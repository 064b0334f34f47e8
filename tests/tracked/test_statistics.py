"""The statistics, by simulation."""

import numpy as np
import pytest
from scipy import stats

from keras_optim.studies import statistics

pytestmark = pytest.mark.once

REPEATS = 2000
#: True mean losses over seven rates: one clear best, two tied, and no best at all.
CURVES = {
    "peaked": 2.0 * (np.arange(7) - 3) ** 2,
    "tied": (np.arange(7) - 2.5) ** 2,
    "flat": np.zeros(7),
}


def simulate(random, curve, seeds, arms, shift=0.0):
    """Choices of arms that share a large effect of the seed. The last one is worse by `shift`."""
    losses = curve[:, None] + 5 * random.normal(size=seeds) + random.normal(size=(arms, 7, seeds))
    losses[-1] += shift
    return list(map(statistics.choose, losses))


def claims_a_difference(choices):
    gaps = (statistics.difference(each, choices[0], len(choices) - 1) for each in choices[1:])
    return any(statistics.is_detectable(gap, 1.0) for gap in gaps)


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(("seeds", "arms"), [(3, 2), (3, 4), (10, 2), (2, 2)])
def test_false_positives_are_near_the_nominal_rate(curve, seeds, arms):
    random = np.random.default_rng(0)
    rate = np.mean(
        [claims_a_difference(simulate(random, CURVES[curve], seeds, arms)) for _ in range(REPEATS)]
    )
    print(f"false positives: {rate:.1%}")
    assert 0.01 < rate < 0.065


def test_a_real_difference_is_found_despite_the_seeds_effect():
    random = np.random.default_rng(0)
    found = [claims_a_difference(simulate(random, CURVES["peaked"], 5, 2, 4.0)) for _ in range(200)]
    assert np.mean(found) > 0.85


def test_choosing_does_not_flatter_the_loss():
    losses = np.random.default_rng(0).normal(size=(REPEATS, 7, 3))
    assert losses.mean(axis=2).min(axis=1).mean() < -0.7
    assert abs(np.mean([statistics.choose(each).scores for each in losses])) < 0.05


def test_the_interval_is_scipys_paired_one():
    first, second = np.random.default_rng(0).normal(size=(2, 1, 6))
    gap = statistics.difference(statistics.choose(first), statistics.choose(second), 1)
    assert gap[1:] == pytest.approx(stats.ttest_rel(first[0], second[0]).confidence_interval())


def test_a_rate_with_one_diverged_seed_is_never_chosen():
    choice = statistics.choose(np.array([[2.0, 3.0], [0.1, np.nan]]))
    assert (choice.best, list(choice.scores)) == (0, [2, 3])
    assert statistics.choose(np.full((2, 2), np.nan)) is None


def test_the_working_range_is_unbroken():
    losses = np.array([[1.0], [9.0], [1.4], [1.0], [1.5], [np.nan], [1.0]])
    assert statistics.working_range(losses, best=3, start=11.0) == (2, 4)

"""The search and the verdict, by simulation. `pytest -s` prints the figures."""

import functools
import os

import numpy as np
import pytest
from scipy import stats

from keras_optim.studies.analysis import statistics
from keras_optim.studies.plan import search, tuning
from keras_optim.studies.plan.design import LOOKS, Candidate

pytestmark = pytest.mark.once

REPEATS = int(os.environ.get("SIMULATED_STUDIES", 400))
#: The loss against the logarithm of the rate, lowest near 0, and the noise of one run.
WORLDS = {
    "smooth": (lambda x: x * x, 0.001),
    "lopsided": (lambda x: np.exp(-x) + np.exp(2 * x) / 2 - 1.5, 0.003),
    "cliff": (lambda x: np.exp(-x) - 1 if x < 0 else np.nan, 0.01),
    "rough": (lambda x: x * x, 0.1),
    "noisy": (lambda x: x * x, 1.0),
    "level": (lambda x: 0.1 * x * x, 1.0),
}


def pair_of_arms(random, world, factor):
    """An optimizer and its copy in other units. Each seed shifts both its loss and its optimum."""
    curve, noise = WORLDS[world]
    best = 10 ** random.uniform(-0.5, 0.5)
    level, optimum = random.normal(0, [[0.3], [0.03]], (2, 20))

    def arm(units):
        @functools.cache
        def loss(rate, seed, setting=0):
            x = np.log(rate * units / best) + optimum[seed]
            return curve(x) + level[seed] + noise * random.normal()

        return loss

    return arm(1), arm(factor), lambda rate: curve(np.log(rate / best))


def advance(progress, loss, requests):
    for request in requests:
        for candidate, seeds in request.items():
            seeds = max(seeds, len(progress.scores.get(candidate, ())))
            progress.scores[candidate] = np.array(
                [loss(candidate.rate, seed, candidate.setting) for seed in range(seeds)]
            )
            progress.learned.add(candidate)
    return progress.scores


def follow(loss, make_search):
    return advance(progress := search.SearchState(), loss, make_search(progress))


def searched(loss, seeds, start):
    return follow(loss, lambda progress: search.adaptive(progress, 1, seeds, start))


def on_grid(loss, seeds, centre):
    rates = [centre * each for each in (0.03, 0.1, 0.3, 1, 3, 10, 30)]
    return follow(loss, lambda progress: search.listed(progress, 1, seeds, rates, 0))


def interval(scores, allows_for_tuning=True, error_rate=statistics.ERROR_RATE):
    arm, reference = (tuning.choose(each) for each in scores)
    allowances = (arm.shortfall, reference.shortfall), arm.optimism - reference.optimism
    gap = statistics.PairedDifference(
        arm.scores - reference.scores, error_rate, *allowances * allows_for_tuning
    )
    return gap.interval()[1:]


def plain_interval(grids):
    """Student's, where each seed is scored at the rate that was best for the next one."""

    def held_out(scores):
        table = np.array([each for each in scores.values() if np.isfinite(each).all()])
        return table[np.roll(table.argmin(axis=0), -1), np.arange(table.shape[1])]

    return statistics.PairedDifference(held_out(grids[0]) - held_out(grids[1])).interval()[1:]


def runs_in(scores):
    return sum(len(each) for arm in scores for each in arm.values())


@functools.cache
def simulate(world, seeds):
    """The search beside a grid of seven rates, whose interval is Student's alone."""
    random, rows = np.random.default_rng(0), []
    for repeat in range(REPEATS):
        factor, decade = [(1.3, 1), (1.7, 1), (1000, 1e-3)][repeat % 3]
        first, copy, truth = pair_of_arms(random, world, factor)
        starts = 10.0 ** random.integers(-1, 1, 2) * [1, decade]
        ours = [searched(first, seeds, starts[0]), searched(copy, seeds, starts[1])]
        grid = [on_grid(first, seeds, 1), on_grid(copy, seeds, decade)]
        rows.append(
            {
                "search": interval(ours),
                "listed": interval(grid),
                "plain grid": plain_interval(grid),
                "regrets": [truth(tuning.choose(each[0]).best.rate) for each in (ours, grid)],
                "cost": sum(map(len, ours[0].values())) / (7 * seeds),
            }
        )
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def called_different(intervals):
    return np.mean((intervals[:, 0] > 0) | (intervals[:, 1] < 0))


every_world = pytest.mark.parametrize("world", WORLDS)
few_and_many = pytest.mark.parametrize("seeds", [3, 20])


@every_world
@few_and_many
def test_a_copy_in_other_units_is_seldom_called_different(world, seeds):
    shares = {
        way: called_different(simulate(world, seeds)[way])
        for way in ("search", "listed", "plain grid")
    }
    print(world, seeds, *(f"{way} {share:.1%}" for way, share in shares.items()))
    # With a true rate of 5%, 400 studies exceed 7.5% one time in a hundred.
    assert max(shares["search"], shares["listed"]) <= 0.075


def test_a_grid_without_the_allowance_is_caught():
    assert called_different(simulate("smooth", 3)["plain grid"]) > 0.3


@every_world
@few_and_many
def test_a_true_difference_is_found_as_often_as_on_a_grid(world, seeds):
    """It shifts both ends of an interval. This one the grid finds four times in five."""
    ours, grid = (simulate(world, seeds)[way] * [-1, 1] for way in ("search", "plain grid"))
    power = np.mean(ours < np.quantile(grid, 0.8))
    print(world, seeds, f"power {power:.2f}")
    assert power > 0.76  # The grid's own share is known to within about 0.03.


@every_world
@few_and_many
def test_the_search_takes_half_the_runs_of_the_grid(world, seeds):
    assert simulate(world, seeds)["cost"].mean() <= 0.5


hidden_by_noise = pytest.mark.xfail(strict=True, reason="Twice the runs choose a little better.")


@pytest.mark.parametrize(
    "world", [pytest.param(w, marks=[hidden_by_noise] * (w == "level")) for w in WORLDS]
)
@few_and_many
def test_the_search_finds_as_good_a_rate_as_the_grid(world, seeds):
    results = simulate(world, seeds)
    ours, grid = np.nanmean(results["regrets"], axis=0)
    print(world, seeds, f"regret {ours:.3f} against {grid:.3f}, cost {results['cost'].mean():.2f}")
    assert ours < grid + 0.03 * WORLDS[world][1]  # The simulation's own error.


@functools.cache
def simulate_adding_seeds(world):
    """Each study's intervals and runs at every look, and those of the same with ten fixed seeds."""
    random, rows = np.random.default_rng(1), []
    for repeat in range(REPEATS):
        factor, decade = [(1.3, 1), (1.7, 1), (1000, 1e-3)][repeat % 3]
        *losses, _ = pair_of_arms(random, world, factor)
        starts = 10.0 ** random.integers(-1, 1, 2) * [1, decade]
        fixed = [searched(loss, 10, start) for loss, start in zip(losses, starts, strict=True)]
        scores = [searched(loss, 3, start) for loss, start in zip(losses, starts, strict=True)]
        looks = []
        for seeds in LOOKS:
            for loss, own in zip(losses, scores, strict=True):
                progress = search.SearchState(own)
                advance(
                    progress, loss, search.add_seeds(progress, seeds, True) if seeds > 3 else ()
                )
            rate = statistics.error_rate_at(seeds, adds_seeds=True)
            looks.append([*interval(scores, error_rate=rate), runs_in(scores)])
        rows.append([*looks, [*interval(fixed), runs_in(fixed)]])
    return np.array(rows)[:, :-1], np.array(rows)[:, -1]


def settled(looks, difference):
    """The share of studies that find the difference at some look, and their mean number of runs."""
    is_found = (looks[..., 0] + difference > 0) | (looks[..., 1] + difference < 0)
    last = np.where(is_found.any(axis=1), is_found.argmax(axis=1), -1)
    return is_found.any(axis=1).mean(), looks[np.arange(len(looks)), last, 2].mean()


@every_world
def test_looking_again_and_again_does_not_raise_the_error_rate(world):
    looks, fixed = simulate_adding_seeds(world)
    share, _ = settled(looks, 0.0)
    print(world, f"called different {share:.1%}, and with ten seeds {called_different(fixed):.1%}")
    assert share <= 0.075


def test_looks_that_each_allow_for_5_percent_are_caught():
    differences = np.random.default_rng(0).normal(size=(4000, 10))

    def share(error_rate):
        ends = [
            [statistics.PairedDifference(d[:n], error_rate(n)).interval() for n in LOOKS]
            for d in differences
        ]
        return np.mean([any(e.low > 0 or e.high < 0 for e in looks) for looks in ends])

    assert share(lambda seeds: statistics.error_rate_at(seeds, True)) < 0.056
    assert share(lambda _: statistics.ERROR_RATE) > 0.1


def power_and_runs(world):
    """For the difference that ten fixed seeds find four times in five."""
    looks, fixed = simulate_adding_seeds(world)
    power, runs = settled(looks, np.quantile(-fixed[:, 0], 0.8))
    return power, runs / fixed[:, 2].mean()


@every_world
def test_adding_seeds_takes_fewer_runs_than_ten_fixed_seeds(world):
    power, runs = power_and_runs(world)
    print(world, f"power {power:.2f}, runs {runs:.2f}")
    assert runs < 0.8


few_studies = pytest.mark.xfail(
    REPEATS == 400, strict=True, reason="These 400 studies fall just short. 2,000 give 78%."
)


@pytest.mark.parametrize(
    "world", [pytest.param(w, marks=[few_studies] * (w == "rough")) for w in WORLDS]
)
def test_adding_seeds_finds_what_ten_fixed_seeds_find(world):
    assert power_and_runs(world)[0] > 0.76  # The fixed seeds' share is known to within about 0.03.


def test_an_arm_with_many_idle_settings_is_seldom_called_better():
    random, intervals = np.random.default_rng(2), []
    for _ in range(REPEATS):
        tuned, plain, _ = pair_of_arms(random, "level", 1.0)
        many = follow(tuned, lambda progress: search.listed(progress, 12, 10, [1.0], 0))
        one = follow(plain, lambda progress: search.listed(progress, 1, 10, [1.0], 0))
        intervals.append([interval([many, one], allows) for allows in (True, False)])
    allowed, plain = map(called_different, np.moveaxis(intervals, 1, 0))
    print(f"{allowed:.1%}, and {plain:.1%} without the allowance")
    assert allowed <= 0.075 < plain


def test_the_search_looks_past_a_plateau_at_chance():
    def loss(rate):
        return (
            0.7 + 1e-3 * abs(np.log10(rate) + 2) if rate > 2e-5 else 0.2 + abs(np.log10(rate) + 5)
        )

    progress = search.SearchState()
    for request in search.adaptive(progress, 1, 1, 1e-2):
        progress.scores |= {candidate: np.array([loss(candidate.rate)]) for candidate in request}
        progress.learned |= {candidate for candidate in request if loss(candidate.rate) < 0.6}
    assert tuning.choose(progress.scores).best.rate == 1e-5


@pytest.mark.parametrize(
    ("loss", "edge"), [(lambda rate, *_: 1 / rate, 1), (lambda rate, *_: rate, -1)]
)
def test_a_search_that_never_turns_stops_at_an_edge(loss, edge):
    choice = tuning.choose(searched(loss, 3, 1.0))
    assert (choice.best.rate, choice.edge) == (10.0 ** (edge * search.REACH), edge)


def scores_of(table):
    return {Candidate(0, 10.0**power): np.array(row) for power, row in enumerate(table)}


def test_the_optimism_of_choosing_is_estimated():
    """All rates are equal, so the whole lead of the best one is luck."""
    losses = np.random.default_rng(0).normal(size=(2000, 7, 3))
    choices = [tuning.choose(scores_of(each)) for each in losses]
    assert np.mean([each.scores for each in choices]) < -0.7
    assert abs(np.mean([each.scores.sum() + each.optimism for each in choices])) < 0.15


def test_without_tuning_the_interval_is_scipys_paired_one():
    first, second = np.random.default_rng(0).normal(size=(2, 6))
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert statistics.PairedDifference(first - second).interval()[1:] == pytest.approx(expected)


def test_the_seeds_needed_are_the_fewest_that_scipy_would_call_significant():
    def sample(count):
        return 0.5 + stats.zscore(np.arange(count), ddof=1)

    needed = int(statistics.PairedDifference(sample(3)).seeds_needed(margin=0))
    fewer, enough = (stats.ttest_1samp(sample(count), 0).pvalue for count in (needed - 1, needed))
    assert enough < 0.05 < fewer


def test_seeds_that_agree_on_one_example_prove_nothing():
    gap = statistics.PairedDifference(np.full(3, 0.01), grain=0.01)
    assert gap.outcome(margin=0.001) == "inconclusive"
    assert gap._replace(grain=0).outcome(margin=0.001) == "worse"


def test_a_rate_with_one_diverged_seed_is_never_chosen():
    choice = tuning.choose(scores_of([[2.0, 3.0], [0.1, np.nan]]))
    assert (choice.best.rate, list(choice.scores)) == (1, [2, 3])
    assert tuning.choose(scores_of(np.full((2, 2), np.nan))) is None


def test_the_working_range_is_unbroken():
    rises = [0.0, 8.0, 0.4, 0.0, 0.5, np.inf, 0.0]
    assert statistics.working_range(rises, best=3, improvement=10.0) == (2, 4)

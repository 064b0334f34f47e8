"""Choosing settings with Optuna, where there are more of them than the budget."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution

from keras_optim.studies.plan.design import Candidate
from keras_optim.studies.plan.ranges import Range

#: Settings are drawn this many at a time, so results don't depend on the number of workers.
_BATCH = 4
#: How many powers of ten a setting's rate may lie from the best rate of the first setting.
_RATE_REACH = 1.0


class Sampler:
    """`first` holds the values of the first setting. `add` takes another's, and numbers it."""

    def __init__(
        self, space: Mapping[str, Any], first: dict, budget: int, add: Callable[[dict], int]
    ) -> None:
        self._space, self._budget, self._add = space, budget, add
        self._distributions: dict[str, Any] = {
            name: FloatDistribution(values.position(values.low), values.position(values.high))
            if isinstance(values, Range)
            else CategoricalDistribution(range(len(values)))
            for name, values in space.items()
        }
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        tpe = optuna.samplers.TPESampler(seed=0, n_startup_trials=2 * _BATCH)
        self._study = optuna.create_study(sampler=tpe)
        # Every listed value gets a turn before the sampler has its say.
        lists = {name: values for name, values in space.items() if not isinstance(values, Range)}
        for turn in range(1, max(map(len, lists.values()), default=0)):
            picks = {
                name: (each.index(first[name]) + turn) % len(each) for name, each in lists.items()
            }
            self._study.enqueue_trial(picks)
        self._asked: list[tuple[optuna.Trial, Candidate]] = []
        self._settings, self._draws = {0}, 0

    def ask(self, near: float | None) -> list[Candidate]:
        """The next settings, or none when the budget is spent. Each has a rate around `near`."""
        rates = (
            {"learning_rate": FloatDistribution(-_RATE_REACH, _RATE_REACH, step=0.125)}
            if near
            else {}
        )
        self._asked = []
        # A small space is drawn from again and again, so the draws have a limit too.
        while len(self._settings) < self._budget and self._draws < 3 * self._budget:
            trial, self._draws = self._study.ask(self._distributions | rates), self._draws + 1
            drawn = trial.params
            setting = self._add(
                {
                    name: each.value(drawn[name]) if isinstance(each, Range) else each[drawn[name]]
                    for name, each in self._space.items()
                }
            )
            self._settings.add(setting)
            rate = float(f"{near * 10 ** drawn['learning_rate']:.2g}") if near else 0.0
            self._asked.append((trial, Candidate(setting, rate)))
            if len(self._asked) == _BATCH:
                break
        return [candidate for _, candidate in self._asked]

    def tell(self, score: Callable[[Candidate], float]) -> None:
        for trial, candidate in self._asked:
            self._study.tell(trial, value if math.isfinite(value := score(candidate)) else math.inf)

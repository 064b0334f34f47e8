"""Choosing settings with Optuna, where there are more of them than the budget."""

import math
from collections.abc import Callable
from typing import Any

import optuna

from keras_optim.studies.plan.design import Candidate
from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.plan.ranges import Range

#: Settings are drawn this many at a time, so results don't depend on the number of workers.
_BATCH = 4
#: How many powers of ten a setting's rate may lie from the best rate of the first setting.
_REACH = 1.0


def _draw(trial: optuna.Trial, name: str, values: Any) -> Any:
    if not isinstance(values, Range):
        return values[trial.suggest_categorical(name, range(len(values)))]
    return values.value(trial.suggest_float(name, *map(values.position, (values.low, values.high))))


class Sampler:
    """Draws the further settings of one arm, and adds them to the plan."""

    def __init__(self, plan: Plan, arm: str) -> None:
        self._plan, self._arm, self._space = plan, arm, plan.spaces[arm]
        self._asked: list[tuple[optuna.Trial, Candidate]] = []
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        tpe = optuna.samplers.TPESampler(seed=0, n_startup_trials=2 * _BATCH)
        self._study, first = optuna.create_study(sampler=tpe), plan.design.arms[arm].settings[0]
        # Every listed value is tried once before the sampler chooses among them.
        lists = {name: each for name, each in self._space.items() if not isinstance(each, Range)}
        for turn in range(1, max(map(len, lists.values()), default=0)):
            picks = {k: (x.index(first.given[k]) + turn) % len(x) for k, x in lists.items()}
            self._study.enqueue_trial(picks)

    def ask(self, near: float | None) -> list[Candidate]:
        """The next settings, or none when the budget is spent. Each has a rate around `near`."""
        self._asked, settings = [], self._plan.design.arms[self._arm].settings
        while len(self._asked) < _BATCH and len(settings) < self._plan.budget:
            # A small space gives the same settings again and again, so the draws have a limit too.
            if (trial := self._study.ask()).number >= 3 * self._plan.budget:
                break
            values = {name: _draw(trial, name, each) for name, each in self._space.items()}
            power = trial.suggest_float("(rate)", -_REACH, _REACH, step=0.125) if near else 0
            rate = float(f"{(near or 0) * 10**power:.2g}")
            self._asked.append((trial, Candidate(self._plan.add_setting(self._arm, values), rate)))
        return [candidate for _, candidate in self._asked]

    def tell(self, score: Callable[[Candidate], float]) -> None:
        for trial, candidate in self._asked:
            self._study.tell(trial, value if math.isfinite(value := score(candidate)) else math.inf)

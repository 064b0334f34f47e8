"""What a study will run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_optim.interop import retuning
from keras_optim.studies.errors import check_limit
from keras_optim.studies.plan import fingerprint, recipes, search, settings
from keras_optim.studies.plan.arms import Arm
from keras_optim.studies.plan.design import Design, Setting
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.plan.ranges import Range

_PLAIN = str | int | float | None


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """A `design` on a `problem`, as `dry_run=True` returns it. `spaces` says what `arms` tune."""

    design: Design
    problem: Problem
    arms: dict[str, Arm]
    spaces: dict[str, settings.Space]
    #: The most settings that an arm tries.
    budget: int

    def problem_values(self, arm: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values of a setting that change the problem, not the optimizer."""
        return {name: value for name, value in values.items() if not self.arms[arm].has(name)}

    def arm_with(self, name: str, values: Mapping[str, Any]) -> Arm:
        changes = self.problem_values(name, values)
        arm = self.arms[name].with_options(**{k: v for k, v in values.items() if k not in changes})
        if "batch_size" not in changes:
            return arm
        steps = self.design.epochs * self.problem.changed(changes).steps_per_epoch
        check_limit(steps, "steps in a run")
        return dataclasses.replace(arm, steps=steps)

    def add_setting(self, name: str, values: dict[str, Any]) -> int:
        """The number of the arm's setting with these values, which is added if it is new."""
        known, arm = self.design.arms[name].settings, self.arm_with(name, values)
        changes = self.problem_values(name, values)
        ignored = ("group", "meaning", "given_rate", "own_schedule")
        parts = [getattr(arm, f.name) for f in dataclasses.fields(arm) if f.name not in ignored]
        # An edit to `build_model` may show only in the model that other keywords give.
        builder = self.problem.build_model if changes.keys() - {"batch_size"} else None
        rule = retuning.rule_keys(arm.inner())
        key = fingerprint.of(parts, arm.own_rates, rule, changes, builder)
        if key not in [each.key for each in known]:
            places = dict.fromkeys(changes, "build_model") | {"batch_size": "fit"}
            note = "".join(f"\n# Pass {k}={v!r} to `{places[k]}`." for k, v in changes.items())
            plain = {k: v if isinstance(v, _PLAIN) else recipes.text(v) for k, v in values.items()}
            known.append(Setting(key, plain, recipes.code(arm) + note, arm.steps, values))
        return [each.key for each in known].index(key)

    def extremes(self, arm: str) -> list[dict[str, Any]]:
        """The first setting with each listed value in turn, and with each end of each range."""
        return [
            self.design.arms[arm].settings[0].given | {option: value}
            for option, values in self.spaces[arm].items()
            for value in ([values.low, values.high] if isinstance(values, Range) else values)
        ]

    def is_sampled(self, arm: str) -> bool:
        return settings.size(self.spaces[arm]) > self.budget

    def _setting_count(self, arm: str) -> int:
        return int(min(settings.size(self.spaces[arm]), self.budget))

    @property
    def runs(self) -> int:
        """How many runs there are, unless seeds are added or a best rate lies far out."""
        total, seeds = 0, self.design.first_seeds
        for arm in self.arms:
            count, rates = self._setting_count(arm), len(self.design.listed_rates(arm))
            searched = search.expected_runs(count, seeds, self.is_sampled(arm))
            total += count * rates * seeds if rates else searched
        return total

    def __repr__(self) -> str:
        design, seeds = self.design, self.design.first_seeds
        count = sum(map(self._setting_count, self.spaces))
        arms = f"{len(self.arms)} arms" + f" ({count} settings in all)" * (count > len(self.arms))
        runs = f"{self.runs:,} runs of {design.steps:,} steps on {design.problem}"
        if design.learning_rates:
            extra = 2 * design.extend * count * seeds
            text = f"{arms} × {len(design.learning_rates)} learning rates × {seeds} seeds = {runs}"
            text += f", and at most {extra:,} more where a best rate is on the edge" * bool(extra)
        else:
            text = f"{arms} with {seeds} seeds and a search for the rate: about {runs}"
        added = (design.seeds - seeds) * len(self.arms)
        return f"{text}." + f" Open comparisons get up to {added:,} more runs." * bool(added)

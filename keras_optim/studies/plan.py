"""What a study will run."""

import dataclasses

from keras_optim.studies.arms import Arm
from keras_optim.studies.design import Design
from keras_optim.studies.errors import StudyError
from keras_optim.studies.problem import Problem

MOST_RUNS = 50_000
MOST_RATES = 100
MOST_STEPS = 5_000_000


def check_size(arms: int, rates: int, seeds: int, steps: int) -> None:
    if rates > MOST_RATES:
        raise StudyError(f"{rates} learning rates are more than the limit of {MOST_RATES}.")
    if arms * rates * seeds > MOST_RUNS:
        raise StudyError(
            f"{arms} arms × {rates} rates × {seeds:,} seeds is more than the limit of "
            f"{MOST_RUNS:,} runs."
        )
    if steps > MOST_STEPS:
        raise StudyError(f"A run of {steps:,} steps is more than the limit of {MOST_STEPS:,}.")


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Arms × learning rates × seeds on one problem. `dry_run=True` returns one."""

    design: Design
    problem: Problem
    arms: dict[str, Arm]

    @property
    def runs(self) -> int:
        """The number of runs before any extension of the grid."""
        return len(self.arms) * len(self.design.learning_rates) * self.design.seeds

    def __repr__(self) -> str:
        design = self.design
        extra = 2 * design.extend * len(self.arms) * design.seeds
        return (
            f"{len(self.arms)} arms × {len(design.learning_rates)} learning rates × {design.seeds} "
            f"seeds = {self.runs:,} runs of {design.steps:,} steps on {design.problem}"
            + (f", and at most {extra:,} more where a best rate is on the edge." if extra else ".")
        )

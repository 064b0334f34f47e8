"""A study's layout as plain data: all that is needed, besides its runs, to judge it."""

import ast
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

#: Where the rate goes in a setting's line of code.
RATE = "<rate>"
#: The numbers of seeds after which a study that adds seeds looks at its comparisons.
LOOKS = (3, 5, 7, 10)
#: The arm that a single optimizer is compared with.
DEFAULTS = "defaults"
MEANINGS = {
    DEFAULTS: "is the optimizer as it was given, at its own learning rate",
    "both": "corrects both running averages for starting at zero, as Adam was published",
    "first": "corrects only the average of the gradients, which enlarges the early steps",
    "second": "corrects only the average of the squared gradients, so the early steps are small",
    "none": "corrects neither average, as the optimizer of the original BERT did",
    "none+warmup": "corrects neither, but warms the rate up over a tenth of the run",
    "none+schedule": "applies the correction to the rate instead, and so must track 'both'",
}


class Candidate(NamedTuple):
    """One of an arm's settings, by its number, at one learning rate."""

    setting: int
    rate: float


class Trial(NamedTuple):
    """One planned run."""

    arm: str
    learning_rate: float
    seed: int
    setting: int = 0
    #: A brief run takes only the first steps, to show their size.
    is_brief: bool = False

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.setting, self.learning_rate)


def rate_text(rate: float) -> str:
    """`3e-4`, the way people write learning rates."""
    mantissa, exponent = f"{rate:.5e}".split("e")
    return f"{rate:g}" if rate >= 1 else f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def parse_value(option: str, text: str) -> Any:
    """An option's value as it is typed on the command line."""
    word = text.lower().replace("−", "-")
    try:
        return ast.literal_eval(word.title() if word in ("true", "false") else word)
    except (ValueError, SyntaxError):
        if word == "none" and option != "bias_correction":
            return None
        return word if option.startswith("schedule") else text


@dataclass(frozen=True)
class Setting:
    """One choice of the options that are tuned within an arm."""

    #: Hash of all that the arm contributes to a run. Studies share the runs of equal keys.
    key: str
    values: dict[str, Any] = field(default_factory=dict)
    code: str = ""
    #: The length of a run, if the setting has its own batch size.
    steps: int | None = None
    #: `values` as the user gave them. It is not stored, since a keyword may be any object.
    given: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.values.items())


@dataclass
class ArmDesign:
    """An arm, and how far its search has come."""

    settings: list[Setting]
    #: Arms of one group are compared with its first.
    group: str = ""
    #: A plain description of the arm, if its name does not explain it.
    meaning: str = ""
    #: What its optimizer is rebuilt from.
    recipe: dict[str, Any] | None = None
    #: Rates that it trains in place of the study's, without any extension.
    own_rates: list[float] = field(default_factory=list)
    #: The rate at which the search began.
    start: float | None = None
    #: How many seeds each candidate was given.
    tried: dict[Candidate, int] = field(default_factory=dict)
    #: The candidates whose only run was stopped early.
    stopped: set[Candidate] = field(default_factory=set)
    #: The number of its colour, which is the same in every study that shares its runs.
    colour: int | None = None


@dataclass(frozen=True)
class Judging:
    monitor: str = "val_loss"
    #: "min" or "max"; "auto" until the model has been seen.
    mode: str = "min"
    at: str = "last"
    margin: float | None = None
    #: The monitor's value to count steps to, or the name of the arm that sets it.
    target: float | str | None = None
    has_test: bool = False

    @property
    def sign(self) -> int:
        """Multiply the monitor by this to get a score, for which lower is better."""
        return -1 if self.mode == "max" else 1

    @property
    def key(self) -> str:
        """The monitor's name in MLflow, where `loss` is each batch's."""
        return "epoch_loss" if self.monitor == "loss" else self.monitor

    @property
    def reported(self) -> str:
        """The metric that the verdict is about."""
        is_tested = self.has_test and self.monitor.startswith("val_")
        return f"test_{self.monitor.removeprefix('val_')}" if is_tested else self.monitor


@dataclass
class Design:
    #: "ablate" or "compare".
    kind: str
    title: str
    problem: str
    backend: str
    epochs: int
    steps: int
    arms: dict[str, ArmDesign]
    #: The rates that the user listed. If there are none, a search finds them.
    learning_rates: list[float]
    #: The most seeds that an arm trains.
    seeds: int
    #: How many rates may be added beyond each end of those listed.
    extend: int
    command: str
    judging: Judging = Judging()
    study: str = ""
    #: Hash of the problem's description. `probe` holds the losses of a few trial steps.
    work: str = ""
    probe: list[float] = field(default_factory=list)
    #: Hash of the two fields above. Studies with the same hash share runs.
    setup: str = ""
    warnings: list[str] = field(default_factory=list)
    is_complete: bool = False
    #: Whether an arm gets more than its first seeds only while a comparison needs them.
    adds_seeds: bool = False
    ran_out_of_time: bool = False
    #: Whether one optimizer is tuned, and compared with its defaults.
    has_one_arm: bool = False

    @property
    def first_seeds(self) -> int:
        """The number of seeds that choose each arm's rate and setting."""
        return LOOKS[0] if self.adds_seeds else self.seeds

    def reference(self, arm: str) -> str:
        return next(name for name, each in self.arms.items() if each.group == self.arms[arm].group)

    def listed_rates(self, arm: str) -> list[float]:
        """The rates that this arm must train, or none if a search finds them."""
        return self.arms[arm].own_rates or self.learning_rates

    def setting(self, trial: Trial) -> Setting:
        return self.arms[trial.arm].settings[trial.setting]

    def trials(self, arm: str, candidates: Iterable[Candidate] = ()) -> list[Trial]:
        """The arm's runs so far: those of some candidates, or else all."""
        tried = self.arms[arm].tried
        chosen = candidates or sorted(tried)
        return [Trial(arm, x.rate, seed, x.setting) for x in chosen for seed in range(tried[x])]

    def step_size_trial(self, arm: str) -> Trial:
        """A run at one low rate for the whole group, where arms see nearly the same gradients."""
        start, listed = self.arms[self.reference(arm)].start, self.listed_rates(self.reference(arm))
        rate = listed[0] if listed else float(f"{(start or 1) / 100:.6g}")
        return Trial(arm, rate, 0, is_brief=Candidate(0, rate) not in self.arms[arm].tried)

    def name_of(self, trial: Trial) -> str:
        ending = "first steps" if trial.is_brief else f"s{trial.seed}"
        words = (trial.arm, self.setting(trial).label, rate_text(trial.learning_rate), ending)
        return " ".join(filter(None, words))

    def as_data(self) -> dict[str, Any]:
        def entry(arm: ArmDesign) -> dict[str, Any]:
            settings = [{k: v for k, v in vars(x).items() if k != "given"} for x in arm.settings]
            tried = [[*candidate, seeds] for candidate, seeds in sorted(arm.tried.items())]
            return dict(vars(arm), settings=settings, tried=tried, stopped=sorted(arm.stopped))

        arms = {name: entry(arm) for name, arm in self.arms.items()}
        probe = [loss if math.isfinite(loss) else None for loss in self.probe]
        return vars(self) | {"arms": arms, "judging": asdict(self.judging), "probe": probe}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Design":
        def entry(arm: dict[str, Any]) -> ArmDesign:
            settings = [Setting(**each) for each in arm["settings"]]
            tried = {Candidate(setting, rate): seeds for setting, rate, seeds in arm["tried"]}
            stopped = {Candidate(*each) for each in arm.get("stopped", ())}
            return ArmDesign(**{**arm, "settings": settings, "tried": tried, "stopped": stopped})

        arms = {name: entry(arm) for name, arm in data["arms"].items()}
        probe = [math.nan if loss is None else loss for loss in data["probe"]]
        return cls(**{**data, "arms": arms, "judging": Judging(**data["judging"]), "probe": probe})

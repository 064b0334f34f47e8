"""Which optimizer reaches tuned AdamW's final loss soonest?

A decaying rate brings most of its gain at the end, so `--shares` gives each arm shorter runs too.
"""

import functools

import keras
import numpy as np
import real_problems
from common import Experiment, panels

import keras_optim
from keras_optim import studies

MODIFIERS = (keras_optim.Cautious, keras_optim.Centralized, keras_optim.Lookahead, keras_optim.SWA)
SCHEDULE_FREE = ("Schedule-Free", "Keras Schedule-Free")
SMALL = ["Muon", "SOAP", "Schedule-Free", "Prodigy", "Keras Muon", "Keras Schedule-Free"]
LARGE = ["Muon", "Muon with AdamW output", "int8 AdamW", *(cls.__name__ for cls in MODIFIERS)]


def contenders(warmup, is_large):
    """At the large size, every arm gets the usual settings for a language model."""
    common = {"weight_decay": 0.1, "global_clipnorm": 1.0} if is_large else {"weight_decay": 0.01}
    beta_2 = 0.95 if is_large else 0.999

    def adamw(**options):
        return keras_optim.AdamW(beta_2=beta_2, **common, **options)

    def muon(library=keras_optim, **options):
        own = {"adam_weight_decay": common["weight_decay"], "adam_beta_2": beta_2}
        return library.Muon(**own, **common, **options)

    free = {**common, "warmup_steps": warmup}
    return {
        "AdamW": adamw(),
        "Muon": muon(),
        "Muon with AdamW output": muon(exclude_layers=["logits"]),
        "SOAP": keras_optim.SOAP(**common),
        "Schedule-Free": keras_optim.ScheduleFreeAdamW(**free),
        "Prodigy": keras_optim.Prodigy(**common),
        "int8 AdamW": adamw(state_dtype="int8"),
        **{cls.__name__: cls(adamw()) for cls in MODIFIERS},
        "Keras Muon": muon(keras.optimizers),
        "Keras Schedule-Free": keras.optimizers.ScheduleFreeAdamW(**free),
    }


names = list(contenders(0, False))
experiment = Experiment(
    __file__,
    __doc__,
    problems={"nargs": "+", "choices": real_problems.BY_NAME, "default": [*real_problems.BY_NAME]},
    rivals={"nargs": "+", "choices": names[1:], "help": "of AdamW"},
    shares={
        "nargs": "*",
        "type": float,
        "help": "of the shorter runs (default: 0.5, or none with --large)",
    },
    **real_problems.FLAGS,
)
flags = experiment.flags
flags.rivals = flags.rivals or (LARGE if flags.large else SMALL)
flags.shares = [0.5] * (not flags.large) if flags.shares is None else flags.shares
if experiment.quick:
    flags.problems, flags.rivals = ["tabular"], flags.rivals if flags.large else ["Muon", "Prodigy"]
makers = {name: real_problems.BY_NAME[name] for name in flags.problems}
if flags.large:
    makers = {"large transformer": real_problems.large_transformer}


def race(problem, share, target):
    """Every arm gets the same search for its rate, but for Prodigy, which needs none."""
    epochs = round(share * (2 if experiment.quick else problem.epochs))
    warmup = epochs * problem.steps_per_epoch // 10
    arms = {
        k: v for k, v in contenders(warmup, flags.large).items() if k in ("AdamW", *flags.rivals)
    }
    fixed = {k: {"schedule": "linear", "warmup": warmup} for k in arms if k not in SCHEDULE_FREE}
    if "SWA" in fixed:
        fixed["SWA"]["schedule"] = "constant"
        arms["SWA"].start_averaging = 3 * epochs * problem.steps_per_epoch // 4
    if "Prodigy" in fixed:
        fixed["Prodigy"]["learning_rate"] = 1
    study = functools.partial(experiment.study, studies.compare, arms, problem, epochs=epochs)
    quick = {"seeds": 1, "learning_rates": 1e-2}
    if not flags.large:
        return study(tune=fixed, seeds=5, target=target, quick=quick)
    # One seed finds the rates, on workers that share the card while each compiles its arm.
    rates = study(tune=fixed, seeds=1, learning_rates=[1e-3, 2e-3, 4e-3], quick=quick).table
    # The other seeds have the card to themselves, so their seconds count.
    best = {k: fixed.get(k, {}) | {"learning_rate": v} for k, v in rates["best_rate"].items()}
    return study(tune=best, seeds=4, target=target, workers=1, quick={"seeds": 2})


figure, axes = panels(*makers, *[""] * len(makers), rows=1 if flags.large else 2)
findings = {}
for curves, bars, name in zip(*np.split(axes, 2), makers, strict=True):
    problem = makers[name](experiment)
    full = race(problem, 1, "AdamW")
    runs = {1: full} | {share: race(problem, share, full.target) for share in flags.shares}
    arms = list(full.table.index)
    for index, arm in enumerate(arms):
        curves.plot(full.curves(arm).mean(axis=1), color=f"C{index}", label=arm)
        for share, result in runs.items():
            row = result.table.loc[arm]
            findings[f"{name} {arm}/loss at {share}"] = row.val_loss
            findings[f"{name} {arm}/margin at {share}"] = row.val_loss_high - row.val_loss
    steps = np.nanmin([each.table["steps_to_target"] for each in runs.values()], 0)
    seconds = steps * full.table["seconds_per_step"].to_numpy()
    for offset, unit, values in [(-0.2, "steps", steps), (0.2, "seconds", seconds)]:
        findings |= {f"{name} {arm}/{unit}": v for arm, v in zip(arms, values, strict=True)}
        shares = np.where(np.isfinite(values), values / values[0], 0)
        colour = {"steps": "0.25", "seconds": "0.65"}[unit]
        drawn = bars.barh(np.arange(len(arms)) + offset, shares, 0.38, color=colour, label=unit)
        missed = "not reached" * (unit == "steps")
        bars.bar_label(drawn, [f"{s:.2f}" if s else missed for s in shares], padding=2, fontsize=8)
    best, worst = full.table["val_loss"].min(), full.table["val_loss"].max()
    curves.axhline(full.target, color="0.4", linestyle="--", linewidth=1)
    curves.set(xlabel="step", ylabel="validation loss", yscale="linear" if flags.large else "log")
    curves.set_ylim(0.95 * best, 1.4 * max(worst, full.target))
    bars.set_yticks(range(len(arms)), arms)
    bars.set(xlabel="to AdamW's final loss ÷ AdamW's", ylim=(len(arms) - 0.5, -0.5))
    bars.margins(x=0.15)
handles = [h for each in (axes[0], axes[-1]) for h in each.get_legend_handles_labels()[0]]
figure.legend(handles=handles, loc="outside lower center", ncols=4 if flags.large else 7)
experiment.finish(figure, "time_to_target_large" * flags.large, **findings)

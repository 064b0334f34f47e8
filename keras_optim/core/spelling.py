"""Errors for argument names that belong to other libraries, or are mistyped."""

import difflib
from collections.abc import Collection

FOREIGN = {
    "lr": "`learning_rate`",
    "betas": "`beta_1` and `beta_2`",
    "beta1": "`beta_1`",
    "beta2": "`beta_2`",
    "b1": "`beta_1`",
    "b2": "`beta_2`",
    "eps": "`epsilon`",
    "decay": "`weight_decay`, or `learning_rate=keras_optim.schedules.inverse_time_decay(...)`",
}


def unknown_argument(owner: str, name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    if name in FOREIGN:
        advice = f"Use {FOREIGN[name]}."
    elif close:
        advice = f"Did you mean `{close[0]}`?"
    else:
        advice = f"It takes: {', '.join(sorted(known))}."
    return f"{owner} has no `{name}`. {advice}"

"""A study's finding in one sentence."""

import pandas as pd


def _names(names: list[str]) -> str:
    quoted = [f"'{name}'" for name in names]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), quoted[-1]]))


def sentence(table: pd.DataFrame, seeds: int, missing: int) -> str:
    if missing:
        return f"No verdict yet: {missing} planned runs are missing, so run the study again."
    if table["failed"].any():
        return (
            f"No verdict: {table['failed'].sum()} runs failed, so fix the cause and run it again."
        )
    if seeds < 2:
        return "No verdict: one seed can't tell a difference from chance."
    clauses = []
    for reference, group in table.groupby("reference", sort=False):
        for outcome, words in (("better", "lower"), ("worse", "higher")):
            if names := list(group.index[group["outcome"] == outcome]):
                verb = "reaches" if len(names) == 1 else "reach"
                clauses.append(f"{_names(names)} {verb} a {words} loss than '{reference}'")
    if names := list(table.index[table["outcome"] == "diverged"]):
        clauses.append(f"{_names(names)} diverged at every rate")
    if names := list(table.index[table["outcome"] == "no detectable difference"]):
        references = set(table["reference"][names])
        against = f"'{references.pop()}'" if len(references) == 1 else "the corrected arm"
        which = (
            _names(names)
            if len(names) <= 5
            else f"the other {len(names)} arms"
            if clauses
            else "any arm"
        )
        clauses.append(f"there is no detectable difference from {against} for {which}")
    joined = "; ".join(clauses)
    return f"With each at its own best learning rate, {joined} ({seeds} seeds, 95% confidence)."

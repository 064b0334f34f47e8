"""Which arm to use, and how sure that is."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from keras_optim.studies.analysis.comparison import Comparison
from keras_optim.studies.analysis.verdict import quoted
from keras_optim.studies.plan.design import Design, rate_text


class Recommendation(NamedTuple):
    arm: str
    reference: str
    #: Each arm that is not worse than the reference, against the recommended one. The best first.
    others: dict[str, Comparison]


def recommend(design: Design, ranked: list[str], compare: Callable) -> Recommendation:
    """`ranked` holds the arms that have a result, the best on validation first."""
    reference = next(name for name in design.arms if name in ranked)
    outcomes = {arm: compare(arm, reference).outcome for arm in ranked if arm != reference}
    arm = next((arm for arm, outcome in outcomes.items() if outcome == "better"), reference)
    # Whoever tunes one optimizer asks for the tuned one. The defaults only measure its gain.
    if design.has_one_arm and outcomes.get(ranked[0]) != "worse":
        arm = ranked[0]
    rivals = (name for name in ranked if name != arm and outcomes.get(name) != "worse")
    return Recommendation(arm, reference, {name: compare(name, arm) for name in rivals})


def text(design: Design, found: Recommendation, table: pd.DataFrame) -> str:
    """The first sentence carries every doubt, since many read no further."""
    (arm, reference, others), row, sign = found, table.loc[found.arm], design.judging.sign
    verb = "Keep" if arm == next(iter(design.arms)) else "Use"
    first = f"{verb} '{arm}' at a rate of {rate_text(row.best_rate)}"
    first += f" with {row.best_setting}" * bool(row.best_setting)
    unsure = [name for name, each in others.items() if each.outcome in ("", "inconclusive")]
    equal = [name for name, each in others.items() if each.outcome == "equal"]
    doubts = {
        "time ran out before the study ended": design.ran_out_of_time,
        "one seed can't show which arm is better": others and row.seeds < 2,
        f"it is not shown to be better than {quoted(unsure)}": unsure and row.seeds > 1,
        f"it ties with {quoted(equal)}": equal,
        "a rate beyond those tried may be better": row.on_edge,
    }
    if held := [doubt for doubt, holds in doubts.items() if holds]:
        first += f", though {', and '.join(held)}"

    def gap(mean: float) -> str:
        return f"{abs(mean):.2g} {'lower' if mean < 0 else 'higher'}"

    sentences = [f"{first}."]
    if arm != reference:
        lead = gap(-others[reference].difference.mean)
        sentences.append(f"Its {design.judging.reported} was {lead} than that of '{reference}'.")
    leads = {name: sign * others[name].difference.mean for name in unsure + equal}
    if (rival := min(leads, key=leads.__getitem__, default=None)) and leads[rival] < 0:
        reason = "is within the margin" if rival in equal else "is within noise"
        if others[rival].is_open_ended or not others[rival].outcome:
            reason = "is not settled"
        sentences.append(f"'{rival}' was {gap(others[rival].difference.mean)}, which {reason}.")
    return " ".join(sentences)

"""How much each of an arm's tuned options changed its result."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from keras_optim.studies.plan.design import Setting
from keras_optim.studies.plan.tuning import Scores


def effects(settings: list[Setting], scores: Scores) -> pd.Series:
    """For each option, how far its worst value is behind its best, on average over the others."""
    first = pd.Series({candidate: each[0] for candidate, each in scores.items()}, dtype=float)
    options = pd.DataFrame([settings[number].values for number, _ in first.index])
    places = options.loc[:, options.astype(str).nunique() > 1].apply(_places)
    if places.empty or first.count() < 2:
        return pd.Series(dtype=float)
    first = first.fillna(first.max())
    best = first.groupby(level=0).transform("min").to_numpy()
    if len(places.drop_duplicates()) == places.nunique().prod() and len(first) > len(settings):
        # Every combination was tried at several rates, so each counts once, at its best rate.
        tuned = places.assign(score_=best).drop_duplicates()
        found = {name: np.ptp(tuned.groupby(name)["score_"].mean()) for name in places}
    else:
        found = dict(_effects_in_a_model(places, first))
    return pd.Series(found, dtype=float).sort_values(ascending=False)


def _places(values: pd.Series) -> pd.Series:
    """Each value's place from 0 to 1, in the order of size if they are numbers."""
    is_numeric = pd.api.types.is_numeric_dtype(values)
    ranks = (values.fillna(0) if is_numeric else values.astype(str)).rank(method="dense")
    return (ranks - 1) / max(ranks.max() - 1, 1)


def _effects_in_a_model(places: pd.DataFrame, scores: pd.Series) -> Iterator[tuple[str, float]]:
    """A drawn setting has one rate, which may be poor. A Gaussian process tells the two apart."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels  # Slow to import.

    inputs = places.assign(learning_rate=np.log10([rate for _, rate in scores.index]) / 2)
    smooth = kernels.RBF(np.ones(inputs.shape[1]), (0.25, 1000))
    kernel = kernels.ConstantKernel() * smooth + kernels.WhiteKernel(0.1, (1e-3, 1))
    options = {"normalize_y": True, "n_restarts_optimizer": 3, "random_state": 0}
    model = GaussianProcessRegressor(kernel, **options)
    with warnings.catch_warnings(action="ignore"):  # An idle option's length scale hits its bound.
        model.fit(inputs, scores.clip(upper=scores.quantile(0.85)))
    good = inputs[(scores <= scores.median()).to_numpy()]
    for option in places:
        values = np.unique(np.quantile(places[option], np.linspace(0, 1, 9), method="nearest"))
        yield option, np.ptp([model.predict(good.assign(**{option: v})).mean() for v in values])

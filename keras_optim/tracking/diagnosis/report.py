"""`diagnose`, and what it returns."""

import dataclasses
import itertools
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_optim.tracking.diagnosis import curves as logged
from keras_optim.tracking.diagnosis import figure, findings
from keras_optim.tracking.diagnosis.curves import Curve, Curves
from keras_optim.tracking.diagnosis.findings import Finding
from keras_optim.tracking.store.client import Store
from keras_optim.tracking.store.uri import TrackingError


@dataclasses.dataclass
class Diagnosis:
    """Printing it gives the findings as text.

    Attributes:
        curves: The logged metrics that it went by.
        findings: In the order of their steps. Each has `kind`, `step`, `layer` and `text`.
    """

    run_id: str
    findings: list[Finding]
    curves: Curves = dataclasses.field(repr=False)

    @classmethod
    def of(
        cls,
        run_id: str,
        metrics: Mapping[str, Curve],
        layers: Sequence[str],
        starts: Sequence[int] = (),
    ) -> "Diagnosis":
        """Each fit is judged by itself. `starts` has the step before each."""
        curves, cuts = Curves.of(metrics, layers), [-math.inf, *starts, math.inf]
        with np.errstate(all="ignore"):
            found = [findings.find(curves.between(*pair)) for pair in itertools.pairwise(cuts)]
        return cls(run_id, list(itertools.chain(*found)), curves)

    def __str__(self) -> str:
        paragraphs = [f"{each.kind}: {each.text}" for each in self.findings]
        if not paragraphs:
            blind = (
                ""
                if self.curves.gradient_norm
                else " It has no gradient norms, which only keras-optim's optimizers measure."
            )
            paragraphs = [f"Nothing went wrong in this run.{blind}"]
        return "\n\n".join(textwrap.fill(each, 100, break_on_hyphens=False) for each in paragraphs)

    def figure(self) -> str:
        """The loss, the gradient norm, and a heat map of layers by steps, as SVG."""
        return figure.draw(self.curves, self.findings)

    def save_figure(self, path: str | Path) -> Path:
        path = Path(path).expanduser()
        if path.suffix.lower() != ".svg":
            raise ValueError(f"The figure is SVG, so its name must end in .svg, unlike '{path}'.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.figure(), "utf-8")
        return path


def diagnose(
    run_id: str | None = None, tracking_uri: str | None = None, experiment: str | None = None
) -> Diagnosis:
    """Say what went wrong in a logged run. It reads nothing but the store.

    Args:
        run_id: The run's ID, or its name. By default the latest run that has a loss.
        tracking_uri: By default the one set for MLflow, else the current folder's store.
        experiment: Where to look for the latest run, or for a name. By default everywhere.
    """
    store = Store(tracking_uri, create=False)
    with store.guarded():
        run = _find_run(store, run_id and run_id.strip(), experiment)
        run_id, tags = str(run.info.run_id), run.data.tags
        keys = list(filter(logged.is_read, run.data.metrics))
        if not keys:
            raise TrackingError(f"The run {run_id} has no loss and no norms to go by.")
        metrics = {}
        for key in keys:
            steps, values = np.array(list(store.history(run_id, key).items())).T
            # MLflow stores an infinity as the largest number.
            metrics[key] = Curve(steps.astype(int), np.where(abs(values) < 1e308, values, np.nan))
    starts = [int(each) for each in tags.get(logged.FITS_TAG, "").split(",")[:-1]]
    return Diagnosis.of(
        run_id, metrics, tags.get(logged.LAYERS_TAG, "").splitlines(), sorted(starts)
    )


def _find_run(store: Store, wanted: str | None, experiment: str | None) -> Any:
    client = store.client
    if wanted and re.fullmatch(r"[0-9a-fA-F-]{32,36}", wanted):
        return client.get_run(wanted.lower())
    found = (
        [client.get_experiment_by_name(experiment)]
        if experiment
        else store.search(client.search_experiments)
    )
    if None in (experiments := list(found)):
        raise TrackingError(f"There is no experiment '{experiment}' in {store.address}.")
    ids = [each.experiment_id for each in experiments]
    order = ["attributes.start_time DESC"]
    for run in store.search(client.search_runs, ids, order_by=order, max_results=100):
        if run.info.run_name == wanted if wanted else any(map(logged.is_read, run.data.metrics)):
            return run
    what = f"with the ID or name '{wanted}'" if wanted else "with a loss"
    raise TrackingError(f"There is no run {what} in {store.address}.")

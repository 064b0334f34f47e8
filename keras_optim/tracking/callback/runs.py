"""Opens the MLflow run to log to, and reads back what earlier fits have logged in it."""

import dataclasses
import os

import mlflow

from keras_optim.tracking.callback import activation
from keras_optim.tracking.store import spool
from keras_optim.tracking.store.client import Store
from keras_optim.tracking.store.uri import TrackingError, resolve

_TAG = "keras_optim."
_NO_OFFSET = "none"


@dataclasses.dataclass
class Run:
    store: Store
    handle: mlflow.ActiveRun
    #: Whether the logger started it, and so has to end it.
    is_own: bool
    steps: int = 0
    fits: int = 0
    #: The steps after which a new fit began, such as "100,250,". A resumed fit is not listed.
    fit_starts: str = ""
    #: The run's step minus the optimizer's step count. A resumed fit finds its step from this.
    offset: int | None = None
    #: Whether MLflow's own callback writes to it too.
    is_shared: bool = False
    params: dict[str, str] = dataclasses.field(default_factory=dict)
    peaks: dict[str, float] = dataclasses.field(default_factory=dict)
    last_steps: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def run_id(self) -> str:
        return str(self.handle.info.run_id)

    def name_params(self, params: dict[str, str]) -> dict[str, str]:
        """The parameters to log. MLflow's can't change, so a new value goes under `fit_2.name`."""
        logged = {}
        for name, value in params.items():
            # Later fits always use the prefix, since the user may have logged this name meanwhile.
            if name not in self.params and self.fits == 1:
                logged[name] = self.params[name] = value
            elif self.params.get(name) != value:
                logged[f"fit_{self.fits}.{name}"] = value
        return logged

    def tags(self) -> dict[str, object]:
        offset = _NO_OFFSET if self.offset is None else self.offset
        tags = {"steps": self.steps, "fits": self.fits, "step_offset": offset}
        tags |= {"fit_starts": self.fit_starts} if self.fit_starts else {}
        tags |= {"beside_autolog": True} if self.is_shared else {}
        return {_TAG + name: value for name, value in tags.items()}

    def read_back(self) -> "Run":
        spool.catch_up(self.store, self.run_id)
        with self.store.guarded():
            data = self.store.client.get_run(self.run_id).data
        self.steps, self.fits = (int(data.tags.get(_TAG + name, 0)) for name in ("steps", "fits"))
        self.is_shared = _TAG + "beside_autolog" in data.tags
        self.params, self.fit_starts = dict(data.params), data.tags.get(_TAG + "fit_starts", "")
        self.peaks = {k: v for k, v in data.metrics.items() if k == "update_norm_peak"}
        self.last_steps = {metric.key: metric.step for metric in data.to_proto().metrics}
        if (offset := data.tags.get(_TAG + "step_offset", _NO_OFFSET)) != _NO_OFFSET:
            self.offset = int(offset)
            # A process that was killed had no time to say how far it got.
            ours = [v for k, v in self.last_steps.items() if "loss" in k or "update_norm" in k]
            self.steps = max([self.steps, *ours])
        return self


#: Remembered, so that a later fit in the user's run does not depend on the store being up.
_last_joined: list[Run] = []


def open_run(tracking_uri: str | None, experiment: str | None, name: str | None) -> Run:
    """MLflow's active run, else the one in `MLFLOW_RUN_ID`, else a new one."""
    with activation.Activation.set_aside():
        if active := mlflow.active_run():
            return _join(active, tracking_uri)
        store = Store(tracking_uri)
        experiment_id = None if os.environ.get("MLFLOW_RUN_ID") else store.experiment_id(experiment)
        run = Run(store, activation.start_run(store, experiment_id, name), is_own=True)
        return run if experiment_id else run.read_back()


def _join(active: mlflow.ActiveRun, tracking_uri: str | None) -> Run:
    uri = mlflow.get_tracking_uri()
    if tracking_uri is not None and resolve(tracking_uri) != resolve(uri):
        raise TrackingError(
            "MLflow's active run is in another store than `tracking_uri`. Leave that argument "
            "out, or end the run."
        )
    if not (_last_joined and _last_joined[0].handle is active):
        _last_joined[:] = [Run(Store(uri), active, is_own=False).read_back()]
    return _last_joined[0]

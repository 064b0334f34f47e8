"""What a study returns: its findings, and the ways to take them elsewhere."""

import re
from pathlib import Path
from typing import Any

from keras_optim.studies.analysis.findings import Findings
from keras_optim.studies.errors import StudyError
from keras_optim.studies.records.runs import Records
from keras_optim.studies.report import figures, files, pages, summary
from keras_optim.tracking.store import links
from keras_optim.tracking.store.client import Store


def load(
    study: str | None = None,
    *,
    tracking_uri: str | None = None,
    experiment: str | None = None,
    target: float | str | None = None,
    target_loss: float | None = None,
    margin: float | None = None,
) -> "Result":
    """The study with this ID, or else the one that ran last. Nothing is trained.

    Args:
        target: The monitor's value to count steps to, or the name of the arm that sets it.
        target_loss: The same, for a study that monitors a loss.
        margin: How close two arms must be shown to be, to count as equal.
    """
    records = Records.find(Store(tracking_uri, create=False), experiment, study)
    if target_loss is not None and not (monitor := records.design.judging.monitor).endswith("loss"):
        raise StudyError(f"That study monitors {monitor}. Give its `target`, not a `target_loss`.")
    return Result(records, target_loss if target is None else target, margin)


class Result(Findings):
    #: The file that `ablate` or `compare` saved the figure to.
    figure_path: Path | None = None
    #: The plan that was run, in the process that ran it.
    plan: Any = None

    def best_optimizer(self, arm: str | None = None) -> Any:
        """A new optimizer for `compile`: the recommended arm's or this one's, as it was tuned."""
        from keras_optim.studies.plan import recipes  # Reading a study needs no Keras until here.

        if arm is not None and arm not in self.arms:
            raise StudyError(f"There is no arm '{arm}'. Choose from {list(self.arms)}.")
        name = arm or self.best_arm
        if not (name and self.choices[name]):
            raise StudyError("There is no rate at which every seed finished.")
        runs = self.arms[name]
        recipe, chosen, rate = runs.entry.recipe, runs.best_setting, runs.best.rate
        if self.plan is not None:
            return recipes.optimizer(self.plan.arm_with(name, chosen.given), rate)
        if recipe is None:
            raise StudyError(f"The store can't rebuild '{name}'. Run the study again to get it.")
        rebuilt = recipes.restored(name, recipe, chosen.steps or self.design.steps)
        options = {key: value for key, value in chosen.values.items() if rebuilt.has(key)}
        return recipes.optimizer(rebuilt.with_options(**options), rate)

    def best_setting(self, arm: str | None = None) -> dict[str, Any]:
        """The tuned values of the advised arm or this one, with `batch_size` and the model's."""
        runs = self.arms[arm or self.best_arm or next(iter(self.arms))]
        return runs.best_setting.values | runs.best_setting.given

    def links(self, port: int | None = None) -> dict[str, str]:
        """Pages in MLflow. For a local store they work while `keras-optim ui` runs."""
        return pages.of_study(self, port or links.last_port(self.records.store.database))

    def figure(self) -> Any:
        """Validation and training curves, the result against the rate, and the early steps."""
        return figures.overview(self)

    @property
    def file_stem(self) -> str:
        problem = re.sub(r"\W+", "-", self.design.problem).strip("-")[:40]
        return "-".join(filter(None, (self.design.kind, problem, self.design.study)))

    def publish(self, folder: str | Path | None) -> None:
        """Save the figure in `folder`, and show it in MLflow with the verdict."""
        image = files.png(self.figure())
        if folder is not None:
            self.figure_path = Path(folder, f"{self.file_stem}.png")
            self.figure_path.write_bytes(image)
        pages.publish(self, image)

    def save(self, path: str | Path, port: int | None = None) -> Path:
        """Write the report as `.html`, the table as `.csv`, or everything as `.json`.

        The report's links are to `keras-optim ui` on `port`, by default the one that it used last.
        """
        return files.save(self, Path(path), port or links.last_port(self.records.store.database))

    def __repr__(self) -> str:
        return summary.plain(self)

    def _repr_html_(self) -> str:
        return files.html(self, "findings.html")

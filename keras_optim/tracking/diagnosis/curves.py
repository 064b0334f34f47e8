"""The logged metrics that a diagnosis reads."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

#: Two tags of a run: its layers' names, one per line, and the steps after which a new fit began.
LAYERS_TAG, FITS_TAG = "keras_optim.layers", "keras_optim.fit_starts"
_BY_LAYER = re.compile(r"(gradient_norm|update_ratio)[/.](.+)")


class Curve(NamedTuple):
    steps: np.ndarray = np.zeros(0, int)
    #: NaN stands for an infinity too.
    values: np.ndarray = np.zeros(0)

    def __bool__(self) -> bool:
        return bool(len(self.steps))

    def where(self, mask: np.ndarray) -> "Curve":
        return Curve(self.steps[mask], self.values[mask])

    def finite(self) -> "Curve":
        return self.where(np.isfinite(self.values))

    def between(self, after: float, until: float) -> "Curve":
        return self.where((self.steps > after) & (self.steps <= until))

    def at(self, step: int) -> float | None:
        found = self.values[self.steps == step]
        return float(found[0]) if len(found) else None


def is_read(key: str) -> bool:
    """Whether a diagnosis needs this metric."""
    name = key.removeprefix("by_batch/")
    is_loss = "loss" in name and not name.startswith(("epoch_", "val_", "initial_", "test_"))
    is_total = name in ("gradient_norm", "update_norm", "skipped_updates", "val_loss")
    return is_loss or is_total or bool(_BY_LAYER.fullmatch(key))


@dataclasses.dataclass
class Curves:
    #: `loss`, or else a model's own losses, such as a GAN's.
    losses: dict[str, Curve]
    gradient_norm: Curve
    update_norm: Curve
    skipped_updates: Curve
    #: By layer, from the first to the last.
    gradients: dict[str, Curve]
    ratios: dict[str, Curve]
    validation: Curve

    @classmethod
    def of(cls, metrics: Mapping[str, Curve], layers: Sequence[str]) -> "Curves":
        """Sort a run's metrics into curves. `layers` lists the known layers' names in order."""
        prefix = "by_batch/" if any(key.startswith("by_batch/") for key in metrics) else ""
        losses = {
            key.removeprefix(prefix): curve
            for key, curve in metrics.items()
            if "loss" in key and key.startswith(prefix) and not _BY_LAYER.fullmatch(key)
            if key != f"{prefix}val_loss"
        }
        # A store that keeps files has a dot in the place of each slash.
        known = {name.replace("/", "."): (number, name) for number, name in enumerate(layers)}
        found = [(x, metrics[x[0]]) for x in map(_BY_LAYER.fullmatch, metrics) if x]
        named = [(known.get(x[2].replace("/", "."), (len(known), x[2])), x[1], c) for x, c in found]
        ratios, gradients = (
            {
                name: curve
                for (_, name), kind, curve in sorted(named, key=lambda x: x[0])
                if kind == wanted
            }
            for wanted in ("update_ratio", "gradient_norm")
        )
        gradient, update, skipped = (
            metrics.get(x, Curve()) for x in ("gradient_norm", "update_norm", "skipped_updates")
        )
        # Each of several optimizers has a `gradient_norm/<name>` too, but no ratio.
        gradients = {name: x for name, x in gradients.items() if name in ratios or name in layers}
        losses = {"loss": losses["loss"]} if "loss" in losses else losses
        return cls(
            losses,
            gradient,
            update,
            skipped,
            gradients,
            ratios,
            metrics.get(f"{prefix}val_loss", Curve()),
        )

    @property
    def loss(self) -> Curve:
        """The one loss that training should lower, if there is one."""
        return self.losses.get("loss", Curve())

    def between(self, after: float, until: float) -> "Curves":
        def cut(part: Curve | dict[str, Curve]) -> Curve | dict[str, Curve]:
            if isinstance(part, Curve):
                return part.between(after, until)
            return {k: own for k, curve in part.items() if (own := curve.between(after, until))}

        return Curves(**{name: cut(part) for name, part in vars(self).items()})  # type: ignore[arg-type]

from typing import Any

from keras_optim.modifiers.base import Modifier
from keras_optim.rules import ops, options
from keras_optim.rules.rule import Scalars, Slot, Slots, Step, Tensor, Update


class SWA(Modifier):
    """Stochastic weight averaging (Izmailov et al., 2018). It leaves training as it is.

    The averaged weight is the plain mean of `w` after every `average_period`th update past
    `start_averaging`, and `w` itself before the first of them. After `fit` the model holds the
    average, and the next `fit` goes on from `w`.
    """

    positional = ("start_averaging", "average_period")

    start_averaging = options.count(at_least=0, default=0)
    average_period = options.count(default=10)

    def initial_slots(self) -> dict[str, Slot]:
        return {"mean_weight": Slot(lambda weight: weight)}

    def initial_scalars(self) -> dict[str, float]:
        return {"snapshots": 0.0}

    def carry(self, step: Step) -> Scalars:
        # A weight is added to the mean at its next update, when any constraint has been applied.
        since = step.count - 1 - self.start_averaging
        joins = (since > 0) & (since % self.average_period == 0)
        return {"joins": joins, "snapshots": step.snapshots + ops.where(joins, 1.0, 0.0)}

    def modify(self, change: Tensor, gradient: Tensor, slots: Slots, step: Step) -> Update:
        mean = _joined(slots["mean_weight"], step.old_weight, step.joins, step.snapshots)
        return Update(change, mean_weight=mean)

    def averaged_weight(self, slots: Slots, step: Step) -> Tensor:
        joins, snapshots = self.carry(step).values()
        return _joined(slots["mean_weight"], step.weight, joins, snapshots)


def _joined(mean: Tensor, weight: Tensor, joins: Any, snapshots: Any) -> Tensor:
    moved = ops.where(joins, mean + (weight - mean) * (1 / ops.maximum(snapshots, 1.0)), mean)
    return ops.where(snapshots <= ops.where(joins, 1.0, 0.0), weight, moved)

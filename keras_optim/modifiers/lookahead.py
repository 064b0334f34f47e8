from keras_optim.modifiers.base import Modifier
from keras_optim.rules import ops, options
from keras_optim.rules.rule import Slot, Slots, Step, Tensor, Update


class Lookahead(Modifier):
    """Every few updates, pulls the weights back towards a slow copy (Zhang et al., 2019).

        w ← w + Δ                                Δ is the wrapped optimizer's change
        s ← s + α·(w − s), then w ← s            slot `slow_weight`, α = `slow_step_size`

    The second line applies to every `sync_period`th update, and `s` starts as `w`.
    """

    positional = ("sync_period", "slow_step_size")

    sync_period = options.count(default=6)
    slow_step_size = options.number(default=0.5, at_most=1.0)

    def initial_slots(self) -> dict[str, Slot]:
        return {"slow_weight": Slot(lambda weight: weight)}

    def modify(self, change: Tensor, gradient: Tensor, slots: Slots, step: Step) -> Update:
        is_due, slow = step.count % self.sync_period == 0, slots["slow_weight"]
        behind = slow - step.weight
        change = ops.where(is_due, behind + step.slow_step_size * (change - behind), change)
        return Update(change, slow_weight=ops.where(is_due, step.weight + change, slow))

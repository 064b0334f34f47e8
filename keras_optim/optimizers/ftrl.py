import math

from keras_optim.core.optimizer import Optimizer
from keras_optim.rules import ops, options
from keras_optim.rules.epsilon import nonzero
from keras_optim.rules.rule import Slot, Slots, Step, Tensor, Update


class Ftrl(Optimizer):
    """Follow-the-regularised-leader, which gives exact zeros under L1 (McMahan et al., 2013).

        n′ = n + g²                              slot `accumulator`, p = −`learning_rate_power`
        z ← z + g + 2·λₛ·w − (n′ᵖ − nᵖ)·w / η    slot `linear`
        w ← (clip(z, −λ₁, λ₁) − z) / ((β + n′ᵖ) / η + 2·λ₂)

    The three `λ` are the `l1`, `l2` and `l2_shrinkage` strengths, as in Keras. A weight follows
    from the slots, so the first update discards most of its starting value. A rate of 0 skips
    the update.
    """

    positional = (
        *("learning_rate_power", "initial_accumulator_value", "l1_regularization_strength"),
        *("l2_regularization_strength", "l2_shrinkage_regularization_strength", "beta"),
    )

    learning_rate_power = options.constant(default=-0.5, above=-math.inf, at_most=0.0)
    initial_accumulator_value = options.constant(default=0.1)
    l1_regularization_strength = options.number(default=0.0)
    l2_regularization_strength = options.number(default=0.0)
    l2_shrinkage_regularization_strength = options.number(default=0.0)
    beta = options.number(default=0.0)

    def initial_slots(self) -> dict[str, Slot]:
        # Both keep full precision, since the weight is computed directly from them.
        return {
            "accumulator": Slot(self.initial_accumulator_value, exact=True),
            "linear": Slot(exact=True),
        }

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        w, old, power = step.weight, slots["accumulator"], -self.learning_rate_power
        rate, l1 = step.learning_rate, step.l1_regularization_strength
        new = old + gradient * gradient
        shrunk = gradient + 2 * step.l2_shrinkage_regularization_strength * w
        z = slots["linear"] + shrunk - (new**power - old**power) * (1 / rate) * w
        curvature = (step.beta + new**power) * (1 / rate) + 2 * step.l2_regularization_strength
        change = (ops.clip(z, -l1, l1) - z) / nonzero(curvature) - w
        return Update(
            ops.where(rate > 0, change, 0.0),
            accumulator=ops.where(rate > 0, new, old),
            linear=ops.where(rate > 0, z, slots["linear"]),
        )

from keras_optim.optimizers.adam import AdamFamily
from keras_optim.rules import ops, options
from keras_optim.rules.epsilon import nonzero
from keras_optim.rules.rule import Slots, Step, Tensor, Update


class Adamax(AdamFamily):
    """Adam with a decaying maximum in place of the second moment (Kingma and Ba, 2015).

        m ← β₁·m + (1−β₁)·g       slot `first_moment`
        u ← max(β₂·u, |g|)        slot `infinity_norm`
        w ← w − η·(m/c₁) / (u + ε)

    A maximum has no bias, so the modes are `"first"` (or True) and `"none"` (or False).
    The paper has no ε. This is where Keras adds it; `epsilon_placement="inside"` gives the
    `max(β₂·u, |g| + ε)` of PyTorch and Optax.
    """

    default_learning_rate = 0.002

    bias_correction = options.correction("first", "none")
    epsilon_placement = options.choice("outside", "inside")

    def initial_slots(self) -> dict[str, float]:
        return {"first_moment": 0.0, "infinity_norm": 0.0}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        epsilon, is_inside = nonzero(step.epsilon), self.epsilon_placement == "inside"
        size = abs(gradient) + epsilon if is_inside else abs(gradient)
        m = ops.average(slots["first_moment"], gradient, step.beta_1)
        u = ops.maximum(step.beta_2.value * slots["infinity_norm"], size)
        change = -step.learning_rate / step.first_correction * m / (u if is_inside else u + epsilon)
        return Update(change, first_moment=m, infinity_norm=u)

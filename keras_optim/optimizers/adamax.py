from typing import Any

from keras_optim.backends.base import Tensor
from keras_optim.core import ops, options
from keras_optim.core.families import AdamFamily
from keras_optim.core.rule import Slots, Step


class Adamax(AdamFamily):
    """Adam with a decaying maximum in place of the second moment (Kingma and Ba, 2015).

        m ← β₁·m + (1−β₁)·g       slot `first_moment`
        u ← max(β₂·u, |g|)        slot `infinity_norm`
        w ← w − η·(m/c₁) / (u + ε)

    A maximum has no bias, so the modes are `"first"` (or True) and `"none"` (or False).
    The paper has no ε. This is where Keras adds it; `epsilon_placement="inside"` gives the
    `max(β₂·u, |g| + ε)` of PyTorch and Optax.
    """

    bias_correction = options.correction("first", "none")
    epsilon_placement = options.choice("outside", "inside")

    def __init__(
        self,
        learning_rate: Any = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        bias_correction: bool | str = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **kwargs)
        self.bias_correction = bias_correction

    def initial_slots(self) -> dict[str, float]:
        return {"first_moment": 0.0, "infinity_norm": 0.0}

    def moments(self, gradient: Tensor, slots: Slots, step: Step) -> Slots:
        size = ops.absolute(gradient)
        if self.epsilon_placement == "inside":
            size = size + step.offset
        return {
            "first_moment": ops.average(slots["first_moment"], gradient, step.beta_1),
            "infinity_norm": ops.maximum(step.beta_2.value * slots["infinity_norm"], size),
        }

    def change(self, moments: Slots, step: Step) -> Tensor:
        size = moments["infinity_norm"]
        if self.epsilon_placement == "outside":
            size = size + step.offset
        return -step.step_size * moments["first_moment"] / size
